// A block of GPT-2 for one new token a row, from the other kernels and the small steps between
// them. Through Python those steps and calls cost more than an int8 block's products do.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {
namespace {

// Calls visit(the next vector of x, its place, how many lanes are x's). The others are `filler`.
template <class Visit>
void sweep(const float* x, int64_t n, float filler, Visit visit) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) visit(load(x + i), i, kLanes);
  if (i == n) return;
  Floats last = splat(filler);
  std::memcpy(&last, x + i, (n - i) * sizeof(float));
  visit(last, i, int(n - i));
}

void layer_norm(const float* x, const BlockArgs::Norm& norm, int64_t n, float* out) {
  Floats sums{}, squares{};
  sweep(x, n, 0, [&](Floats v, int64_t, int) { sums += v; });
  const float mean = sum_lanes(sums) / n;
  sweep(x, n, mean, [&](Floats v, int64_t, int) { squares += (v - mean) * (v - mean); });
  const float scale = 1 / std::sqrt(sum_lanes(squares) / n + norm.epsilon);
  for (int64_t i = 0; i < n; ++i) out[i] = (x[i] - mean) * scale * norm.weight[i] + norm.bias[i];
}

// x (1 + tanh u) / 2 is x sigmoid(2u), whose exponential is taken on the side that is at most 1.
void gelu(float* x, int64_t n) {
  constexpr float kSlope = 2 * 0.7978845608028654 * kLog2e;
  sweep(x, n, 0, [&](Floats v, int64_t i, int lanes) {
    const Floats t = v * (v * v * (0.044715f * kSlope) + kSlope), e = exp2(min(t, -t));
    const Floats y = v * (t < 0 ? e : splat(1)) / (1 + e);
    std::memcpy(x + i, &y, lanes * sizeof(float));
  });
}

}  // namespace

void gpt2_block(const BlockArgs& args, int threads) {
  AttentionArgs attending = args.attention;
  const int64_t rows = attending.rows, width = attending.heads * attending.dim;
  const Buffer<float> scratch(rows * (2 * width + std::max(3 * width, args.inner)));
  float *first = scratch.data(), *second = first + rows * width, *wide = second + rows * width;

  const auto each_row = [&](int64_t cost, auto body) {
    for_each_row(rows, cost, threads, [] { return 0; }, [&](int, int64_t r) { body(r); });
  };
  const auto project = [&](const BlockArgs::Projection& layer, float* x, int64_t depth, float* y,
                           int64_t cols) {
    const Matrix in{x, Dtype::f32, rows, depth, depth, 1}, out{y, Dtype::f32, rows, cols, cols, 1};
    if (layer.scales) {
      linear_int8({in, static_cast<uint8_t*>(layer.weight), layer.scales, layer.bias, out},
                  threads);
    } else {
      const Matrix weight{layer.weight, Dtype::f32, cols, depth, 1, cols};
      linear_by_input({in, weight, layer.bias, 0, out}, threads);
    }
  };

  each_row(width, [&](int64_t r) {
    layer_norm(args.hidden + r * width, args.norms[0], width, first + r * width);
  });
  project(args.qkv, first, width, wide, 3 * width);
  each_row(width, [&](int64_t r) {
    const float* qkv = wide + r * 3 * width;
    const int64_t slot = attending.slots[r * attending.capacity + attending.lengths[r] - 1];
    std::copy_n(qkv, width, first + r * width);
    std::copy_n(qkv + width, width, attending.keys.floats(slot, 0));
    std::copy_n(qkv + 2 * width, width, attending.values.floats(slot, 0));
  });
  attending.queries = first, attending.out = second;
  attention(attending, threads);
  project(args.merge, second, width, args.out, width);

  each_row(width, [&](int64_t r) {
    float* stream = args.out + r * width;
    for (int64_t i = 0; i < width; ++i) stream[i] += args.hidden[r * width + i];
    layer_norm(stream, args.norms[1], width, first + r * width);
  });
  project(args.up, first, width, wide, args.inner);
  each_row(args.inner, [&](int64_t r) { gelu(wide + r * args.inner, args.inner); });
  project(args.down, wide, args.inner, first, width);
  for (int64_t i = 0; i < rows * width; ++i) args.out[i] += first[i];
}

}  // namespace normfast::NORMFAST_ISA

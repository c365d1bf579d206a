// Attention for one new token a row, over a cache that rows reach through a table of slots.
//
// A prompt's samples list the same slots, so its keys and values are stored once and stay in the
// CPU's cache from one sample to the next. A slot holds all its heads together, and is read in one
// sweep.
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace normfast::NORMFAST_ISA {
namespace {

inline float dot(const float* a, const float* b, int64_t n) {
  Floats sums{};
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) sums += load(a + i) * load(b + i);
  float sum = sum_lanes(sums);
  for (; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_scaled(float* to, const float* x, float scale, int64_t n) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) store(to + i, load(to + i) + load(x + i) * scale);
  for (; i < n; ++i) to[i] += x[i] * scale;
}

// In place. There is room for a vector of padding after the n scores.
void softmax(float* scores, int64_t n) {
  store(scores + n, splat(-kInf));
  Floats top = splat(-kInf), sums{};
  for (int64_t i = 0; i < n; i += kLanes) top = max(top, load(scores + i));
  const Softmax weight(max_lanes(top), 1);
  for (int64_t i = 0; i < n; i += kLanes) {
    const Floats w = weight(load(scores + i));
    store(scores + i, w);
    sums += w;
  }
  const float inverse = 1 / sum_lanes(sums);
  for (int64_t i = 0; i < n; i += kLanes) store(scores + i, load(scores + i) * inverse);
}

int64_t staged_width(const Matrix& cache) { return round_up(cache.cols, kLanes); }

// `scratch` has room for a slot in fp32, and then for every head's scores. A Dim that is not 0 is
// the heads' size, which unrolls their loops.
template <int Dim>
void attend(const AttentionArgs& args, int64_t row, float* scratch) {
  const int64_t dim = Dim ? Dim : args.dim;
  const int64_t kv_heads = args.keys.cols / dim, group = args.heads / kv_heads;
  const int64_t length = args.lengths[row], width = staged_width(args.keys);
  const int64_t n = args.window ? std::min(length, args.window) : length, pitch = n + kLanes;
  const int64_t* slots = args.slots + row * args.capacity + length - n;
  float* scores = scratch + width;
  // Calls visit(the head's vector in a slot, its score, the head) over the row's slots.
  const auto sweep = [&](const Matrix& cache, auto visit) {
    const int64_t head_bytes = dim * size_of(cache.dtype);
    for (int64_t i = 0; i < n; ++i) {
      const float* slot = read_span(cache, slots[i], 0, int(width), scratch);
      const auto* next = static_cast<const char*>(cache.at(slots[std::min(i + 1, n - 1)], 0));
      for (int64_t kv = 0, h = 0; kv < kv_heads; ++kv) {
        for (int64_t d = 0; d < head_bytes; d += 64) __builtin_prefetch(next + kv * head_bytes + d);
        for (; h < (kv + 1) * group; ++h) visit(slot + kv * dim, scores[h * pitch + i], h);
      }
    }
  };
  const float* query = args.queries + row * args.heads * dim;
  float* out = args.out + row * args.heads * dim;
  sweep(args.keys, [&](const float* key, float& score, int64_t h) {
    score = dot(query + h * dim, key, dim) * args.scale;
    if (args.softcap) score = args.softcap * std::tanh(score / args.softcap);
  });
  for (int64_t h = 0; h < args.heads; ++h) {
    if (args.bias) add_scaled(scores + h * pitch, args.bias + h * args.capacity + length - n, 1, n);
    softmax(scores + h * pitch, n);
  }
  std::fill_n(out, args.heads * dim, 0.f);
  sweep(args.values, [&](const float* value, float weight, int64_t h) {
    add_scaled(out + h * dim, value, weight, dim);
  });
}

}  // namespace

void attention(const AttentionArgs& args, int threads) {
  const int64_t size = staged_width(args.keys) + args.heads * (args.capacity + kLanes);
  const auto make = [&] { return Buffer<float>(size); };
  const auto sized = args.dim == 64 ? attend<64> : args.dim == 128 ? attend<128> : attend<0>;
  const auto body = [&](Buffer<float>& scratch, int64_t row) { sized(args, row, scratch.data()); };
  for_each_row(args.rows, args.heads * args.dim * args.capacity, threads, make, body);
}

}  // namespace normfast::NORMFAST_ISA

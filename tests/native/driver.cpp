// Runs each baseline kernel once, with no Python, on the tensors that test_aarch64.py pipes in.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "cpu/kernels.h"

using namespace normfast;

namespace {

constexpr int64_t kRows = 8, kVocab = 1203, kDepth = 70, kHeads = 2, kSlots = 5;
constexpr int kThreads = 2;

struct Piped {
  std::vector<char> bytes;
  bool is_result;
};
std::deque<Piped> piped;

template <class T>
T* input(int64_t count) {
  auto& bytes = piped.emplace_back(Piped{std::vector<char>(count * sizeof(T)), false}).bytes;
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::abort();
  return reinterpret_cast<T*>(bytes.data());
}

template <class T>
T* result(int64_t count) {
  piped.push_back({std::vector<char>(count * sizeof(T)), true});
  return reinterpret_cast<T*>(piped.back().bytes.data());
}

Matrix dense(char* (*make)(int64_t), int64_t rows, int64_t cols, Dtype dtype = Dtype::f32) {
  return {make(rows * cols * size_of(dtype)), dtype, rows, cols, cols, 1};
}

char* sized_input() { return input<char>(*input<int64_t>(1)); }

Weight quantized(int bits) {
  return {{sized_input(), Dtype::f32, kVocab, kDepth, 0, 0}, bits, sized_input()};
}

// One block with rotation and a gated MLP, on a prompt of kRows tokens. Its weights are rows of w.
void run_block(const Kernels& k, const Matrix& x, const Matrix& w, const int64_t* slots) {
  constexpr int64_t kDim = kDepth / kHeads;
  const auto rows = [&](int64_t first, int64_t count) {
    return Matrix{w.floats(first, 0), Dtype::f32, count, kDepth, kDepth, 1};
  };
  const auto layer = [&](int64_t first, int64_t count) {
    return Projections{{{rows(first, count), 0, nullptr}, {}, {}}};
  };
  const Norm norm{rows(0, 1), {}, 1e-5f, 1, false};
  const Attention attention{layer(1, 4 * kDim), layer(200, kDepth), kHeads, 1, kDim, 0.1f, norm};
  const Mlp mlp{layer(300, 2 * kDepth), layer(500, kDepth), Activation::silu, true, norm};
  const Buffers buffers{{dense(result<char>, kRows, kDim), dense(result<char>, kRows, kDim)},
                        {dense(input<char>, kRows, 20)},
                        {},
                        0};
  k.blocks({{{{attention, mlp, false, 1}}, norm},
            buffers,
            x,
            slots,
            &kRows,
            &kRows,
            1,
            kRows,
            result<float>(kDepth)},
           kThreads);
}

}  // namespace

int main() {
  const Kernels& k = baseline::kernels;
  const BatchFilters filters{{}, input<Filters>(kRows)};
  const int64_t* ids = input<int64_t>(kRows);
  const float* weights = input<float>(kRows);
  for (Dtype dtype : {Dtype::f32, Dtype::f16, Dtype::bf16}) {
    const Matrix logits = dense(input<char>, kRows, kVocab, dtype);
    k.sample({logits, filters, ids, 3, nullptr, result<int64_t>(kRows), result<float>(kRows)},
             kThreads);
    k.filter_logits({logits, filters, 1, dense(result<char>, kRows, kVocab, dtype)}, kThreads);
    k.beam_step({logits, weights, kRows, 16, true, ids, kRows, result<float>(16),
                 result<int64_t>(16), result<int64_t>(16)},
                kThreads);
    Normalizer normalizers[kRows];
    k.cross_entropy({logits, ids, 0.9, normalizers, result<float>(kRows), weights,
                     dense(result<char>, kRows, kVocab, dtype)},
                    kThreads);
  }
  const Matrix x = dense(input<char>, kRows, kDepth), w = dense(input<char>, kVocab, kDepth);
  const Matrix transposed{input<float>(kDepth * kVocab), Dtype::f32, kVocab, kDepth, 1, kVocab};
  const Weight in_8_bits = quantized(8), in_4_bits = quantized(4);
  const Weight in_f16{dense(input<char>, kVocab, kDepth, Dtype::f16), 0, nullptr};
  const Weight in_bf16{dense(input<char>, kVocab, kDepth, Dtype::bf16), 0, nullptr};
  const Weight in_f32{w, 0, nullptr};
  for (const Weight& weight :
       {in_f32, {transposed, 0, nullptr}, in_8_bits, in_4_bits, in_f16, in_bf16}) {
    k.linear({x, weight, {}, dense(result<char>, kRows, kVocab)}, kThreads);
  }
  k.attention({x.floats(0, 0), w, w, input<int64_t>(kRows * kSlots), input<int64_t>(kRows), nullptr,
               result<float>(kRows * kDepth), kRows, kHeads, kDepth / kHeads, kSlots, 0, 0.1f, 0},
              kThreads);
  run_block(k, x, w, ids);
  for (const Piped& each : piped) {
    if (each.is_result) std::fwrite(each.bytes.data(), 1, each.bytes.size(), stdout);
  }
}

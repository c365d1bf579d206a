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

struct Block {
  std::vector<char> bytes;
  bool is_result;
};
std::deque<Block> blocks;

template <class T>
T* input(int64_t count) {
  auto& bytes = blocks.emplace_back(Block{std::vector<char>(count * sizeof(T)), false}).bytes;
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::abort();
  return reinterpret_cast<T*>(bytes.data());
}

template <class T>
T* result(int64_t count) {
  blocks.push_back({std::vector<char>(count * sizeof(T)), true});
  return reinterpret_cast<T*>(blocks.back().bytes.data());
}

Matrix dense(char* (*make)(int64_t), int64_t rows, int64_t cols, Dtype dtype = Dtype::f32) {
  return {make(rows * cols * size_of(dtype)), dtype, rows, cols, cols, 1};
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
  k.linear_by_output({x, w, nullptr, 0, dense(result<char>, kRows, kVocab)}, kThreads);
  k.linear_by_input({x, transposed, nullptr, 0, dense(result<char>, kRows, kVocab)}, kThreads);
  k.linear_int8({x, input<uint8_t>(*input<int64_t>(1)), input<float>(kVocab), nullptr,
                 dense(result<char>, kRows, kVocab)},
                kThreads);
  k.attention({x.floats(0, 0), w, w, input<int64_t>(kRows * kSlots), input<int64_t>(kRows), nullptr,
               result<float>(kRows * kDepth), kRows, kHeads, kDepth / kHeads, kSlots, 0, 0.1f, 0},
              kThreads);
  for (const Block& block : blocks) {
    if (block.is_result) std::fwrite(block.bytes.data(), 1, block.bytes.size(), stdout);
  }
}

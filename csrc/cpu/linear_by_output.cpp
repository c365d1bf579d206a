// x @ weight.T where the weight is stored [out, in], as nn.Linear's is, straight from the live
// weights.
//
// BLAS repacks the weights on every call, which a few rows cannot repay. Here only x is packed,
// transposed so that its rows are the vector lanes. The weights stream from memory once, in order,
// to be broadcast, and the next tile is prefetched under the arithmetic of this one. Too few rows
// to fill the lanes leave them to the outputs instead. Each output is summed in one fixed order, so
// a row's result does not depend on its batch or the thread count.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kPanel = 2 * kLanes;           // rows of x in a tile
constexpr int kCols = kLanes == 16 ? 8 : 6;  // rows of the weight in a tile: what registers hold
constexpr int kBlockRows = 64, kBlockDepth = 1024;  // a packed block of x, which stays in L2
constexpr int kFew = kLanes / 2;
constexpr int kLine = 16;  // floats in a cache line

struct Block {
  int64_t row, rows, k, depth;
};

// Panel p of the block as [depth, width], with zeros for the rows that x lacks.
void pack(const Matrix& x, const Block& block, int p, int width, float* panel) {
  const int rows = int(std::min<int64_t>(kPanel, block.rows - p * kPanel));
  const float* from = x.floats(block.row + p * kPanel, block.k);
  if (rows < width) std::fill_n(panel, block.depth * width, 0.f);
  for (int64_t k0 = 0; k0 < block.depth; k0 += kLine) {
    const int64_t k1 = std::min(block.depth, k0 + kLine);
    for (int r = 0; r < rows; ++r) {
      for (int64_t k = k0; k < k1; ++k)
        panel[k * width + r] = from[r * x.row_stride + k * x.col_stride];
    }
  }
}

// sums[j][r] = the product of weight row w[j] and the panel's row r. It also prefetches rows
// [first, last) of the tile that is `ahead` floats further on.
template <int Vectors>
__attribute__((noinline)) void multiply(const float* panel, const float* const* w, int64_t depth,
                                        int64_t ahead, int first, int last, float (*sums)[kPanel]) {
  Floats acc[kCols][Vectors] = {};
  const auto accumulate = [&](int64_t k) __attribute__((always_inline)) {
    Floats x[Vectors];
    for (int v = 0; v < Vectors; ++v) x[v] = load(panel + k * kPanel + v * kLanes);
#pragma GCC unroll 12
    for (int j = 0; j < kCols; ++j) {
      for (int v = 0; v < Vectors; ++v) acc[j][v] += x[v] * w[j][k];
    }
  };
  int64_t k = 0;
  while (k + kLine <= depth) {
    for (int j = first; j < last; ++j) __builtin_prefetch(w[j] + k + ahead, 0, 2);
#pragma GCC unroll 2
    for (const int64_t end = k + kLine; k < end; ++k) accumulate(k);
  }
  for (; k < depth; ++k) accumulate(k);
#pragma GCC unroll 12
  for (int j = 0; j < kCols; ++j) {
    for (int v = 0; v < Vectors; ++v) store(&sums[j][v * kLanes], acc[j][v]);
  }
}

// Adds `sums` to `cols` outputs of the block's row r, which start as the bias.
inline void add(const LinearArgs& args, const Block& block, int r, int64_t col, int cols,
                const float* sums, int stride) {
  static constexpr float kNoBias[std::max(kCols, kLanes)] = {};
  float* out = args.out.floats(block.row + r, col);
  const int64_t at = (block.row + r) * args.bias_stride + col;
  const float* base = block.k ? out : args.bias ? args.bias + at : kNoBias;
  for (int j = 0; j < cols; ++j) out[j] = base[j] + sums[j * stride];
}

// The block's share of output columns [col, col + kCols).
void tile(const LinearArgs& args, const Block& block, const float* packed, int64_t col) {
  const int cols = int(std::min<int64_t>(kCols, args.weight.rows - col));
  const int panels = int(ceil_div(block.rows, kPanel));
  const int64_t ahead = col + 2 * kCols <= args.weight.rows ? kCols * args.weight.row_stride : 0;
  const float* w[kCols];
  for (int j = 0; j < kCols; ++j) w[j] = args.weight.floats(col + std::min(j, cols - 1), block.k);
  for (int p = 0; p < panels; ++p) {
    const int rows = int(std::min<int64_t>(kPanel, block.rows - p * kPanel));
    float* out = args.out.floats(block.row + p * kPanel, col);
    for (int r = 0; r < rows; ++r) __builtin_prefetch(out + r * args.out.row_stride + cols, 1, 2);
    alignas(64) float sums[kCols][kPanel];
    (rows > kLanes ? multiply<2> : multiply<1>)(packed + p * kPanel * block.depth, w, block.depth,
                                                ahead, kCols * p / panels, kCols * (p + 1) / panels,
                                                sums);
    for (int r = 0; r < rows; ++r) add(args, block, p * kPanel + r, col, cols, &sums[0][r], kPanel);
  }
}

// The same for kLanes columns and at most Rows rows: squares of the weight are turned in registers.
template <int Rows>
void thin_tile(const LinearArgs& args, const Block& block, const float* packed, int64_t col) {
  const int cols = int(std::min<int64_t>(kLanes, args.weight.rows - col));
  const int64_t stride = args.weight.row_stride;
  const float* w = args.weight.floats(col, block.k);
  Floats acc[Rows] = {};
  const auto accumulate = [&](Floats weights, int64_t k) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) acc[r] += weights * packed[k * kFew + r];
  };
  const int64_t ahead = col + 2 * kLanes <= args.weight.rows ? kLanes * stride : 0;
  int64_t k = 0;
  for (; cols == kLanes && k + kLanes <= block.depth; k += kLanes) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) {
      square[j] = load_once(w + j * stride + k);
      __builtin_prefetch(w + j * stride + k + ahead, 0, 2);
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) accumulate(square[i], k + i);
  }
  for (; k < block.depth; ++k) {
    Floats weights{};
    for (int j = 0; j < cols; ++j) weights[j] = w[j * stride + k];
    accumulate(weights, k);
  }
  float sums[Rows][kLanes];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) store(sums[r], acc[r]);
  for (int r = 0; r < block.rows; ++r) add(args, block, r, col, cols, sums[r], 1);
}

}  // namespace

void linear_by_output(const LinearArgs& args, int threads) {
  const int64_t rows = args.x.rows, depth = args.x.cols, cols = args.weight.rows;
  const int64_t block_depth = round_up(ceil_div(depth, ceil_div(depth, kBlockDepth)), kLine);
  const Buffer<float> packed(kBlockRows * block_depth);
#pragma omp parallel num_threads(threads) if (threads > 1 && depth * cols >= 1 << 15)
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    for (int64_t k = 0; k < depth; k += block_depth) {
      const Block block{row, std::min<int64_t>(kBlockRows, rows - row), k,
                        std::min(block_depth, depth - k)};
      const bool few = block.rows <= kFew;
      const auto thin = block.rows == 1          ? thin_tile<1>
                        : block.rows <= kFew / 2 ? thin_tile<kFew / 2>
                                                 : thin_tile<kFew>;
      const auto compute = few ? thin : tile;
      const int step = few ? kLanes : kCols;
#pragma omp for schedule(static)
      for (int p = 0; p < int(ceil_div(block.rows, kPanel)); ++p) {
        pack(args.x, block, p, few ? kFew : kPanel, &packed[p * kPanel * block.depth]);
      }
#pragma omp for schedule(guided, 8)
      for (int64_t col = 0; col < cols; col += step) compute(args, block, packed.data(), col);
    }
  }
}

}  // namespace normfast::NORMFAST_ISA

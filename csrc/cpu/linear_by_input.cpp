// x @ weight.T where the weight is stored [in, out], as GPT-2's are, straight from the live
// weights.
//
// Each thread owns a strip of output columns, which are the vector lanes, and walks down the weight
// a block of inputs at a time. While it multiplies one block it prefetches the next in the order of
// memory, so the weights stream once. Each output is summed in the order of its inputs, so a row's
// result does not depend on its batch or the thread count.
#include <utility>

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2;  // a tile: what registers hold
constexpr int kCols = kVectors * kLanes;
constexpr int kDepth = 32, kBlockRows = 96, kStrip = 1536;  // a block's outputs stay in L2
constexpr int kLine = 16;                                   // floats in a cache line

// Walks a [depth, width] block of the weight in the order of memory.
class Prefetcher {
 public:
  Prefetcher(const float* block, int64_t stride, int64_t depth, int64_t width)
      : row_(block), stride_(stride), rows_left_(depth), width_(width) {}

  void advance(int lines) {
    for (; lines > 0 && rows_left_ > 0; --lines) {
      __builtin_prefetch(row_ + col_, 0, 2);
      if ((col_ += kLine) >= width_) col_ = 0, row_ += stride_, --rows_left_;
    }
  }

 private:
  const float* row_;
  int64_t stride_, rows_left_, width_, col_ = 0;
};

// out[Rows, kCols] += x[Rows, depth] @ w[depth, kCols], where x's rows are kDepth apart.
template <int Rows>
void multiply(const float* x, const float* w, int64_t w_stride, int depth, float* out,
              int64_t out_stride, Prefetcher& prefetcher, int lines) {
  Floats acc[Rows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    for (int v = 0; v < kVectors; ++v) acc[r][v] = load(out + r * out_stride + v * kLanes);
  }
  Prefetcher ahead = prefetcher;  // in registers
  for (int k = 0; k < depth; ++k) {
    ahead.advance(lines);
    Floats weights[kVectors];
    for (int v = 0; v < kVectors; ++v) weights[v] = load(w + k * w_stride + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      for (int v = 0; v < kVectors; ++v) acc[r][v] += weights[v] * x[r * kDepth + k];
    }
  }
  prefetcher = ahead;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    for (int v = 0; v < kVectors; ++v) store(out + r * out_stride + v * kLanes, acc[r][v]);
  }
}

constexpr decltype(&multiply<1>) kMultiply[kRows] = {multiply<1>, multiply<2>, multiply<3>,
                                                     multiply<4>, multiply<5>, multiply<6>};

struct Block {
  int64_t row, rows, col, cols;
};

// Sums one block of the output in `sums`, as tiles of [rows, kCols], and then writes it out.
void product(const LinearArgs& args, const Block& block, float* sums) {
  const int64_t rows = block.rows, stride = args.weight.col_stride, groups = ceil_div(rows, kRows);
  const int lines = int(ceil_div(ceil_div(kCols, kLine), groups));
  alignas(64) float x[kBlockRows * kDepth], panel[kDepth * kCols];
  std::fill_n(sums, rows * round_up(block.cols, kCols), 0.f);
  for (int64_t k = 0; k < args.x.cols; k += kDepth) {
    const int depth = int(std::min<int64_t>(kDepth, args.x.cols - k));
    for (int64_t r = 0; r < rows; ++r) {
      const float* from = args.x.floats(block.row + r, k);
      for (int i = 0; i < depth; ++i) x[r * kDepth + i] = from[i * args.x.col_stride];
    }
    const float* w = args.weight.floats(block.col, k);
    Prefetcher ahead(w + depth * stride, stride, std::min<int64_t>(kDepth, args.x.cols - k - depth),
                     block.cols);
    for (int64_t j = 0; j < block.cols; j += kCols) {
      // Rows of the weight often collide in L1, so a tile that is read again is copied first.
      const int64_t cols = std::min<int64_t>(kCols, block.cols - j);
      const bool copied = groups > 1 || cols < kCols;
      if (cols < kCols) std::fill_n(panel, depth * kCols, 0.f);
      for (int i = 0; copied && i < depth; ++i) {
        const float* from = w + i * stride + j;
        if (cols < kCols) {
          std::copy_n(from, cols, panel + i * kCols);
        } else {
          for (int v = 0; v < kCols; v += kLanes) store(panel + i * kCols + v, load(from + v));
        }
      }
      for (int64_t g = 0; g < groups; ++g) {
        const int64_t first = rows * g / groups, last = rows * (g + 1) / groups;
        kMultiply[last - first - 1](x + first * kDepth, copied ? panel : w + j,
                                    copied ? kCols : stride, depth, sums + j * rows + first * kCols,
                                    kCols, ahead, lines);
      }
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* out = args.out.floats(block.row + r, block.col);
    for (int64_t j = 0; j < block.cols; j += kCols) {
      const float* sum = sums + j * rows + r * kCols;
      for (int64_t i = 0; i < std::min<int64_t>(kCols, block.cols - j); ++i) {
        out[j + i] = sum[i] + (args.bias ? args.bias[block.col + j + i] : 0);
      }
    }
  }
}

}  // namespace

void linear_by_input(const LinearArgs& args, int threads) {
  const int64_t rows = args.x.rows, cols = args.weight.rows;
  if (rows == 0 || cols == 0) return;
  const int64_t height = ceil_div(rows, ceil_div(rows, kBlockRows));
  const int64_t width = round_up(ceil_div(cols, round_up(ceil_div(cols, kStrip), threads)), kCols);
  const int64_t strips = ceil_div(cols, width);
  const auto body = [&](Buffer<float>& sums, int64_t i) {
    const int64_t row = i / strips * height, col = i % strips * width;
    product(args, {row, std::min(height, rows - row), col, std::min(width, cols - col)},
            sums.data());
  };
  const auto make = [&] { return Buffer<float>(height * width); };
  for_each_row(ceil_div(rows, height) * strips, width * args.x.cols, threads, make, body);
}

}  // namespace normfast::NORMFAST_ISA

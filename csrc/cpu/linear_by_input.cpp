// x @ weight.T where the weight is stored [in, out], as GPT-2's is, straight from the live weights.
//
// Each thread owns a strip of output columns, which are the vector lanes, and walks down the weight
// a slab of inputs at a time. While it multiplies one slab it prefetches the next in the order of
// memory, so the weights stream once. Each output is summed in the order of its inputs, so a row's
// result does not depend on its batch or the thread count.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2;  // a tile: what registers hold
constexpr int kCols = kVectors * kLanes;
constexpr int kDepth = 32, kBlockRows = 96, kStrip = 1536;  // a block's sums stay in L2
constexpr int kLine = 16;                                   // floats in a cache line

struct Tile {
  const float* w;  // [depth, kCols]
  int64_t stride;
  int depth;
  float* copy;  // where to leave a dense copy of w, or null
};

// The next slab, as the offsets of its cache lines. `pace` of them are fetched for each input.
struct Ahead {
  const float* slab;
  const int64_t* lines;
  int pace;
};

// sums[Rows, kCols] += x[Rows, depth] @ w, where x's rows are kDepth apart.
template <int Rows>
void multiply(const float* x, Tile tile, Ahead ahead, float* sums) {
  Floats acc[Rows * kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) acc[i] = load(sums + i * kLanes);
  int k = 0;
  do {
    for (int i = 0; i < ahead.pace; ++i) __builtin_prefetch(ahead.slab + *ahead.lines++, 0, 2);
    Floats w[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) w[v] = load(tile.w + k * tile.stride + v * kLanes);
    if (tile.copy) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store(tile.copy + k * kCols + v * kLanes, w[v]);
    }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const float factor = x[r * kDepth + k];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) acc[r * kVectors + v] += w[v] * factor;
    }
  } while (++k < tile.depth);
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) store(sums + i * kLanes, acc[i]);
}

constexpr decltype(&multiply<1>) kMultiply[kRows] = {multiply<1>, multiply<2>, multiply<3>,
                                                     multiply<4>, multiply<5>, multiply<6>};

// One block of the output at a time.
class Block {
 public:
  Block(int64_t height, int64_t width)
      : sums_(height * width), lines_(kDepth * ceil_div(width, kLine)) {}

  void compute(const LinearArgs& args, int64_t row, int rows, int64_t col, int cols) {
    const int64_t stride = args.weight.col_stride, inputs = args.x.cols;
    list_lines(stride, cols);
    std::fill_n(sums_.data(), rows * round_up(cols, kCols), 0.f);
    alignas(64) float x[kBlockRows * kDepth];
    for (int64_t k = 0; k < inputs; k += kDepth) {
      const int depth = int(std::min<int64_t>(kDepth, inputs - k));
      for (int r = 0; r < rows; ++r) gather(args.x, row + r, k, depth, x + r * kDepth);
      const float* slab = args.weight.floats(col, k);
      const float* next = k + 2 * kDepth <= inputs ? slab + kDepth * stride : slab;
      accumulate(x, rows, {slab, stride, depth, nullptr}, cols, next);
    }
    for (int r = 0; r < rows; ++r) {
      for (int j = 0; j < cols; j += kCols) {
        const float* sums = &sums_[j * rows + r * kCols];
        float* out = args.out.floats(row + r, col + j);
        const int n = std::min(kCols, cols - j);
        if (args.bias) {
          const float* bias = args.bias + (row + r) * args.bias_stride + col + j;
          for (int i = 0; i < n; ++i) out[i] = sums[i] + bias[i];
        } else {
          std::copy_n(sums, n, out);
        }
      }
    }
  }

 private:
  static void gather(const Matrix& x, int64_t row, int64_t k, int depth, float* to) {
    const float* from = x.floats(row, k);
    if (x.col_stride == 1 && depth == kDepth) {
      for (int i = 0; i < kDepth; i += kLanes) store(to + i, load(from + i));
      for (int i = 0; i < kDepth; i += kLine) __builtin_prefetch(from + kDepth + i, 0, 2);
    } else {
      for (int i = 0; i < depth; ++i) to[i] = from[i * x.col_stride];
    }
  }

  void list_lines(int64_t stride, int cols) {
    count_ = 0;
    for (int k = 0; k < kDepth; ++k) {
      for (int j = 0; j < cols; j += kLine) lines_[count_++] = k * stride + j;
    }
  }

  void accumulate(const float* x, int rows, Tile slab, int cols, const float* next) {
    const int groups = int(ceil_div(rows, kRows)), calls = groups * int(ceil_div(cols, kCols));
    const int per_input = count_ / kDepth;
    alignas(64) float panel[kDepth * kCols];
    int fetched = 0, owed = 0;  // spreads the lines evenly over the calls, as Bresenham would
    for (int j = 0; j < cols; j += kCols) {
      // The weight's rows often collide in L1, so the first group leaves a copy for the others.
      const Tile dense{panel, kCols, slab.depth, nullptr};
      Tile tile{slab.w + j, slab.stride, slab.depth, groups > 1 ? panel : nullptr};
      if (cols - j < kCols) {
        std::fill_n(panel, kDepth * kCols, 0.f);
        for (int k = 0; k < tile.depth; ++k) {
          std::copy_n(tile.w + k * tile.stride, cols - j, panel + k * kCols);
        }
        tile = dense;
      }
      for (int g = 0, r = 0; g < groups; ++g, tile = dense) {
        int pace = 0;
        for (owed += per_input; owed >= calls; owed -= calls) ++pace;
        const int height = rows / groups + (g < rows % groups);
        kMultiply[height - 1](x + r * kDepth, tile, {next, &lines_[fetched], pace},
                              &sums_[j * rows + r * kCols]);
        r += height, fetched += pace * kDepth;
      }
    }
  }

  Buffer<float> sums_;  // tiles of [rows, kCols]
  Buffer<int64_t> lines_;
  int count_ = 0;
};

}  // namespace

void linear_by_input(const LinearArgs& args, int threads) {
  const int64_t rows = args.x.rows, cols = args.weight.rows;
  if (rows == 0 || cols == 0) return;
  const int64_t height = ceil_div(rows, ceil_div(rows, kBlockRows));
  const int64_t width = round_up(ceil_div(cols, round_up(ceil_div(cols, kStrip), threads)), kCols);
  const int64_t strips = ceil_div(cols, width);
  const auto body = [&](Block& block, int64_t i) {
    const int64_t row = i / strips * height, col = i % strips * width;
    block.compute(args, row, int(std::min(height, rows - row)), col,
                  int(std::min(width, cols - col)));
  };
  const auto make = [&] { return Block(height, width); };
  for_each_row(ceil_div(rows, height) * strips, width * args.x.cols, threads, make, body);
}

}  // namespace normfast::NORMFAST_ISA

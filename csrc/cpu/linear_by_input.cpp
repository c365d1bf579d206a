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
constexpr int kFew = 2, kStreams = 4;  // rows of x, and of the weight, for `stream`
constexpr int kRun = 8;                // inputs between prefetches, with no branch among them

// Cache lines of the next slab, as offsets. `pace` of them are fetched before each run.
struct Ahead {
  const float* slab;
  const int64_t* lines;
  int pace;
};

// sums[Rows, kCols] += x[Rows, kDepth] @ w[kDepth, kCols]. If Copies, w is left dense in `copy`.
template <int Rows, bool Copies>
void multiply(const float* x, const float* w, int64_t stride, float* copy, Ahead& ahead,
              float* sums) {
  const auto [slab, lines, pace] = ahead;
  Floats acc[Rows * kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) acc[i] = load(sums + i * kLanes);
  const int64_t* line = lines;
#pragma GCC unroll 1
  for (const float* end = x + kDepth; x < end; x += kRun, copy += kRun * kCols) {
    for (const int64_t* last = line + pace; line < last; ++line) {
      __builtin_prefetch(slab + *line, 0, 2);
    }
#pragma GCC unroll 8
    for (int k = 0; k < kRun; ++k, w += stride) {
      Floats weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = load_once(w + v * kLanes);
        if (Copies) store(copy + k * kCols + v * kLanes, weights[v]);
      }
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const float factor = x[r * kDepth + k];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) acc[r * kVectors + v] += weights[v] * factor;
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) store(sums + i * kLanes, acc[i]);
  ahead.lines = line;
}

template <bool Copies>
constexpr decltype(&multiply<1, Copies>) kMultiply[kRows] = {
    multiply<1, Copies>, multiply<2, Copies>, multiply<3, Copies>,
    multiply<4, Copies>, multiply<5, Copies>, multiply<6, Copies>};

// The same for a slab of whole tiles and too few rows to keep the registers busy. It runs along a
// few of the weight's rows at a time: a whole slab's collide in L1, and if they are unaligned, as a
// mapped file's are, each cache line would be fetched twice.
void stream(const float* x, int rows, const float* w, int64_t stride, int cols, float* sums) {
  for (int k0 = 0; k0 < kDepth; k0 += kStreams, w += kStreams * stride) {
    for (int j = 0; j < cols; j += kCols) {
#pragma GCC unroll 32
      for (int i = 0; i < kStreams * kCols; i += std::min(kLine, kCols)) {
        __builtin_prefetch(w + (kStreams + i / kCols) * stride + j + i % kCols, 0, 2);
      }
      for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kCols; v += kLanes) {
          float* sum = sums + j * rows + r * kCols + v;
          Floats acc = load(sum);
#pragma GCC unroll 8
          for (int k = 0; k < kStreams; ++k) {
            acc += load(w + k * stride + j + v) * x[r * kDepth + k0 + k];
          }
          store(sum, acc);
        }
      }
    }
  }
}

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
      if (rows <= kFew && depth == kDepth && cols % kCols == 0) {
        stream(x, rows, slab, stride, cols, sums_.data());
      } else {
        accumulate(x, rows, slab, stride, depth, cols, next);
      }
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
      for (int i = 0; i < kDepth; ++i) to[i] = i < depth ? from[i * x.col_stride] : 0;
    }
  }

  void list_lines(int64_t stride, int cols) {
    count_ = 0;
    for (int k = 0; k < kDepth; ++k) {
      for (int j = 0; j < cols; j += kLine) lines_[count_++] = k * stride + j;
    }
  }

  void accumulate(const float* x, int rows, const float* slab, int64_t stride, int depth, int cols,
                  const float* next) {
    const int groups = int(ceil_div(rows, kRows)), calls = groups * int(ceil_div(cols, kCols));
    const int low = rows / groups, taller = rows % groups, per_run = count_ / (kDepth / kRun);
    const int slow = per_run / calls, extra = per_run % calls;
    alignas(64) float panel[kDepth * kCols];
    Ahead ahead{next, lines_.data(), 0};
    float* sums = sums_.data();
    int owed = 0;  // spreads the lines evenly over the calls, as Bresenham would
    for (int j = 0; j < cols; j += kCols) {
      // The weight's rows often collide in L1, so the first group leaves a copy for the others.
      bool dense = cols - j < kCols || depth < kDepth;
      if (dense) {
        std::fill_n(panel, kDepth * kCols, 0.f);
        for (int k = 0; k < depth; ++k) {
          std::copy_n(slab + j + k * stride, std::min(kCols, cols - j), panel + k * kCols);
        }
      }
      for (int g = 0, r = 0; g < groups; ++g, dense = true) {
        const bool due = (owed += extra) >= calls;
        ahead.pace = slow + due, owed -= due * calls;
        const int height = low + (g < taller);
        (dense || groups == 1 ? kMultiply<false> : kMultiply<true>)[height - 1](
            x + r* kDepth, dense ? panel : slab + j, dense ? kCols : stride, panel, ahead, sums);
        r += height, sums += height * kCols;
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

// x @ weight.T where the weight is stored [in, out], as GPT-2's is, straight from the live weights.
//
// The outputs are the vector lanes, and the inputs come in slabs. The weight's rows collide in the
// caches, and a mapped file's are unaligned. So a few rows of x read only a few of them at once,
// with the threads on different slabs, and memory streams past in order. More rows read a dense
// copy of a patch of the slab, while the next patch is copied and the one after it is prefetched.
// Either way a slab is summed in order and the slabs are added in order, so a row's result does not
// depend on its batch or the thread count.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2;  // a tile: what registers hold
constexpr int kCols = kVectors * kLanes;
constexpr int kRun = 8;                        // inputs that are multiplied with no branch
constexpr int kSlab = 96, kPatch = 64;         // a patch's inputs and outputs
constexpr int kFew = kLanes + 4;               // rows that do not repay a copy
constexpr int kLine = 16;                      // floats in a cache line
constexpr int kPitch = kSlab + kLine;          // of x's rows, padded so that they do not collide
constexpr int kPanel = kSlab * kCols + kLine;  // a tile's columns of a patch, likewise
constexpr int kPanels = kPatch / kCols;

// acc[Rows, kCols] += x[Rows, kRun] @ w[kRun, kCols].
template <int Rows>
__attribute__((always_inline)) inline void multiply(const float* x, const float* w, int64_t stride,
                                                    Floats* acc) {
#pragma GCC unroll 8
  for (int k = 0; k < kRun; ++k, w += stride) {
    Floats weights[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) weights[v] = load_once(w + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const float factor = x[r * kPitch + k];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) acc[r * kVectors + v] += weights[v] * factor;
    }
  }
}

// Rows of x and columns of the output. Their sums are kept as tiles of [rows, kCols].
struct Block {
  const LinearArgs& args;
  int64_t row, col;
  int rows, cols;

  int depth(int64_t k) const { return int(std::clamp<int64_t>(args.x.cols - k, 0, kSlab)); }
  const float* weights(int64_t k, int j) const { return args.weight.floats(col + j, k); }

  // Calls visit(first row, height) for bands of nearly equal height.
  template <class Visit>
  void for_each_band(Visit visit) const {
    const int bands = int(ceil_div(rows, kRows)), low = rows / bands, taller = rows % bands;
    for (int band = 0, r = 0; band < bands; ++band) {
      const int height = low + (band < taller);
      visit(r, height), r += height;
    }
  }

  // x's slab from input k on, padded with zeros to whole runs.
  void gather(int64_t k, float* to) const {
    const int64_t stride = args.x.col_stride;
    const int n = depth(k);
    for (int r = 0; r < rows; ++r, to += kPitch) {
      const float* from = args.x.floats(row + r, k);
      if (stride == 1 && n == kSlab) {
        for (int i = 0; i < kSlab; i += kLanes) store(to + i, load(from + i));
        for (int i = 0; i < kSlab; i += kLine) __builtin_prefetch(from + kSlab + i, 0, 2);
      } else {
        for (int i = 0; i < round_up(n, kRun); ++i) to[i] = i < n ? from[i * stride] : 0;
      }
    }
  }

  // Adds the bias.
  void write(const float* sums) const {
    for (int r = 0; r < rows; ++r) {
      float* out = args.out.floats(row + r, col);
      const float* bias = args.bias ? args.bias + (row + r) * args.bias_stride + col : nullptr;
      for (int j = 0; j < cols; j += kLanes) {
        const float* sum = sums + j / kCols * kCols * rows + r * kCols + j % kCols;
        if (j + kLanes <= cols) {
          store(out + j, bias ? load(sum) + load(bias + j) : load(sum));
        } else {
          for (int i = j; i < cols; ++i) out[i] = bias ? sum[i - j] + bias[i] : sum[i - j];
        }
      }
    }
  }
};

// One run of inputs along `cols` columns of the weight itself, prefetching the next run's.
template <int Rows>
void stream(const float* x, const float* w, int64_t stride, int cols, float* sums, int pitch) {
  for (const float* end = w + cols; w < end; w += kCols, sums += pitch) {
#pragma GCC unroll 32
    for (int i = 0; i < kRun * kCols; i += std::min(kLine, kCols)) {
      __builtin_prefetch(w + (kRun + i / kCols) * stride + i % kCols, 0, 2);
    }
    Floats acc[Rows * kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) acc[i] = load(sums + i * kLanes);
    multiply<Rows>(x, w, stride, acc);
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) store(sums + i * kLanes, acc[i]);
  }
}

void stream_slab(const Block& block, int64_t k, float* sums) {
  constexpr decltype(&stream<1>) kStream[] = {stream<1>, stream<2>, stream<3>,
                                              stream<4>, stream<5>, stream<6>};
  const int rows = block.rows, span = rows <= kRows ? block.cols : 128;  // stays in L1 for a band
  alignas(64) float x[kFew * kPitch];
  block.gather(k, x);
  std::fill_n(sums, rows * block.cols, 0.f);
  for (int i = 0; i < block.depth(k); i += kRun) {
    for (int j = 0; j < block.cols; j += span) {
      block.for_each_band([&](int r, int height) {
        kStream[height - 1](x + r * kPitch + i, block.weights(k + i, j),
                            block.args.weight.col_stride, std::min(span, block.cols - j),
                            sums + j * rows + r * kCols, rows * kCols);
      });
    }
  }
}

// For few rows, whole runs and whole tiles.
void by_slabs(const LinearArgs& args, int threads) {
  constexpr int64_t kWidest = 4096, kAdded = 128;  // columns that are streamed, and then added up
  const int rows = int(args.x.rows);
  const int64_t cols = args.weight.rows, slabs = ceil_div(args.x.cols, kSlab), size = rows * cols;
  const int64_t parts = std::max(ceil_div(cols, kWidest), ceil_div(threads, slabs));
  const int64_t width = round_up(ceil_div(cols, parts), kCols);
  const Buffer<float> sums(slabs * size);
  const auto block = [&](int64_t col, int64_t n) {
    return Block{args, 0, col, rows, int(std::min(n, cols - col))};
  };
#pragma omp parallel num_threads(threads) if (threads > 1 && args.x.cols * cols >= 1 << 15)
  {
#pragma omp for schedule(static)
    for (int64_t i = 0; i < ceil_div(cols, width) * slabs; ++i) {
      const int64_t col = i / slabs * width, slab = i % slabs;
      stream_slab(block(col, width), slab * kSlab, &sums[slab * size + col * rows]);
    }
#pragma omp for schedule(static) nowait
    for (int64_t col = 0; col < cols; col += kAdded) {
      const Block part = block(col, kAdded);
      float* total = &sums[col * rows];
      for (const float* next = total + size; next < total + slabs * size; next += size) {
        for (int i = 0; i < rows * part.cols; i += kLanes) {
          store(total + i, load(total + i) + load(next + i));
        }
      }
      part.write(total);
    }
  }
}

// Copies a patch into panels, a row at a time, spread evenly over `runs` runs.
struct Copier {
  const float* from;
  int64_t stride, ahead;  // to the next row, and to the same row of the next patch
  float* to;
  int rows, runs, owed = 0;

  void copy_row() {
    // One line late, since an unaligned row's first line comes with the patch before.
#pragma GCC unroll 16
    for (int j = 0; j < kPatch; j += kLine) __builtin_prefetch(from + ahead + j + kLine, 0, 2);
#pragma GCC unroll 16
    for (int j = 0; j < kPatch; j += kLanes) {
      store(to + j / kCols * kPanel + j % kCols, load_once(from + j));
    }
    from += stride, to += kCols;
  }
};

template <int Rows>
void tile(const float* x, const float* panel, int runs, float* sums, Copier& shared) {
  Copier copier = shared;  // in registers
  Floats acc[Rows * kVectors] = {};
  for (int i = 0; i < Rows * kCols; i += kLine) __builtin_prefetch(sums + i, 1);
#pragma GCC unroll 1
  for (int run = 0; run < runs; ++run, x += kRun, panel += kRun * kCols) {
    for (copier.owed += copier.rows; copier.owed >= copier.runs; copier.owed -= copier.runs) {
      copier.copy_row();
    }
    multiply<Rows>(x, panel, kCols, acc);
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i, sums += kLanes) store(sums, load(sums) + acc[i]);
  shared.from = copier.from, shared.to = copier.to, shared.owed = copier.owed;
}

// A place in a block's weights. Patches go along a slab, and then on to the next.
struct Patch {
  const Block* block;
  int64_t k;
  int j;

  int cols() const { return std::min(kPatch, block->cols - j); }
  const float* weights() const { return block->weights(k, j); }
  Patch next() const {
    return j + kPatch < block->cols ? Patch{block, k, j + kPatch} : Patch{block, k + kSlab, 0};
  }

  // The copy is padded with zeros to whole runs and tiles. A narrow patch is copied here and now.
  Copier copier(float* panels, int runs) const {
    const int64_t stride = block->args.weight.col_stride;
    const int depth = block->depth(k), deferred = cols() == kPatch ? depth : 0;
    for (int i = deferred; i < round_up(depth, kRun); ++i) {
      for (int c = 0; c < cols(); c += kCols) {
        float* to = panels + c / kCols * kPanel + i * kCols;
        std::fill_n(to, kCols, 0.f);
        if (i < depth) std::copy_n(weights() + i * stride + c, std::min(kCols, cols() - c), to);
      }
    }
    return {weights(), stride, next().weights() - weights(), panels, deferred, runs};
  }
};

struct Scratch {
  Buffer<float> x, patches, sums;
};

void add_patches(const Block& block, Scratch& scratch) {
  constexpr decltype(&tile<1>) kTile[] = {tile<1>, tile<2>, tile<3>, tile<4>, tile<5>, tile<6>};
  float *ready = scratch.patches.data(), *coming = ready + kPanels * kPanel;
  const int bands = int(ceil_div(block.rows, kRows));
  Patch patch{&block, 0, 0};
  Copier copier = patch.copier(ready, 1);
  for (int i = 0; i < copier.rows; ++i) copier.copy_row();
  std::fill_n(scratch.sums.data(), block.rows * round_up(block.cols, kCols), 0.f);
  for (; block.depth(patch.k); patch = patch.next(), std::swap(ready, coming)) {
    if (patch.j == 0) block.gather(patch.k, scratch.x.data());
    const int panels = int(ceil_div(patch.cols(), kCols));
    const int runs = int(ceil_div(block.depth(patch.k), kRun));
    copier = patch.next().copier(coming, panels * bands * runs);
    for (int p = 0; p < panels; ++p) {
      float* sums = &scratch.sums[(patch.j + p * kCols) * block.rows];
      block.for_each_band([&](int r, int height) {
        kTile[height - 1](&scratch.x[r * kPitch], ready + p * kPanel, runs, sums + r * kCols,
                          copier);
      });
    }
  }
  block.write(scratch.sums.data());
}

void by_patches(const LinearArgs& args, int threads) {
  constexpr int64_t kTallest = 96;
  const int64_t rows = args.x.rows, cols = args.weight.rows, layers = ceil_div(rows, kTallest);
  const int64_t widest = layers > 1 ? 768 : 384;  // enough blocks for a slow thread to take fewer
  const int64_t height = ceil_div(rows, layers);
  const int64_t width = round_up(ceil_div(cols, round_up(ceil_div(cols, widest), threads)), kPatch);
  const int64_t strips = ceil_div(cols, width);
  const auto make = [&] {
    return Scratch{Buffer<float>(height * kPitch), Buffer<float>(2 * kPanels * kPanel),
                   Buffer<float>(height * width)};
  };
  const auto body = [&](Scratch& scratch, int64_t i) {
    const int64_t row = i / strips * height, col = i % strips * width;
    const int tall = int(std::min(height, rows - row)), wide = int(std::min(width, cols - col));
    add_patches({args, row, col, tall, wide}, scratch);
  };
  for_each_row(ceil_div(rows, height) * strips, width * args.x.cols, threads, make, body);
}

}  // namespace

void linear_by_input(const LinearArgs& args, int threads) {
  if (args.x.rows == 0 || args.weight.rows == 0) return;
  const bool whole = args.x.cols % kRun == 0 && args.weight.rows % kCols == 0;
  (args.x.rows <= kFew && whole ? by_slabs : by_patches)(args, threads);
}

}  // namespace normfast::NORMFAST_ISA

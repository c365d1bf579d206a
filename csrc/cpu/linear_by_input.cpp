// x @ weight.T where the weight is stored [in, out], as GPT-2's is, straight from the live weights.
//
// The outputs are the vector lanes, and the inputs come in slabs. The weight's rows collide in the
// caches, and a mapped file's are unaligned. So a few rows of x read only a few of them at once,
// with the threads on different slabs, and memory streams past in order. More rows read a dense
// copy of a patch of the slab, while the next patch is copied and the next slab is prefetched.
// Half precision is widened as it is read or copied. Either way a slab is summed in order, and the
// slabs are added in order.
#include "cpu/linear.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kRows = 6, kVectors = kRegisters / 8;  // a tile: what registers hold
constexpr int kCols = kVectors * kLanes;
constexpr int kRun = 8;                        // inputs that are multiplied with no branch
constexpr int kSlab = 64, kPatch = 64;         // a patch's inputs and outputs
constexpr int kFew = 2 * kRows;                // rows that do not repay a copy
constexpr int kLine = 16;                      // floats in a cache line
constexpr int kPitch = kSlab + kLine;          // of x's rows, padded so that they do not collide
constexpr int kPanel = kSlab * kCols + kLine;  // a tile's columns of a patch, likewise
constexpr int kPanels = kPatch / kCols;

// acc[Rows, kCols] += x[Rows, kRun] @ w[kRun, kCols].
template <int Rows, Dtype D>
__attribute__((always_inline)) inline void multiply(const float* x, const Element<D>* w,
                                                    int64_t stride, Floats* acc) {
#pragma GCC unroll 8
  for (int k = 0; k < kRun; ++k, w += stride) {
    Floats weights[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) weights[v] = load_as_floats<D>(w + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const float factor = x[r * kPitch + k];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) acc[r * kVectors + v] += weights[v] * factor;
    }
  }
}

// Rows of x and columns of the output. Their sums are kept as tiles of [rows, kCols].
template <Dtype D>
struct Section {
  const LinearArgs& args;
  int64_t row, col;
  int rows, cols;

  int depth(int64_t k) const { return int(std::clamp<int64_t>(args.x.cols - k, 0, kSlab)); }
  int64_t stride() const { return args.weight.values.col_stride; }
  const Element<D>* weights(int64_t k, int j) const {
    return static_cast<const Element<D>*>(args.weight.values.data) + k * stride() + col + j;
  }

  // x's slab from input k on, padded with zeros.
  void gather(int64_t k, float* to) const {
    for (int r = 0; r < rows; ++r, to += kPitch) {
      const float* from = read_span(args.x, row + r, k, kSlab, to, 0);
      for (int i = 0; i < kSlab; i += kLanes) {
        store(to + i, D == Dtype::bf16 ? round_to_bf16(load(from + i)) : load(from + i));
      }
      if (args.x.col_stride != 1) continue;
      for (int i = 0; i < kSlab; i += kLine) {
        __builtin_prefetch(args.x.at(row + r, k + kSlab + i), 0, 2);
      }
    }
  }

  void write(const float* sums) const {
    for (int r = 0; r < rows; ++r) {
      for (int j = 0; j < cols; j += kCols) {
        const float* sum = sums + j * rows + r * kCols;
        write_sums<kCols>(args, row + r, col + j, [&](int i) { return load(sum + i); });
      }
    }
  }
};

// One run of inputs along `cols` columns of the weight itself, prefetching the next run's.
template <int Rows, Dtype D>
__attribute__((noinline)) void stream(const float* x, const Element<D>* w, int64_t stride, int cols,
                                      float* sums, int pitch) {
  for (const auto* end = w + cols; w < end; w += kCols, sums += pitch) {
#pragma GCC unroll 32
    for (int i = 0; i < kRun * kCols; i += std::min<int>(64 / sizeof *w, kCols)) {
      __builtin_prefetch(w + (kRun + i / kCols) * stride + i % kCols, 0, Rows <= 2 ? 3 : 2);
    }
    Floats acc[Rows * kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) acc[i] = load(sums + i * kLanes);
    multiply<Rows, D>(x, w, stride, acc);
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) store(sums + i * kLanes, acc[i]);
  }
}

template <Dtype D>
void stream_slab(const Section<D>& block, int64_t k, float* sums) {
  const int rows = block.rows, span = rows <= kRows ? block.cols : 128;  // stays in L1 for a band
  alignas(64) float x[kFew * kPitch];
  block.gather(k, x);
  std::fill_n(sums, rows * block.cols, 0.f);
  for (int i = 0; i < block.depth(k); i += kRun) {
    for (int j = 0; j < block.cols; j += span) {
      for_each_band(rows, kRows, [&](int r, int height) {
        with_constant<kRows>(height, [&](auto n) {
          stream<n, D>(x + r * kPitch + i, block.weights(k + i, j), block.stride(),
                       std::min(span, block.cols - j), sums + j * rows + r * kCols, rows * kCols);
        });
      });
    }
  }
}

// For few rows, whole runs and whole tiles.
template <Dtype D>
void by_slabs(const LinearArgs& args, Worker& worker) {
  constexpr int64_t kWidest = 4096, kAdded = 128;  // columns that are streamed, and then added up
  const int rows = int(args.x.rows);
  const int64_t cols = args.out.cols, slabs = ceil_div(args.x.cols, kSlab), size = rows * cols;
  const int64_t parts = std::max(ceil_div(cols, kWidest), ceil_div(worker.team_size(), slabs));
  const int64_t width = round_up(ceil_div(cols, parts), kCols);
  float* sums = worker.common<float>(slabs * size);
  const auto block = [&](int64_t col, int64_t n) {
    return Section<D>{args, 0, col, rows, int(std::min(n, cols - col))};
  };
  worker.share(ceil_div(cols, width) * slabs, [&](int64_t i) {
    const int64_t col = i / slabs * width, slab = i % slabs;
    stream_slab(block(col, width), slab * kSlab, &sums[slab * size + col * rows]);
  });
  worker.barrier();
  worker.share(ceil_div(cols, kAdded), [&](int64_t i) {
    const Section<D> part = block(i * kAdded, kAdded);
    float* total = &sums[part.col * rows];
    for (const float* next = total + size; next < total + slabs * size; next += size) {
      for (int j = 0; j < rows * part.cols; j += kLanes) {
        store(total + j, load(total + j) + load(next + j));
      }
    }
    part.write(total);
  });
}

// Prefetches a slab along several of its rows at once, which the hardware's prefetcher can follow.
template <Dtype D>
struct Prefetcher {
  static constexpr int kStep = 64 / sizeof(Element<D>), kLines = kPatch / kStep;

  const Element<D>* rows;
  int64_t stride;
  int cols, j = 0;

  // As much as a row of a patch has.
  void advance() {
#pragma GCC unroll 4
    for (int i = 0; i < kLines; ++i) __builtin_prefetch(rows + i * stride + j, 0, 2);
    if ((j += kStep) >= cols) j = 0, rows += kLines * stride;
  }
};

// Copies a patch into panels, a row at a time, spread evenly over `runs` runs.
template <Dtype D>
struct Copier {
  const Element<D>* from;
  float* to;
  Prefetcher<D> ahead;
  int rows, runs, owed = 0;

  void copy_row() {
    ahead.advance();
#pragma GCC unroll 16
    for (int j = 0; j < kPatch; j += kLanes) {
      store(to + j / kCols * kPanel + j % kCols, load_as_floats<D>(from + j));
    }
    from += ahead.stride, to += kCols;
  }
};

template <int Rows, Dtype D>
__attribute__((noinline)) void tile(const float* x, const float* panel, int runs, float* sums,
                                    Copier<D>& shared) {
  Copier<D> copier = shared;  // in registers
  Floats acc[Rows * kVectors] = {};
  for (int i = 0; i < Rows * kCols; i += kLine) __builtin_prefetch(sums + i, 1);
#pragma GCC unroll 1
  for (int run = 0; run < runs; ++run, x += kRun, panel += kRun * kCols) {
    for (copier.owed += copier.rows; copier.owed >= copier.runs; copier.owed -= copier.runs) {
      copier.copy_row();
    }
    multiply<Rows, Dtype::f32>(x, panel, kCols, acc);
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i, sums += kLanes) store(sums, load(sums) + acc[i]);
  shared = copier;
}

// A place in a block's weights. Patches go along a slab, and then on to the next.
template <Dtype D>
struct Patch {
  const Section<D>* block;
  int64_t k;
  int j;

  int cols() const { return std::min(kPatch, block->cols - j); }
  const Element<D>* weights() const { return block->weights(k, j); }
  Prefetcher<D> prefetcher() const { return {weights(), block->stride(), block->cols}; }
  Patch next() const {
    return j + kPatch < block->cols ? Patch{block, k, j + kPatch} : Patch{block, k + kSlab, 0};
  }

  // The copy is padded with zeros to whole runs and tiles. A narrow patch is copied here and now.
  Copier<D> copier(float* panels, int runs, Prefetcher<D> ahead) const {
    const Matrix& w = block->args.weight.values;
    const Matrix by_input{w.data, D, w.cols, w.rows, w.col_stride, 1};
    const int depth = block->depth(k), deferred = cols() == kPatch ? depth : 0;
    for (int i = deferred; i < round_up(depth, kRun); ++i) {
      for (int c = 0; c < cols(); c += kCols) {
        float* to = panels + c / kCols * kPanel + i * kCols;
        static constexpr float kZeros[kCols] = {};
        const float* from =
            i < depth ? read_span(by_input, k + i, block->col + j + c, kCols, to, 0) : kZeros;
        std::memmove(to, from, sizeof kZeros);
      }
    }
    if (j == 0) ahead = Patch{block, block->depth(k + kSlab) ? k + kSlab : k, 0}.prefetcher();
    return {weights(), panels, ahead, deferred, runs};
  }
};

template <Dtype D>
void add_patches(const Section<D>& block, Worker& worker) {
  const int size = int(block.rows * round_up(block.cols, kCols));
  float *x = worker.scratch<float, 0>(block.rows * kPitch), *sums = worker.scratch<float, 1>(size);
  float *ready = worker.scratch<float, 2>(2 * kPanels * kPanel), *coming = ready + kPanels * kPanel;
  const int bands = int(ceil_div(block.rows, kRows));
  Patch<D> patch{&block, 0, 0};
  Prefetcher<D> first = patch.prefetcher();
  for (int i = 0; i < kSlab * block.cols / kPatch; ++i) first.advance();
  Copier<D> copier = patch.copier(ready, 1, first);
  for (int i = 0; i < copier.rows; ++i) copier.copy_row();
  std::fill_n(sums, size, 0.f);
  for (; block.depth(patch.k); patch = patch.next(), std::swap(ready, coming)) {
    if (patch.j == 0) block.gather(patch.k, x);
    const int panels = int(ceil_div(patch.cols(), kCols));
    const int runs = int(ceil_div(block.depth(patch.k), kRun));
    copier = patch.next().copier(coming, panels * bands * runs, copier.ahead);
    for (int p = 0; p < panels; ++p) {
      float* part = sums + (patch.j + p * kCols) * block.rows;
      for_each_band(block.rows, kRows, [&](int r, int height) {
        with_constant<kRows>(height, [&](auto n) {
          tile<n>(x + r * kPitch, ready + p * kPanel, runs, part + r * kCols, copier);
        });
      });
    }
  }
  block.write(sums);
}

template <Dtype D>
void by_patches(const LinearArgs& args, Worker& worker) {
  constexpr int64_t kTallest = 96;
  const int64_t rows = args.x.rows, cols = args.out.cols, layers = ceil_div(rows, kTallest);
  const int64_t widest = layers > 1 ? 768 : 1536;  // the sums stay in L2
  const int64_t height = ceil_div(rows, layers);
  const int64_t parts = round_up(ceil_div(cols, widest), worker.team_size());
  const int64_t width = round_up(ceil_div(cols, parts), kPatch), strips = ceil_div(cols, width);
  const auto body = [&](int64_t i) {
    const int64_t row = i / strips * height, col = i % strips * width;
    const int tall = int(std::min(height, rows - row)), wide = int(std::min(width, cols - col));
    add_patches<D>({args, row, col, tall, wide}, worker);
  };
  worker.share(ceil_div(rows, height) * strips, body, 1);
}

template <Dtype D>
void compute(const LinearArgs& args, Worker& worker) {
  const bool whole = args.x.cols % kRun == 0 && args.out.cols % kCols == 0;
  (args.x.rows <= kFew && whole ? by_slabs<D> : by_patches<D>)(args, worker);
}

}  // namespace

void linear_by_input(const LinearArgs& args, Worker& worker) {
  switch (args.weight.values.dtype) {
    case Dtype::f32:
      return compute<Dtype::f32>(args, worker);
    case Dtype::f16:
      return compute<Dtype::f16>(args, worker);
    case Dtype::bf16:
      return compute<Dtype::bf16>(args, worker);
  }
}

}  // namespace normfast::NORMFAST_ISA

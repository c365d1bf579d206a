// x @ weight.T in 8 bits, where the weight is packed as Int8Args says.
//
// x is rounded in groups of inputs, each to its own scale, so that a transformer's few huge
// activations cost only their neighbours any digits. The byte product wants one side unsigned. That
// is the weight, stored plus 128, so the correction is one number for each group of x. Integer sums
// are exact and groups are added in order, so a row's result does not depend on its batch or the
// thread count.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kPanel = Int8Args::kPanel, kGroup = Int8Args::kGroup;
constexpr int kRows = kLanes == 16 ? 6 : 4, kVectors = kLanes == 16 ? 4 : 2;  // what registers hold
constexpr int kCols = kVectors * kLanes;
constexpr int kBlockRows = 96;                 // of x, which stay in L2
constexpr int kLine = 64, kStep = 4 * kPanel;  // bytes: a cache line, and four inputs of a panel

using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Each lane's two products of 16-bit numbers, added.
inline Ints pair_products(Shorts a, Shorts b) {
#if NORMFAST_LANES == 16 && defined(__AVX512BW__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif NORMFAST_LANES == 8 && defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif NORMFAST_LANES == 4 && defined(__SSE2__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const Words products = Words(a * b);  // a byte times a signed byte fits
  return (Ints(products << 16) >> 16) + (Ints(products) >> 16);
#endif
}

inline Ints broadcast(const void* word) { return Ints{} + load<int32_t>(word); }

// A group's inputs, widened once for all the outputs. AVX2's byte product would saturate.
struct Widening {
  int16_t even[kGroup / 2], odd[kGroup / 2];

  void set(const int8_t* x) {
    for (int i = 0; i < kGroup / 2; ++i) even[i] = x[2 * i], odd[i] = x[2 * i + 1];
  }

  // sum + each lane's four unsigned bytes of w times the four inputs from k on.
  Ints dot(Ints sum, Ints w, size_t k) const {
    return sum + pair_products(Shorts(w) & 255, Shorts(broadcast(even + k / 2))) +
           pair_products(Shorts(UShorts(w) >> 8), Shorts(broadcast(odd + k / 2)));
  }
};

#if NORMFAST_LANES == 16 && defined(__AVX512BW__)
// The same in one instruction. It is in assembly, so that the build still runs on CPUs without it.
struct Vnni {
  int8_t values[kGroup];

  void set(const int8_t* x) { std::copy_n(x, kGroup, values); }

  Ints dot(Ints sum, Ints w, size_t k) const {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(broadcast(values + k)));
    return sum;
  }
};
bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
#else
using Vnni = Widening;
bool has_vnni() { return false; }
#endif

template <class Product>
struct Group {
  Product inputs;
  int32_t offset;  // -128 times their sum
  float scale;     // NaN if an input is not finite
};

template <class Product>
void quantize(const float* x, Group<Product>& group) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats top = splat(1e-30f), poison{};
  for (int k = 0; k < kGroup; k += kLanes) {
    const Floats v = load(x + k);
    top = max(max(v, -v), top), poison += v * 0;
  }
  const float largest = max_lanes(top), inverse = 127 / largest;
  int8_t values[kGroup];
  Ints sum{};
  for (int k = 0; k < kGroup; k += kLanes) {
    const Ints rounded = Ints(Words(load(x + k) * inverse + kRound) << 24) >> 24;
    store(values + k, __builtin_convertvector(rounded, Bytes));
    sum += rounded;
  }
  group.offset = -128 * sum_lanes(sum), group.scale = largest / 127 + sum_lanes(poison);
  group.inputs.set(values);
}

template <class Product>
void quantize_row(const Matrix& x, int64_t row, Group<Product>* groups) {
  for (int64_t k = 0; k < x.cols; k += kGroup) {
    if (x.col_stride == 1 && k + kGroup <= x.cols) {
      quantize(x.floats(row, k), *groups++);
    } else {
      float dense[kGroup] = {};
      for (int i = 0; i < kGroup && k + i < x.cols; ++i) dense[i] = *x.floats(row, k + i);
      quantize(dense, *groups++);
    }
  }
}

// Lines [first, last) of each step of the next panel are prefetched under this one's arithmetic.
struct Ahead {
  const uint8_t* panel;
  int first, last;
};

// sums[Rows, kCols] = Rows rows of x, of `groups` each, times the panel's columns from w on.
template <class Product, int Rows>
void multiply(const Group<Product>* x, int64_t groups, const uint8_t* w, Ahead ahead, float* sums) {
  std::fill_n(sums, Rows * kCols, 0.f);
  for (const auto* end = x + groups; x < end; ++x) {
    Ints acc[Rows * kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) acc[i] = Ints{} + x[i / kVectors * groups].offset;
#pragma GCC unroll 1
    for (size_t k = 0; k < kGroup; k += 4, w += kStep, ahead.panel += kStep) {
      for (int i = ahead.first; i < ahead.last; ++i) {
        __builtin_prefetch(ahead.panel + i * kLine, 0, 2);
      }
      Ints weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) weights[v] = load<Ints>(w + v * sizeof(Ints));
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          acc[r * kVectors + v] = x[r * groups].inputs.dot(acc[r * kVectors + v], weights[v], k);
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) {
      const Floats part = __builtin_convertvector(acc[i], Floats);
      store(sums + i * kLanes, load(sums + i * kLanes) + part * x[i / kVectors * groups].scale);
    }
  }
}

template <class Product, int Rows = kRows>
auto multiply_for(int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_for<Product, Rows - 1>(rows);
  }
  return &multiply<Product, Rows>;
}

// Output columns [col, col + kPanel) of the `rows` rows from `row` on, which x holds.
template <class Product>
void panel(const Int8Args& args, const Group<Product>* x, int64_t row, int rows, int64_t col) {
  const int64_t groups = ceil_div(args.x.cols, kGroup), bytes = kPanel * groups * kGroup;
  const uint8_t* w = args.weight + col / kPanel * bytes;
  const uint8_t* next = col + kPanel < args.out.cols ? w + bytes : w;
  const int cols = int(std::min<int64_t>(kPanel, args.out.cols - col));
  const int bands = int(ceil_div(rows, kRows)), passes = bands * int(ceil_div(cols, kCols));
  for (int j = 0, pass = 0; j < cols; j += kCols) {
    const int width = std::min(kCols, cols - j);
    const float* scales = args.scales + col + j;
    static constexpr float kNoBias[kCols] = {};
    const float* bias = args.bias ? args.bias + col + j : kNoBias;
    for (int band = 0, r = 0; band < bands; ++band, ++pass) {
      const int height = rows / bands + (band < rows % bands), lines = kStep / kLine;
      const Ahead ahead{next, lines * pass / passes, lines * (pass + 1) / passes};
      alignas(64) float sums[kRows][kCols];
      multiply_for<Product>(height)(x + r * groups, groups, w + 4 * j, ahead, sums[0]);
      for (int i = 0; i < height; ++i, ++r) {
        float* out = args.out.floats(row + r, col + j);
        for (int n = 0; n < width; ++n) out[n] = sums[i][n] * scales[n] + bias[n];
      }
    }
  }
}

template <class Product>
void compute(const Int8Args& args, int threads) {
  const int64_t rows = args.x.rows, groups = ceil_div(args.x.cols, kGroup), cols = args.out.cols;
  const Buffer<Group<Product>> x(std::min<int64_t>(rows, kBlockRows) * groups);
#pragma omp parallel num_threads(threads) if (threads > 1 && args.x.cols * cols >= 1 << 16)
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    const int height = int(std::min<int64_t>(kBlockRows, rows - row));
#pragma omp for schedule(static)
    for (int r = 0; r < height; ++r) quantize_row(args.x, row + r, &x[r * groups]);
#pragma omp for schedule(guided, 2)
    for (int64_t col = 0; col < cols; col += kPanel) panel(args, x.data(), row, height, col);
  }
}

}  // namespace

void linear_int8(const Int8Args& args, int threads) {
  (has_vnni() ? compute<Vnni> : compute<Widening>)(args, threads);
}

}  // namespace normfast::NORMFAST_ISA

// x @ weight.T where the weight is stored [out, in], as nn.Linear's is, straight from the live
// weights.
//
// BLAS repacks the weights on every call, which a few rows cannot repay. Here the inputs are the
// vector lanes, so a row of the weight is loaded as it lies and widened in registers. Each pair of
// rows has a vector of partial sums, whose lanes are added at the end. Only x is packed. The
// weights stream from memory once for each block of x, prefetched under the arithmetic.
#include "cpu/linear.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kRows = 6, kCols = kRegisters / 8;  // a tile of x's rows and the weight's
constexpr int kStrip = 32;                        // rows of the weight that stay in L2
constexpr int kChunk = 48;                  // the most vectors of each row of x that stay in L1
constexpr int64_t kBlockBytes = 384 << 10;  // of x, which stay in L2

// A format says how a step of kInputs inputs is multiplied, as kParts vectors.
template <Dtype D>
struct OneVector {
  static constexpr int kInputs = kLanes, kParts = 1, kBytes = kInputs * sizeof(Element<D>);

  static Floats inputs(const float* x, int) { return load(x); }
  static Floats weights(const char* w, int) {
    return load_as_floats<D>(reinterpret_cast<const Element<D>*>(w));
  }
  static Floats add_product(Floats sum, Floats x, Floats w) { return sum + x * w; }
};

template <int... I>
inline Floats every_other(const float* x, int first, std::integer_sequence<int, I...>) {
  const Floats a = load(x), b = load(x + kLanes);
  return first ? shuffle<(2 * I + 1)...>(a, b) : shuffle<(2 * I)...>(a, b);
}

// A lane holds two bf16 weights. A shift widens the first, and a mask the second.
struct Bf16Widened {
  static constexpr int kInputs = 2 * kLanes, kParts = 2, kBytes = 2 * kInputs;

  static Floats inputs(const float* x, int part) {
    return round_to_bf16(every_other(x, part, std::make_integer_sequence<int, kLanes>()));
  }
  static Floats weights(const char* w, int part) {
    return Floats(part ? load<Words>(w) & 0xFFFF0000 : load<Words>(w) << 16);
  }
  static Floats add_product(Floats sum, Floats x, Floats w) { return sum + x * w; }
};

#if NORMFAST_LANES == 16 && defined(__AVX512BW__)
// Both in one instruction. It is in assembly, so that the build still runs on CPUs without it.
struct Bf16Dot {
  static constexpr int kInputs = 2 * kLanes, kParts = 1, kBytes = 2 * kInputs;

  static Floats inputs(const float* x, int) {
    Floats pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(load(x)), "v"(load(x + kLanes)));
    return pairs;
  }
  static Floats weights(const char* w, int) { return load_once(w); }
  static Floats add_product(Floats sum, Floats x, Floats w) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
    return sum;
  }
};

// Intel's takes longer than the two multiplications that it replaces.
bool has_fast_bf16_dot() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
#else
using Bf16Dot = Bf16Widened;
bool has_fast_bf16_dot() { return false; }
#endif

template <class Format>
int64_t vectors_in(int64_t inputs) {
  return ceil_div(inputs, Format::kInputs) * Format::kParts;
}

// `rows` rows of x from `row` on, as bands of [steps, parts, height] vectors.
template <class Format>
void pack(const Matrix& x, int64_t row, int rows, Floats* packed) {
  constexpr int kSpan = 256;
  const int64_t vectors = vectors_in<Format>(x.cols);
  for_each_band(rows, kRows, [&](int first, int height) {
    for (int r = 0; r < height; ++r) {
      Floats* to = packed + first * vectors + r;
      for (int64_t k = 0; k < x.cols; k += kSpan) {
        alignas(64) float buffer[kSpan];
        const int width = int(std::min<int64_t>(kSpan, round_up(x.cols - k, Format::kInputs)));
        const float* from = read_span(x, row + first + r, k, width, buffer, 0);
        for (int i = 0; i < width; i += Format::kInputs) {
          for (int part = 0; part < Format::kParts; ++part, to += height) {
            *to = Format::inputs(from + i, part);
          }
        }
      }
    }
  });
}

// Runs ahead to the next strip, by `pace` bytes for each byte that a tile reads, over 256.
struct NextStrip {
  const char* next;
  int pace;

  template <int Bytes, int Cols>
  void prefetch(const char* const (&)[Cols], int64_t) {
#pragma GCC unroll 4
    for (int i = 0; i < Cols * Bytes; i += 64) __builtin_prefetch(next + i, 0, 2);
    next += Cols * Bytes * pace >> 8;
  }
};

// Runs ahead of each of a tile's rows.
struct AlongRows {
  template <int Bytes, int Cols>
  void prefetch(const char* const (&rows)[Cols], int64_t k) {
#pragma GCC unroll 8
    for (const char* row : rows) __builtin_prefetch(row + k + 1024);
  }
};

// Each row's sums for a strip, kCols outputs to a vector.
using Sums = Floats[kRows][kStrip / kCols];

// Multiplies a band of x by Cols rows of the weight, and sets or adds to the sums from `place` on.
template <class Format, int Rows, int Cols, class Prefetcher>
__attribute__((always_inline)) inline void tile(const Floats* x, const char* const* rows,
                                                int64_t offset, int64_t steps, Prefetcher& ahead,
                                                Sums& sums, int place, bool adds) {
  Floats acc[Rows][Cols] = {};
  const char* w[Cols];
  for (int j = 0; j < Cols; ++j) w[j] = rows[j] + offset;
  Prefetcher own = ahead;  // in registers
#pragma GCC unroll 1
  for (int64_t k = 0; k < steps * Format::kBytes; k += Format::kBytes) {
    own.template prefetch<Format::kBytes>(w, k);
#pragma GCC unroll 2
    for (int part = 0; part < Format::kParts; ++part, x += Rows) {
      Floats weights[Cols];
#pragma GCC unroll 8
      for (int j = 0; j < Cols; ++j) weights[j] = Format::weights(w[j] + k, part);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Floats inputs = load_once(x + r);
#pragma GCC unroll 8
        for (int j = 0; j < Cols; ++j) {
          acc[r][j] = Format::add_product(acc[r][j], inputs, weights[j]);
        }
      }
    }
  }
  ahead = own;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int j = 0; j < Cols; j += kCols) {
      Floats& sum = sums[r][(place + j) / kCols];
      const Floats part = fold<1, kCols>(&acc[r][j]);
      sum = adds ? sum + part : part;
    }
  }
}

// kStrip rows of the weight, of which the j-th is row(j). Past the last row, that one is repeated.
template <class Format>
struct Strip {
  const char* rows[kStrip];
  int64_t steps, chunk;
  bool has_tail;  // a last, partial step. It is copied, so that nothing past a row is read
  const char* tails[kStrip];
  char padded[kStrip][Format::kBytes];

  template <class Row>
  Strip(const Matrix& weight, Row row)
      : steps(weight.cols / Format::kInputs), has_tail(weight.cols % Format::kInputs) {
    chunk = steps ? ceil_div(steps, ceil_div(steps * Format::kParts, kChunk)) : 1;
    const int64_t whole = steps * Format::kBytes, bytes = weight.cols * size_of(weight.dtype);
    for (int j = 0; j < kStrip; ++j) {
      rows[j] = static_cast<const char*>(weight.at(std::min(row(j), weight.rows - 1), 0));
      if (!has_tail) continue;
      std::fill(std::copy(rows[j] + whole, rows[j] + bytes, padded[j]), std::end(padded[j]), 0);
      tails[j] = padded[j];
    }
  }

  // A chunk of x meets Together rows of the weight, Cols at a time, before the next chunk is read.
  template <int Rows, int Cols, int Together, class Prefetcher>
  __attribute__((noinline)) void multiply(const Floats* x, Prefetcher& ahead, Sums& sums) const {
    constexpr int kStep = Rows * Format::kParts;
    for (int first = 0; first < kStrip; first += Together) {
      for (int64_t step = 0; step < steps; step += chunk) {
        for (int j = first; j < first + Together; j += Cols) {
          tile<Format, Rows, Cols>(x + step * kStep, rows + j, step * Format::kBytes,
                                   std::min(chunk, steps - step), ahead, sums, j, step > 0);
        }
      }
    }
    for (int j = 0; has_tail && j < kStrip; j += Cols) {
      tile<Format, Rows, Cols>(x + steps * kStep, tails + j, 0, 1, ahead, sums, j, steps > 0);
    }
  }
};

// The sums of a strip's outputs from j on.
inline Floats total(const Sums& sums, int row, int j) {
  return fold<kCols, kLanes / kCols>(&sums[row][j / kCols]);
}

// One band of x reads each weight once, and waits for memory. A core gets more from that if it
// reads several long streams at once. So a worker's outputs are cut into that many parts, and each
// of its strips takes the next few rows of every part.
template <class Format, int Rows>
void by_streams(const LinearArgs& args, Worker& worker) {
  constexpr int kStreams = Rows * 8 <= kRegisters / 2 ? 8 : Rows <= 2 ? 4 : kCols;
  constexpr int kEach = kStrip / kStreams, kMost = 64;  // rows of a part in a strip; and strips
  const Matrix& weight = args.weight.values;
  Floats* packed = worker.scratch<Floats>(Rows * vectors_in<Format>(weight.cols));
  float* outputs = worker.scratch<float, 1>(Rows * kMost * kStrip);
  bool is_packed = false;
  const auto body = [&](int64_t first, int64_t last) {
    if (!std::exchange(is_packed, true)) pack<Format>(args.x, 0, Rows, packed);
    const int64_t strips = last - first, width = strips * kStrip;
    for (int64_t i = 0; i < strips; ++i) {
      const auto place = [&](int j) { return (j % kStreams * strips + i) * kEach + j / kStreams; };
      const Strip<Format> strip(weight, [&](int j) { return first * kStrip + place(j); });
      AlongRows ahead;
      Sums sums;
      strip.template multiply<Rows, kStreams, kStreams>(packed, ahead, sums);
      for (int r = 0; r < Rows; ++r) {
        for (int j = 0; j < kStrip; j += kLanes) {
          const Floats some = total(sums, r, j);
          for (int lane = 0; lane < kLanes; ++lane)
            outputs[r * width + place(j + lane)] = some[lane];
        }
      }
    }
    for (int r = 0; r < Rows; ++r) {
      for (int64_t col = 0; col < width; col += kStrip) {
        const float* sums = outputs + r * width + col;
        write_sums<kStrip>(args, r, first * kStrip + col, [&](int j) { return load(sums + j); });
      }
    }
  };
  worker.share_runs(ceil_div(weight.rows, kStrip), body, kMost);
}

template <class Format>
void by_strips(const LinearArgs& args, Worker& worker) {
  const Matrix& weight = args.weight.values;
  const int64_t vectors = vectors_in<Format>(weight.cols);
  const int64_t tallest = std::clamp<int64_t>(kBlockBytes / sizeof(Floats) / vectors, 48, 144);
  const int64_t height = ceil_div(args.x.rows, ceil_div(args.x.rows, tallest));
  const int64_t strips = ceil_div(weight.rows, kStrip);
  const int64_t row_bytes = weight.row_stride * size_of(weight.dtype);
  Floats* packed = worker.scratch<Floats>(height * vectors);
  int64_t packed_row = -1;
  worker.share(ceil_div(args.x.rows, height) * strips, [&](int64_t i) {
    const int64_t row = i / strips * height, col = i % strips * kStrip;
    const int rows = int(std::min(height, args.x.rows - row));
    if (std::exchange(packed_row, row) != row) pack<Format>(args.x, row, rows, packed);
    const Strip<Format> strip(weight, [&](int j) { return col + j; });
    NextStrip ahead{strip.rows[0] + kStrip * row_bytes, int(ceil_div(256, ceil_div(rows, kRows)))};
    for_each_band(rows, kRows, [&](int first, int band) {
      Sums sums;
      with_constant<kRows>(band, [&](auto n) {
        strip.template multiply<n, kCols, kStrip>(packed + first * vectors, ahead, sums);
      });
      for (int r = 0; r < band; ++r) {
        write_sums<kStrip>(args, row + first + r, col, [&](int j) { return total(sums, r, j); });
      }
    });
  });
}

template <class Format>
void compute(const LinearArgs& args, Worker& worker) {
  if (args.x.rows > kRows) return by_strips<Format>(args, worker);
  with_constant<kRows>(int(args.x.rows), [&](auto n) { by_streams<Format, n>(args, worker); });
}

}  // namespace

void linear_by_output(const LinearArgs& args, Worker& worker) {
  switch (args.weight.values.dtype) {
    case Dtype::f32:
      return compute<OneVector<Dtype::f32>>(args, worker);
    case Dtype::f16:
      return compute<OneVector<Dtype::f16>>(args, worker);
    case Dtype::bf16:
      return (has_fast_bf16_dot() ? compute<Bf16Dot> : compute<Bf16Widened>)(args, worker);
  }
}

}  // namespace normfast::NORMFAST_ISA

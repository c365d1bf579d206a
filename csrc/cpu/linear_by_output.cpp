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

// `rows` rows of x from `row` on, as bands of [steps, parts, height] vectors.
template <class Format>
void pack(const Matrix& x, int64_t row, int rows, Floats* packed) {
  constexpr int kSpan = 256;
  const int64_t vectors = ceil_div(x.cols, Format::kInputs) * Format::kParts;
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

// Runs ahead through the weights, by `pace` bytes for each byte that a tile reads, over 256.
struct Prefetcher {
  const char* next;
  int pace;
};

// Each row's sums for a strip, kCols outputs to a vector.
using Sums = Floats[kRows][kStrip / kCols];

// Multiplies a band of x by Cols rows of the weight, and sets or adds to the sums from `place` on.
template <class Format, int Rows, int Cols>
__attribute__((always_inline)) inline void tile(const Floats* x, const char* const* rows,
                                                int64_t offset, int64_t steps, Prefetcher& ahead,
                                                Sums& sums, int place, bool adds) {
  constexpr int kStepBytes = Cols * Format::kBytes;
  Floats acc[Rows][Cols] = {};
  const char* w[Cols];
  for (int j = 0; j < Cols; ++j) w[j] = rows[j] + offset;
  const char* next = ahead.next;
  const int advance = kStepBytes * ahead.pace / 256;
#pragma GCC unroll 1
  for (int64_t k = 0; k < steps * Format::kBytes; k += Format::kBytes, next += advance) {
#pragma GCC unroll 4
    for (int i = 0; i < kStepBytes; i += 64) __builtin_prefetch(next + i, 0, 2);
#pragma GCC unroll 2
    for (int part = 0; part < Format::kParts; ++part, x += Rows) {
      Floats weights[Cols];
#pragma GCC unroll 4
      for (int j = 0; j < Cols; ++j) weights[j] = Format::weights(w[j] + k, part);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Floats inputs = load_once(x + r);
#pragma GCC unroll 4
        for (int j = 0; j < Cols; ++j) {
          acc[r][j] = Format::add_product(acc[r][j], inputs, weights[j]);
        }
      }
    }
  }
  ahead.next = next;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 2
    for (int j = 0; j < Cols; j += kCols) {
      Floats& sum = sums[r][(place + j) / kCols];
      const Floats part = fold<1, kCols>(&acc[r][j]);
      sum = adds ? sum + part : part;
    }
  }
}

// kStrip rows of the weight. Past its last row, that one is repeated.
template <class Format>
struct Strip {
  const char* rows[kStrip];
  int64_t steps, chunk;
  bool has_tail;  // a last, partial step. It is copied, so that nothing past a row is read
  const char* tails[kStrip];
  char padded[kStrip][Format::kBytes];

  Strip(const Matrix& weight, int64_t col)
      : steps(weight.cols / Format::kInputs), has_tail(weight.cols % Format::kInputs) {
    chunk = steps ? ceil_div(steps, ceil_div(steps * Format::kParts, kChunk)) : 1;
    const int64_t whole = steps * Format::kBytes, bytes = weight.cols * size_of(weight.dtype);
    for (int j = 0; j < kStrip; ++j) {
      rows[j] = static_cast<const char*>(weight.at(std::min(col + j, weight.rows - 1), 0));
      if (!has_tail) continue;
      std::fill(std::copy(rows[j] + whole, rows[j] + bytes, padded[j]), std::end(padded[j]), 0);
      tails[j] = padded[j];
    }
  }

  // A chunk of x meets `together` rows of the weight before the next chunk is read.
  template <int Rows>
  __attribute__((noinline)) void multiply(const Floats* x, int together, Prefetcher& ahead,
                                          Sums& sums) const {
    constexpr int kWide = Rows <= 2 ? 4 : kCols;  // enough sums to hide their latency
    constexpr int kStep = Rows * Format::kParts;
    for (int first = 0; first < kStrip; first += together) {
      for (int64_t step = 0; step < steps; step += chunk) {
        for (int j = first; j < first + together; j += kWide) {
          tile<Format, Rows, kWide>(x + step * kStep, rows + j, step * Format::kBytes,
                                    std::min(chunk, steps - step), ahead, sums, j, step > 0);
        }
      }
    }
    for (int j = 0; has_tail && j < kStrip; j += kWide) {
      tile<Format, Rows, kWide>(x + steps * kStep, tails + j, 0, 1, ahead, sums, j, steps > 0);
    }
  }
};

template <class Format>
void compute(const LinearArgs& args, Worker& worker) {
  const Matrix& weight = args.weight.values;
  const int64_t vectors = ceil_div(weight.cols, Format::kInputs) * Format::kParts;
  const int64_t tallest = std::clamp<int64_t>(kBlockBytes / sizeof(Floats) / vectors, 48, 144);
  const int64_t height = ceil_div(args.x.rows, ceil_div(args.x.rows, tallest));
  const int64_t strips = ceil_div(weight.rows, kStrip);
  const int64_t row_bytes = weight.row_stride * size_of(weight.dtype);
  Floats* packed = worker.scratch<Floats>(height * vectors);
  int64_t packed_row = -1;
  worker.share(ceil_div(args.x.rows, height) * strips, [&](int64_t i) {
    const int64_t row = i / strips * height, col = i % strips * kStrip;
    const int rows = int(std::min(height, args.x.rows - row)), bands = int(ceil_div(rows, kRows));
    if (std::exchange(packed_row, row) != row) pack<Format>(args.x, row, rows, packed);
    // One band reads each weight once, and so it goes through them in order.
    const Strip<Format> strip(weight, col);
    const int together = bands == 1 ? 4 : kStrip;
    Prefetcher ahead{strip.rows[0] + together * row_bytes, int(ceil_div(256, bands))};
    for_each_band(rows, kRows, [&](int first, int band) {
      Sums sums;
      with_constant<kRows>(band, [&](auto n) {
        strip.template multiply<n>(packed + first * vectors, together, ahead, sums);
      });
      for (int r = 0; r < band; ++r) {
        write_sums<kStrip>(args, row + first + r, col,
                           [&](int j) { return fold<kCols, kLanes / kCols>(&sums[r][j / kCols]); });
      }
    });
  });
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

// x @ weight.T where the weight has 8 or 4 bits, and is packed as Weight says.
//
// x is rounded to 8 bits in groups of inputs, each to its own scale, so that a transformer's few
// huge activations cost only their neighbours any digits. The byte product wants one side unsigned.
// That is the weight, stored plus half its range, so the correction is one number for each run of
// x. Integer sums are exact, and runs are added in order.
#include "cpu/linear.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kPanel = Weight::kPanel, kGroup = Weight::kGroup;
constexpr int kRows = kRegisters == 32 ? 6 : 4, kVectors = kRegisters / 8;  // what registers hold
constexpr int kCols = kVectors * kLanes;
constexpr int kBlockRows = 144;                // of x, which stay in L2
constexpr int kLine = 64, kStep = 4 * kPanel;  // bytes: a cache line, and a word for each output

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

struct AsBytes {
  int8_t values[kGroup];

  void set(const int8_t* x) { std::copy_n(x, kGroup, values); }
};

#if NORMFAST_LANES == 16 && defined(__AVX512BW__) || NORMFAST_LANES == 8 && defined(__AVX2__)
// Weights of 4 bits cannot saturate the byte product.
struct Narrow : AsBytes {
  Ints dot(Ints sum, Ints w, size_t k) const {
#if NORMFAST_LANES == 16
    const Shorts pairs = Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(broadcast(values + k))));
#else
    const Shorts pairs = Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(broadcast(values + k))));
#endif
    return sum + pair_products(pairs, Shorts{} + 1);
  }
};
#else
using Narrow = Widening;
#endif

#if NORMFAST_LANES == 16 && defined(__AVX512BW__)
// The same in one instruction. It is in assembly, so that the build still runs on CPUs without it.
struct Vnni : AsBytes {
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

template <class Product, int Bits>
struct Group {
  static constexpr int kBits = Bits;
  static constexpr int kRun = Bits == 4 ? Weight::kRun : kGroup;  // inputs in one integer sum

  Product inputs;
  int32_t offsets[kGroup / kRun];  // each run's sum, times the weight that is stored as 0
  float scale;                     // NaN if an input is not finite

  void quantize(const float* x) {
    constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Ints top = Ints(splat(1e-30f));      // as integers, sizes keep their order and a NaN is largest
    for (int k = 0; k < kGroup; k += kLanes) top = max(top, load<Ints>(x + k) & INT32_MAX);
    const int32_t bits = reduce(top, [](auto a, auto b) { return max(a, b); });
    const float largest = load<float>(&bits), inverse = 127 / largest;
    int8_t values[kGroup];
    for (int run = 0; run < kGroup; run += kRun) {
      Ints sum{};
      for (int k = run; k < run + kRun; k += kLanes) {
        const Ints rounded = Ints(Words(load(x + k) * inverse + kRound) << 24) >> 24;
        store(values + k, __builtin_convertvector(rounded, Bytes));
        sum += rounded;
      }
      offsets[run / kRun] = -(1 << (Bits - 1)) * sum_lanes(sum);
    }
    scale = largest / 127 + largest * 0;
    inputs.set(values);
  }
};

// Where a tile reads.
struct Cursor {
  const uint8_t* weights;
  const uint16_t* scales;  // in 4 bits
};

// Runs ahead to the next panel, by `pace` bytes for each step.
struct NextPanel {
  const uint8_t* next;
  int pace;

  template <int Groups, int Size>
  void prefetch(const uint8_t*, size_t) {
#pragma GCC unroll 4
    for (int i = 0; i < 4 * kCols; i += kLine) __builtin_prefetch(next + i, 0, 2);
    next += pace;
  }
};

// Runs ahead in each of a tile's groups, which have Size bytes, and then in the next tile's.
struct AlongGroups {
  template <int Groups, int Size>
  void prefetch(const uint8_t* weights, size_t done) {
    constexpr int kAhead = 1024;
    weights += kAhead + (done + kAhead < Size ? 0 : (Groups - 1) * Size);
#pragma GCC unroll 24
    for (int i = 0; i < Groups * kStep; i += kLine) {
      __builtin_prefetch(weights + i / kStep * Size + i % kStep);
    }
  }
};

// sums[Rows, kCols] += Rows rows of x, as [Groups, Rows], times those groups of kCols columns.
template <int Rows, int Groups, class Group, class Prefetcher>
__attribute__((always_inline)) inline void tile(const Group* x, Cursor at, Prefetcher& ahead,
                                                Floats* sums) {
  constexpr bool kNibbles = Group::kBits == 4;
  constexpr int kRuns = kGroup / Group::kRun, kSize = kGroup * kPanel * Group::kBits / 8;
  constexpr int kSums = Rows * kVectors;
  Floats parts[Groups * kSums][kRuns];  // several groups wait here, to be added in order
#pragma GCC unroll 1
  for (size_t run = 0, done = 0; run < kRuns; ++run) {
    Ints acc[Groups * kSums];
#pragma GCC unroll 24
    for (int i = 0; i < Groups * kSums; ++i) acc[i] = Ints{} + x[i / kVectors].offsets[run];
    const auto accumulate = [&](size_t k, auto unpack) __attribute__((always_inline)) {
#pragma GCC unroll 6
      for (int g = 0; g < Groups; ++g) {
        Ints weights[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = Ints(unpack(load<Words>(at.weights + g * kSize + done + v * sizeof(Words))));
        }
#pragma GCC unroll 24
        for (int i = g * kSums; i < (g + 1) * kSums; ++i) {
          acc[i] = x[i / kVectors].inputs.dot(acc[i], weights[i % kVectors], k);
        }
      }
    };
#pragma GCC unroll 1
    for (size_t k = run * Group::kRun; k < (run + 1) * Group::kRun; k += 32 / Group::kBits) {
      ahead.template prefetch<Groups, kSize>(at.weights + done, done);
      if constexpr (kNibbles) {
        accumulate(k, [](Words w) { return w & 0x0F0F0F0F; });
        accumulate(k + 4, [](Words w) { return w >> 4 & 0x0F0F0F0F; });
      } else {
        accumulate(k, [](Words w) { return w; });
      }
      done += kStep;
    }
    const auto scales = [&](int g) { return at.scales + (g * kRuns + run) * kPanel; };
#pragma GCC unroll 24
    for (int i = 0; i < Groups * kSums; ++i) {
      Floats part = __builtin_convertvector(acc[i], Floats);
      if (kNibbles) part *= load_as_floats<Dtype::bf16>(scales(i / kSums) + i % kVectors * kLanes);
      if (Groups == 1) sums[i] += part * x[i / kVectors].scale;
      if (Groups > 1) parts[i][run] = part;
    }
    for (int g = 0; kNibbles && g < Groups; ++g) {
      for (int i = 0; i < kCols; i += kLine / 2) __builtin_prefetch(scales(g) + 16 * kPanel + i);
    }
  }
  if (Groups == 1) return;
#pragma GCC unroll 24
  for (int i = 0; i < Groups * kSums; ++i) {
    for (Floats part : parts[i]) sums[i % kSums] += part * x[i / kVectors].scale;
  }
}

// sums[Rows, kCols] = Rows rows of x, as [groups, Rows], times kCols columns of a panel. A tile
// takes up to Most groups.
template <int Rows, int Most, class Group, class Prefetcher>
__attribute__((noinline)) void multiply(const Group* x, int groups, Cursor at, Prefetcher& ahead,
                                        Floats* sums) {
  Prefetcher own = ahead;  // in registers
  std::fill_n(sums, Rows * kVectors, Floats{});
  for_each_band(groups, Most, [&](int64_t first, int count) __attribute__((always_inline)) {
    const Cursor from{at.weights + first * kGroup * kPanel * Group::kBits / 8,
                      at.scales + first * kGroup / Group::kRun * kPanel};
    with_constant<Most>(count, [&](auto n) __attribute__((always_inline)) {
      tile<Rows, n>(x + first * Rows, from, own, sums);
    });
  });
  ahead = own;
}

// Output columns [col, col + kPanel) of the `rows` rows from `row` on, which x holds.
template <class Group>
void panel(const LinearArgs& args, const Group* x, int64_t row, int rows, int64_t col) {
  const int64_t groups = ceil_div(args.x.cols, kGroup), depth = groups * kGroup;
  const int64_t bytes = depth * Group::kBits / 8;  // of each output
  const auto* weights = static_cast<const uint8_t*>(args.weight.values.data) + col * bytes;
  const int cols = int(std::min<int64_t>(kPanel, args.out.cols - col));
  const int64_t passes = ceil_div(rows, kRows) * ceil_div(cols, kCols);
  NextPanel ahead{weights + kPanel * bytes, int(ceil_div(kStep, passes))};
  for (int j = 0; j < cols; j += kCols) {
    Cursor at{weights + 4 * j, static_cast<const uint16_t*>(args.weight.scales)};
    alignas(64) float scales[kCols];
    if constexpr (Group::kBits == 4) {
      at.scales += col * depth / Group::kRun + j;
      std::fill_n(scales, kCols, 1.f);
    } else {
      const float* own = static_cast<const float*>(args.weight.scales) + col + j;
      std::fill(std::copy_n(own, std::min(kCols, cols - j), scales), std::end(scales), 0.f);
    }
    for_each_band(rows, kRows, [&](int first, int height) {
      Floats sums[kRows * kVectors];
      with_constant<kRows>(height, [&](auto n) {
        // One pass waits for memory, which gives a core more if it reads several pages at once.
        constexpr int kMost = std::max(1, (Group::kBits == 4 ? 4 : 6) / n);
        AlongGroups along;
        if (passes == 1) return multiply<n, kMost>(x, groups, at, along, sums);
        multiply<n, 1>(x + first * groups, groups, at, ahead, sums);
      });
      for (int r = 0; r < height; ++r) {
        write_sums<kCols>(args, row + first + r, col + j, [&](int i) {
          return sums[r * kVectors + i / kLanes] * load(scales + i);
        });
      }
    });
  }
}

template <class Product, int Bits>
void compute(const LinearArgs& args, Worker& worker) {
  const int64_t groups = ceil_div(args.x.cols, kGroup), panels = ceil_div(args.out.cols, kPanel);
  const int64_t height = ceil_div(args.x.rows, ceil_div(args.x.rows, kBlockRows));
  auto* x = worker.scratch<Group<Product, Bits>>(height * groups);
  int64_t quantized_row = -1;
  worker.share(ceil_div(args.x.rows, height) * panels, [&](int64_t i) {
    const int64_t row = i / panels * height;
    const int rows = int(std::min(height, args.x.rows - row));
    if (std::exchange(quantized_row, row) != row) {
      for_each_band(rows, kRows, [&](int first, int band) {
        for (int r = 0; r < band; ++r) {
          for (int64_t g = 0; g < groups; ++g) {
            alignas(64) float buffer[kGroup];
            const float* inputs = read_span(args.x, row + first + r, g * kGroup, kGroup, buffer, 0);
            x[first * groups + g * band + r].quantize(inputs);
          }
        }
      });
    }
    panel(args, x, row, rows, i % panels * kPanel);
  });
}

}  // namespace

void linear_quantized(const LinearArgs& args, Worker& worker) {
  if (args.weight.bits == 4)
    return (has_vnni() ? compute<Vnni, 4> : compute<Narrow, 4>)(args, worker);
  (has_vnni() ? compute<Vnni, 8> : compute<Widening, 8>)(args, worker);
}

}  // namespace normfast::NORMFAST_ISA

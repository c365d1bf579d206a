// Vectors of NORMFAST_LANES floats, in GCC's and Clang's vector extensions.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "common/order.h"

namespace normfast::NORMFAST_ISA {

constexpr int kLanes = NORMFAST_LANES;
#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif
constexpr float kInf = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // as a mask: 0 or -1
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));  // half as many lanes
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V = Floats>
inline V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// One load, in program order. GCC would repeat a plain one for each use, and a row is unaligned.
inline Floats load_once(const void* from) {
  typedef Floats Unaligned __attribute__((aligned(1), may_alias));
  return *reinterpret_cast<const volatile Unaligned*>(from);
}

template <class V>
inline void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

inline Floats splat(float x) { return x - Floats{}; }

// The second operand wins against a NaN, as in x86's own instructions.
template <class V>
inline V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
inline V min(V a, V b) {
  return a < b ? a : b;
}

inline Floats keep(Ints mask, Floats x) { return Floats(mask & Ints(x)); }

inline Ints iota(int32_t first) {
  Ints lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes + first;
}

// Combines lanes as a tree: first the register's four-lane quarters, then within the last one.
template <class V, class Op>
inline auto reduce(V v, Op op) {
  typedef std::decay_t<decltype(v[0])> Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  store(quads, v);
  Quad q = quads[0];
  for (int i = 1; i < kLanes / 4; ++i) q = op(q, quads[i]);
  q = op(q, Quad{q[2], q[3], q[0], q[1]});
  return op(q, Quad{q[1], q[0], q[3], q[2]})[0];
}

template <class V>
inline auto sum_lanes(V v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

inline float max_lanes(Floats v) {
  return reduce(v, [](auto a, auto b) { return max(a, b); });
}

// Lanes I... of a followed by b.
template <int... I>
inline Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Ints{I...});
#endif
}

// Exchanges a's lanes that have the bit Size with b's that lack it.
template <int Size, int... I>
inline void exchange(Floats& a, Floats& b, std::integer_sequence<int, I...>) {
  const Floats low = shuffle<(I & Size ? I - Size + kLanes : I)...>(a, b);
  const Floats high = shuffle<(I & Size ? I + kLanes : I + Size)...>(a, b);
  a = low, b = high;
}

template <int Size = kLanes / 2>
__attribute__((always_inline)) inline void transpose(Floats (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    exchange<Size>(square[i], square[i + Size], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

// In each four lanes: a0 + a1, a2 + a3, b0 + b1, b2 + b3.
template <int... I>
inline Floats add_pairs(Floats a, Floats b, std::integer_sequence<int, I...>) {
  return shuffle<(I / 4 * 4 + I % 2 * 2 + (I & 2) * kLanes / 2)...>(a, b) +
         shuffle<(I / 4 * 4 + I % 2 * 2 + (I & 2) * kLanes / 2 + 1)...>(a, b);
}

// Merges Count vectors that each hold the parts of Sums sums into one that holds them all. So
// fold<1, kLanes> leaves in lane i the sum of vector i's lanes, and it may be done in stages.
template <int Sums, int Count>
__attribute__((always_inline)) inline Floats fold(const Floats* v) {
  if constexpr (Count == 1) {
    return *v;
  } else {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    Floats a = fold<Sums, Count / 2>(v), b = fold<Sums, Count / 2>(v + Count / 2);
    if constexpr (Sums * Count <= 4) return add_pairs(a, b, lanes);
    exchange<Sums * Count / 2>(a, b, lanes);
    return a + b;
  }
}

// Bit i is lane i of the mask.
inline uint32_t bits(Ints mask) {
#if NORMFAST_LANES == 16 && defined(__AVX512DQ__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif NORMFAST_LANES == 8 && defined(__AVX__)
  return _mm256_movemask_ps(__m256(mask));
#elif NORMFAST_LANES == 4 && defined(__SSE2__)
  return _mm_movemask_ps(__m128(mask));
#else
  return sum_lanes(mask & (1 << iota(0)));
#endif
}

// Whether any lane of either is a NaN, as a mask of bits. GCC would make two comparisons of it.
inline uint32_t unordered(Floats a, Floats b) {
#if NORMFAST_LANES == 16 && defined(__AVX512DQ__)
  return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q);
#elif NORMFAST_LANES == 8 && defined(__AVX__)
  return bits(Ints(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)));
#else
  return bits((a != a) | (b != b));
#endif
}

// 2^t for t <= 0, within 2e-7. Exactly 1 at 0 and exactly 0 from -127 down; a NaN stays one.
inline Floats exp2(Floats t) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves round(t) + 127 in the low bits
  t = max(splat(-127), t);
  const Floats rounded = t + kRound, f = t - (rounded - kRound);
  Floats p = splat(1.32647274e-3f);  // minimax on [-1/2, 1/2], with p(0) = 1
  for (float c : {9.67151297e-3f, 5.55073375e-2f, 2.40222421e-1f, 6.93146978e-1f, 1.f}) {
    p = p * f + c;
  }
  return p * Floats(Words(rounded) << 23);
}

// The same within a few ulps of a double, by Taylor's series.
inline Doubles exp2(Doubles t) {
  constexpr double kRound = 0x1.8p52 + 1023;
  t = max(Doubles{} - 1023, t);
  const Doubles rounded = t + kRound, f = (t - (rounded - kRound)) * (1 / kLog2e);
  double coefficient = 1.0 / 479001600;  // 1 / 12!
  Doubles p = Doubles{} + coefficient;
#pragma GCC unroll 12
  for (int n = 12; n > 1; --n) p = p * f + (coefficient *= n);
  return (p * f + 1) * Doubles(Longs(rounded) << 52);
}

// exp((x - max) / temperature). Subtracting first keeps every digit of a large logit.
struct Softmax {
  float max, scale;

  Softmax(float max, double temperature) : max(max), scale(positive_float(kLog2e / temperature)) {}

  Floats operator()(Floats x) const { return exp2((x - max) * scale); }
};

}  // namespace normfast::NORMFAST_ISA

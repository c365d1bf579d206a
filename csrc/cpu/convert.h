// Spans of a matrix to and from contiguous fp32, so that the kernels meet one dtype and one stride.
#pragma once

#include <type_traits>

#include "common/args.h"
#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {

// GCC would widen each half of the vector by itself.
inline Words widened(Halves h) {
#if NORMFAST_LANES == 16 && defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(h)));
#elif NORMFAST_LANES == 8 && defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(h)));
#else
  return __builtin_convertvector(h, Words);
#endif
}

inline Floats from_bf16(Halves h) { return Floats(widened(h) << 16); }

// The nearest bf16, as a float.
inline Floats round_to_bf16(Floats x) {
  const Words w = Words(x), nearest_even = (w + 0x7FFF + (w >> 16 & 1)) & 0xFFFF0000;
  return Floats(x == x ? nearest_even : Words{} + 0x7FC00000);
}

inline Halves to_bf16(Floats x) {
  return __builtin_convertvector(Words(round_to_bf16(x)) >> 16, Halves);
}

#if NORMFAST_LANES == 16 && defined(__AVX512F__)
inline Floats from_f16(Halves h) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(h)); }
inline Halves to_f16(Floats x) { return Halves(_mm512_maskz_cvtps_ph(0xFFFF, x, 0)); }
#elif NORMFAST_LANES == 8 && defined(__F16C__)
inline Floats from_f16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
inline Halves to_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, 0)); }
#else
inline Floats from_f16(Halves h) {
  const Words w = __builtin_convertvector(h, Words), size = w & 0x7FFF;
  const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
  const Words normal = (size << 13) + (112 << 23), special = size << 13 | 0x7F800000;
  return Floats((w & 0x8000) << 16 | (size < 0x400 ? subnormal : size < 0x7C00 ? normal : special));
}

inline Halves to_f16(Floats x) {
  const Words size = Words(x) & 0x7FFFFFFF;
  const Words subnormal = Words(Floats(size) + 0.5f) - 0x3F000000;  // 0.5's ulp is 2^-24
  const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words special = 0x7C00 | (Words(x != x) & 0x200);
  const Words h = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : special;
  return __builtin_convertvector(h | (Words(x) >> 16 & 0x8000), Halves);
}
#endif

template <Dtype D>
using Element = std::conditional_t<D == Dtype::f32, float, uint16_t>;

template <Dtype D>
inline Floats load_as_floats(const Element<D>* from) {
  if constexpr (D == Dtype::f32) return load_once(from);
  return D == Dtype::f16 ? from_f16(load<Halves>(from)) : from_bf16(load<Halves>(from));
}

// `width` floats of a row from column `col` on, with `filler` past the row's end. They are read in
// place where that is possible, and otherwise staged in `buffer`. `width` is whole vectors.
inline const float* read_span(const Matrix& m, int64_t row, int64_t col, int width, float* buffer,
                              float filler = -kInf) {
  const int n = int(std::min<int64_t>(width, m.cols - col));
  const int64_t stride = m.col_stride;
  if (m.dtype == Dtype::f32) {
    const auto* from = static_cast<const float*>(m.at(row, col));
    if (stride == 1 && n == width) return from;
    for (int i = 0; i < n; ++i) buffer[i] = from[i * stride];
  } else {
    const auto* from = static_cast<const uint16_t*>(m.at(row, col));
    const bool f16 = m.dtype == Dtype::f16;
    const auto widen = [f16](Halves h) { return f16 ? from_f16(h) : from_bf16(h); };
    int i = 0;
    if (stride == 1) {
      for (; i + kLanes <= n; i += kLanes) store(buffer + i, widen(load<Halves>(from + i)));
    }
    for (; i < n; i += kLanes) {
      Halves h{};
      for (int lane = 0; lane < std::min(kLanes, n - i); ++lane)
        h[lane] = from[(i + lane) * stride];
      store(buffer + i, widen(h));
    }
  }
  std::fill(buffer + n, buffer + width, filler);
  return buffer;
}

// Writes value(i) at column `col + i` for each vector of the span. The row must be contiguous.
template <class Value>
inline void write_span(const Matrix& m, int64_t row, int64_t col, int width, Value value) {
  const int n = int(std::min<int64_t>(width, m.cols - col));
  const auto write = [&](auto* to, auto narrow) {
    int i = 0;
    for (; i + kLanes <= n; i += kLanes) store(to + i, narrow(value(i)));
    if (i == n) return;
    const auto last = narrow(value(i));
    std::memcpy(to + i, &last, (n - i) * sizeof *to);
  };
  void* to = m.at(row, col);
  switch (m.dtype) {
    case Dtype::f32:
      return write(static_cast<float*>(to), [](Floats x) { return x; });
    case Dtype::f16:
      return write(static_cast<uint16_t*>(to), [](Floats x) { return to_f16(x); });
    case Dtype::bf16:
      return write(static_cast<uint16_t*>(to), [](Floats x) { return to_bf16(x); });
  }
}

}  // namespace normfast::NORMFAST_ISA

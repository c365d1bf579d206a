// A matrix's elements to and from fp32, 16 bytes at a time where the address allows it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "common/order.h"

namespace normfast::cuda {

constexpr int kGroup = 8;  // consecutive elements: a thread's share of a chunk

struct Group {
  float x[kGroup];
};

__device__ inline float widen(uint16_t bits, Dtype dtype) {
  if (dtype == Dtype::f16) return __half2float(__ushort_as_half(bits));
  return bit_cast<float>(uint32_t{bits} << 16);
}

__device__ inline uint16_t narrow(float x, Dtype dtype) {
  if (dtype == Dtype::f16) return __half_as_ushort(__float2half_rn(x));
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

__device__ inline float read(const Matrix& m, int64_t row, int64_t col) {
  if (m.dtype == Dtype::f32) return *static_cast<const float*>(m.at(row, col));
  return widen(*static_cast<const uint16_t*>(m.at(row, col)), m.dtype);
}

__device__ inline void write(const Matrix& m, int64_t row, int64_t col, float x) {
  if (m.dtype == Dtype::f32) {
    *static_cast<float*>(m.at(row, col)) = x;
  } else {
    *static_cast<uint16_t*>(m.at(row, col)) = narrow(x, m.dtype);
  }
}

__device__ inline bool is_vector(const Matrix& m, int64_t row, int64_t col) {
  return m.col_stride == 1 && col >= 0 && col + kGroup <= m.cols &&
         uintptr_t(m.at(row, col)) % sizeof(uint4) == 0;
}

// The column, at or just before 0, from which a row's groups are aligned.
__device__ inline int aligned_start(const Matrix& m, int64_t row) {
  return -int(uintptr_t(m.at(row, 0)) % sizeof(uint4) / size_of(m.dtype));
}

__device__ inline Group read_vector(const Matrix& m, int64_t row, int64_t col) {
  Group g;
  const auto* from = static_cast<const uint4*>(m.at(row, col));
  const bool single = m.dtype == Dtype::f32;
  const uint4 a = from[0], b = single ? from[1] : a;
  const uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  if (single) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) g.x[i] = bit_cast<float>(words[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) g.x[i] = widen(uint16_t(words[i / 2] >> i % 2 * 16), m.dtype);
  }
  return g;
}

// Columns outside the row read as -inf.
__device__ inline Group read_group(const Matrix& m, int64_t row, int64_t col) {
  if (is_vector(m, row, col)) return read_vector(m, row, col);
  Group g;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    g.x[i] = col + i >= 0 && col + i < m.cols ? read(m, row, col + i) : -INFINITY;
  }
  return g;
}

__device__ inline void write_group(const Matrix& m, int64_t row, int64_t col, const Group& g) {
  auto* to = static_cast<uint4*>(m.at(row, col));
  if (!is_vector(m, row, col)) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (col + i >= 0 && col + i < m.cols) write(m, row, col + i, g.x[i]);
    }
  } else if (m.dtype == Dtype::f32) {
    const auto word = [&](int i) { return bit_cast<uint32_t>(g.x[i]); };
    to[0] = {word(0), word(1), word(2), word(3)};
    to[1] = {word(4), word(5), word(6), word(7)};
  } else {
    const auto pair = [&](int i) {
      return narrow(g.x[i], m.dtype) | uint32_t{narrow(g.x[i + 1], m.dtype)} << 16;
    };
    to[0] = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// exp((x - max) / temperature). Subtracting first keeps every digit of a large logit.
struct Softmax {
  float max, scale;

  __device__ Softmax(float max, double temperature)
      : max(fmaxf(max, -FLT_MAX)), scale(positive_float(kLog2e / temperature)) {}

  __device__ float operator()(float x) const { return exp2f((x - max) * scale); }

  __device__ float sum(const Group& g) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) total += (*this)(g.x[i]);
    return total;
  }
};

// A NaN counts as +inf, which spoils a row just the same.
__device__ inline float group_max(const Group& g) {
  float top = -INFINITY;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) top = g.x[i] == g.x[i] ? fmaxf(top, g.x[i]) : INFINITY;
  return top;
}

}  // namespace normfast::cuda

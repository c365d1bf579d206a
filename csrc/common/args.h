// The kernels' arguments: raw pointers and strides, in elements, that the caller has checked.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "common/portable.h"

namespace normfast {

// Tokens are drawn chunk first, so the chunk's size is part of what a seed means.
constexpr int kChunk = 256;

enum class Dtype : int { f32, f16, bf16 };

NORMFAST_INLINE int size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

NORMFAST_INLINE float largest_finite(Dtype dtype) {
  return dtype == Dtype::f16 ? 65504.f : dtype == Dtype::bf16 ? 0x1.fep127f : FLT_MAX;
}

// The nearest positive normal float, so that neither 0 nor -inf times it is a NaN.
NORMFAST_INLINE float positive_float(double x) {
  return x < FLT_MIN ? FLT_MIN : x < FLT_MAX ? float(x) : FLT_MAX;
}

struct Matrix {
  void* data;
  Dtype dtype;
  int64_t rows, cols, row_stride, col_stride;

  NORMFAST_INLINE void* at(int64_t row, int64_t col) const {
    return static_cast<char*>(data) + (row * row_stride + col * col_stride) * size_of(dtype);
  }
  NORMFAST_INLINE float* floats(int64_t row, int64_t col) const {
    return static_cast<float*>(data) + row * row_stride + col * col_stride;
  }
};

// One row of the [B, 4] settings tensor.
struct Filters {
  double temperature, top_k, top_p, min_p;

  NORMFAST_INLINE float divisor() const { return temperature ? positive_float(temperature) : 1; }
  NORMFAST_INLINE bool valid() const {
    return temperature >= 0 && temperature <= DBL_MAX && top_k >= 0 && top_p >= 0 && top_p <= 1 &&
           min_p >= 0 && min_p <= 1;
  }
};

struct BatchFilters {
  Filters shared;
  const Filters* per_row;  // overrides `shared` unless null

  NORMFAST_INLINE Filters operator[](int64_t row) const { return per_row ? per_row[row] : shared; }
};

struct SampleArgs {
  Matrix logits;
  BatchFilters filters;
  const int64_t* seeds;
  int64_t host_step;
  const int64_t* device_step;  // overrides `host_step` unless null
  int64_t* tokens;             // -1 for a row with no distribution
  float* logprobs;             // or null

  NORMFAST_INLINE int64_t step() const { return device_step ? *device_step : host_step; }
};

struct FilterArgs {
  Matrix logits;
  BatchFilters filters;
  int64_t min_tokens_to_keep;
  Matrix out;
};

struct BeamArgs {
  Matrix logits;             // [B * beams, V]
  const float* beam_scores;  // for each of those rows
  int64_t beams, candidates;
  bool normalize;
  const int64_t* banned;  // a few ids, which score -inf once the row is normalised
  int64_t banned_count;
  float* scores;  // these three: [B, candidates]
  int64_t *parents, *tokens;

  // How many of its best tokens each row must offer.
  NORMFAST_INLINE int64_t offers() const {
    return candidates + banned_count < logits.cols ? candidates + banned_count : logits.cols;
  }
  NORMFAST_INLINE bool valid(int64_t row, float max) const {
    return max < INFINITY && (max > -INFINITY || !normalize) && beam_scores[row] < INFINITY;
  }
  NORMFAST_INLINE bool is_banned(int32_t id) const {
    for (int64_t i = 0; i < banned_count; ++i) {
      if (banned[i] == id) return true;
    }
    return false;
  }
  NORMFAST_INLINE void emit(int64_t prompt, int64_t place, double score, int32_t beam,
                            int32_t token) const {
    const int64_t i = prompt * candidates + place;
    scores[i] = float(score), parents[i] = beam, tokens[i] = token;
  }
};

// Kept apart, so that large logits do not round away the sum's digits.
struct Normalizer {
  float max, log_sum;
};

struct CrossEntropyArgs {
  Matrix logits;
  const int64_t* targets;  // in [0, V), or negative to skip the row
  double temperature;
  Normalizer* normalizers;  // written by the forward pass, read by the backward
  float* losses;            // forward, unless null
  const float* scales;      // backward: the gradient of each row's loss
  Matrix grad;              // backward, unless its data is null; may be `logits` itself
};

// out = x @ weight.T + bias, in fp32. One of the weight's strides is 1, and out's rows are dense.
struct LinearArgs {
  Matrix x, weight;
  const float* bias;    // or null
  int64_t bias_stride;  // between its rows: 0 for a vector. It may be `out` itself
  Matrix out;
};

// The same in 8 bits. The weight is stored plus 128, as [outputs / kPanel, inputs / 4, kPanel, 4],
// padded to whole panels and to whole groups of inputs.
struct Int8Args {
  static constexpr int kPanel = 64, kGroup = 64;

  Matrix x;
  const uint8_t* weight;
  const float* scales;  // for each output
  const float* bias;    // or null
  Matrix out;
};

// One query for each row, over the cache slots that the row's line of `slots` lists.
struct AttentionArgs {
  const float* queries;    // [rows, heads, dim]
  Matrix keys, values;     // [slots, kv_heads * dim]
  const int64_t* slots;    // [rows, capacity]
  const int64_t* lengths;  // [rows]
  const float* bias;       // [heads, capacity], added to every row's scores; or null
  float* out;              // as queries
  int64_t rows, heads, dim, capacity;
  int64_t window;  // 0 for none
  float scale;
  float softcap;  // 0 for none
};

// A GPT-2 block in fp32. Each row's new key and value go to the last of its slots.
struct BlockArgs {
  struct Norm {
    const float *weight, *bias;
    float epsilon;
  };
  struct Projection {
    void* weight;         // dense [inputs, outputs], or as in Int8Args if there are scales
    const float* scales;  // or null
    const float* bias;
  };

  const float* hidden;  // [rows, heads * dim]
  float* out;           // the same
  Norm norms[2];
  Projection qkv, merge, up, down;
  int64_t inner;            // the width between `up` and `down`
  AttentionArgs attention;  // with no queries and no output
};

}  // namespace normfast

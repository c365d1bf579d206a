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

  // These need the forward pass. Without `entropies`, the other two are not read.
  float* entropies = nullptr;
  const float* entropy_scales = nullptr;  // the gradient of each row's entropy, if there is `grad`
  float softcap = 0;  // unless 0, a logit x counts as softcap * tanh(x / softcap), but -inf stays
};

// Each row's newest tokens attend to the cache slots that the row's line of `slots` lists.
struct AttentionArgs {
  const float* queries;    // [tokens, heads, dim]
  Matrix keys, values;     // [slots, kv_heads * dim]
  const int64_t* slots;    // [rows, capacity]
  const int64_t* lengths;  // [rows]
  const float* bias;       // [heads, capacity], added to every row's scores; or null
  void* out;               // as queries: fp32 on a CPU, and of the values' dtype on a GPU
  int64_t rows, heads, dim, capacity;
  int64_t window;  // 0 for none
  float scale;
  float softcap;                    // 0 for none
  const int64_t* counts = nullptr;  // [rows]: each row's tokens; or null, for 1 each

  // For a GPU, which divides each row's keys into spans, and merges their results.
  int64_t tokens = 0, most = 1;  // of all the rows, and of any one
  int64_t spans = 1;
  float* parts = nullptr;  // [tokens, heads, spans, dim + 2], if there are several spans
};

}  // namespace normfast

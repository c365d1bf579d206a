// The kernels' arguments: raw pointers and strides, in elements, that the caller has checked.
#pragma once

#include <cfloat>
#include <cstdint>

namespace normfast {

// Tokens are drawn chunk first, so the chunk's size is part of what a seed means.
constexpr int kChunk = 256;

enum class Dtype : int { f32, f16, bf16 };

constexpr int size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

struct Matrix {
  void* data;
  Dtype dtype;
  int64_t rows, cols, row_stride, col_stride;

  void* at(int64_t row, int64_t col) const {
    return static_cast<char*>(data) + (row * row_stride + col * col_stride) * size_of(dtype);
  }
  float* floats(int64_t row, int64_t col) const {
    return static_cast<float*>(data) + row * row_stride + col * col_stride;
  }
};

// One row of the [B, 4] settings tensor.
struct Filters {
  double temperature, top_k, top_p, min_p;

  bool valid() const {
    return temperature >= 0 && temperature <= DBL_MAX && top_k >= 0 && top_p >= 0 && top_p <= 1 &&
           min_p >= 0 && min_p <= 1;
  }
};

struct BatchFilters {
  Filters shared;
  const Filters* per_row;  // overrides `shared` unless null

  const Filters& operator[](int64_t row) const { return per_row ? per_row[row] : shared; }
};

struct SampleArgs {
  Matrix logits;
  BatchFilters filters;
  const int64_t* seeds;
  int64_t step;
  int64_t* tokens;  // -1 for a row with no distribution
  float* logprobs;  // or null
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
  const int64_t* banned;  // sorted ids, which score -inf once the row is normalised
  int64_t banned_count;
  float* scores;  // these three: [B, candidates]
  int64_t *parents, *tokens;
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
  const float* bias;  // or null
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

}  // namespace normfast

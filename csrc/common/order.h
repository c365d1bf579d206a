// The order of tokens and of beam candidates, which is the same on every device.
//
// Tokens rank by logit, and lower ids first among equals. Every filter keeps a prefix of that
// order, so each is a Cutoff, and several together are the strictest of them.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/args.h"

namespace normfast {

constexpr double kLog2e = 1.4426950408889634;

// Bounds the error of an fp32 mass, as a share of the whole. Closer calls are made in fp64.
constexpr double kMassError = 2e-5;

template <class To, class From>
NORMFAST_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Cutoff {
  float logit = -FLT_MAX;     // by default, every finite logit
  int32_t last_id = INT_MAX;  // of the tokens that equal `logit`

  // For one token or a vector of them.
  template <class Logit, class Id>
  NORMFAST_INLINE auto keeps(Logit x, Id id) const {
    return (x > logit) | ((x == logit) & (id <= last_id));
  }

  NORMFAST_INLINE bool keeps_all() const { return logit == -FLT_MAX && last_id == INT_MAX; }

  // Whether this one keeps less.
  NORMFAST_INLINE bool operator<(const Cutoff& other) const {
    return logit > other.logit || (logit == other.logit && last_id < other.last_id);
  }
};

NORMFAST_INLINE Cutoff stricter(Cutoff a, Cutoff b) { return b < a ? b : a; }
NORMFAST_INLINE Cutoff looser(Cutoff a, Cutoff b) { return a < b ? b : a; }

NORMFAST_INLINE Cutoff min_p_cutoff(float max, const Filters& filters) {
  if (filters.min_p == 0) return {};
  // Both are doubles, since fmax of mixed types is a template that only the host has.
  const double edge = fmax(max + filters.temperature * log(filters.min_p), double{-FLT_MAX});
  return {float(edge) < edge ? nextafterf(float(edge), INFINITY) : float(edge)};
}

// What filter_logits keeps. `row` is either device's Ranking.
template <class Ranking>
NORMFAST_INLINE Cutoff find_cutoff(Ranking& row, const Filters& filters, int64_t at_least) {
  Cutoff cutoff{INFINITY};
  if (filters.temperature > 0 && filters.top_p > 0) {
    const Cutoff top_k = row.top_k(filters.top_k ? fmax(filters.top_k, double(at_least)) : 0);
    cutoff = stricter(top_k, min_p_cutoff(row.max(), filters));
    if (filters.top_p < 1) {
      cutoff = stricter(cutoff, row.top_p(filters.top_p, filters.temperature, top_k));
    }
    if (at_least == 1) return cutoff;
  }
  return stricter(looser(cutoff, row.best(at_least)), {});
}

// Floats as integers in the same order, with -0 and +0 as one.
NORMFAST_INLINE uint32_t to_key(float x) {
  const auto word = bit_cast<uint32_t>(x + 0.f);
  return word ^ (uint32_t(int32_t(word) >> 31) | 0x80000000u);
}

NORMFAST_INLINE float from_key(uint32_t key) {
  return bit_cast<float>(key >> 31 ? key ^ 0x80000000u : ~key);
}

struct Candidate {
  double score;  // wide, so that a large beam score does not round its tokens into ties
  int32_t beam, token;

  // Whether this one is better.
  NORMFAST_INLINE bool operator<(const Candidate& other) const {
    if (score != other.score) return score > other.score;
    return beam != other.beam ? beam < other.beam : token < other.token;
  }
};

}  // namespace normfast

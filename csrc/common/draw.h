// Truncated sampling with no sort, as every device does it.
//
// A token is drawn by two races, one among chunks and one within the winner. Top-p is by
// rejection: the token stands if the mass ranked above it is under p, and if not, the tokens above
// it are the field for the next draw. So the nucleus's edge need not be found, and yet the draw is
// exact. normfast/ops/reference.py is its reference, and draws the same tokens.
#pragma once

#include "common/order.h"
#include "common/philox.h"

namespace normfast {

// `sampler` holds the row's Ranking and a mass for each chunk:
//   weigh(field)           sets the masses to those of the field's tokens, and returns the total
//   propose(field, ...)    draws one of the field's tokens
//   at_most_above(logit)   is the mass of the chunks that reach the logit, less its own
template <class Sampler>
NORMFAST_INLINE int32_t draw_truncated(Sampler& sampler, const Filters& filters, Stream stream) {
  auto& row = sampler.row;
  const Cutoff top_k = row.top_k(filters.top_k);
  Cutoff field = stricter(top_k, min_p_cutoff(row.max(), filters));
  const double total = filters.top_p < 1 ? sampler.weigh(top_k) : 0;
  const double surely_in = (filters.top_p - kMassError) * total;
  const double surely_out = (filters.top_p + kMassError) * total;
  for (uint32_t round = 0;; ++round) {
    const int32_t token = sampler.propose(field, stream, round);
    const float logit = row.logit(token);
    if (filters.top_p == 1 || sampler.at_most_above(logit) < surely_in) return token;

    field = {logit, token - 1};
    const double above = sampler.weigh(field);
    if (above == 0 || above < surely_in) return token;
    if (above > surely_out) continue;
    if (row.top_p(filters.top_p, filters.temperature, top_k).keeps(logit, token)) return token;
  }
}

// A token, and its log-probability before truncation if `scored`.
template <class Sampler>
NORMFAST_INLINE int32_t draw(Sampler& sampler, const Filters& filters, Stream stream, bool scored,
                             float& logprob) {
  auto& row = sampler.row;
  const bool greedy = filters.temperature == 0;
  const double total = scored && !greedy ? sampler.weigh({}) : 0;
  const int32_t token =
      greedy || filters.top_p == 0 ? row.argmax() : draw_truncated(sampler, filters, stream);
  if (scored) {
    logprob =
        greedy ? 0 : (double(row.logit(token)) - row.max()) / filters.temperature - log(total);
  }
  return token;
}

}  // namespace normfast

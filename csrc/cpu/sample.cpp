// Truncated sampling with no sort: one read of the row from memory, and a few from the cache.
//
// A token is drawn by two races, one among chunks and one within the winner. Top-p is by
// rejection: the token stands if the mass ranked above it is under p, and if not, the tokens above
// it are the field for the next draw. So the nucleus's edge need not be found, and yet the draw is
// exact. normfast/ops/reference.py is the plain twin, and draws the same tokens.
#include "common/philox.h"
#include "cpu/kernels.h"
#include "cpu/ranking.h"

namespace normfast::NORMFAST_ISA {
namespace {

// Bounds the error of an fp32 mass, as a share of the whole. Closer calls are made in fp64.
constexpr double kMassError = 2e-5;

// Gumbel-max, as the highest weight / Exp(1). Unlike an inverse CDF, it seldom changes its winner
// when the weights change by a rounding error. `weights` is padded with zeros to a multiple of 4.
int race(const float* weights, int n, Stream stream, uint32_t number) {
  int winner = 0;
  float best = 0;
  for (int i = 0; i < n; i += 4) {
    const float* w = weights + i;
    if (w[0] + w[1] + w[2] + w[3] == 0) continue;
    const Philox block = stream.block(number, i / 4);
    for (int j = 0; j < 4; ++j) {
      const float u = open_unit(block.word[j]);
      if (w[j] <= best * u) continue;  // -log(1 - u) >= u, so nearly all lose with no logarithm
      const float score = w[j] / -std::log1p(-u);
      if (score > best) best = score, winner = i + j;
    }
  }
  return winner;
}

class Sampler {
 public:
  explicit Sampler(int64_t vocab) : row(vocab), mass_(row.chunks() + 4) {
    std::fill_n(&mass_[row.chunks()], 4, 0.f);
  }

  Ranking row;

  int32_t draw(const Filters& filters, Stream stream, float* logprob) {
    if (filters.temperature == 0) {
      if (logprob) *logprob = 0;
      return row.argmax();
    }
    const Softmax softmax(row.max(), filters.temperature);
    weighed_ = {kInf};
    const double total = logprob ? weigh(softmax, {}) : 0;
    const int32_t token = filters.top_p == 0 ? row.argmax() : truncated(filters, softmax, stream);
    if (logprob) {
      *logprob = (double(row.logit(token)) - row.max()) / filters.temperature - std::log(total);
    }
    return token;
  }

 private:
  int32_t truncated(const Filters& filters, Softmax softmax, Stream stream) {
    const Cutoff top_k = row.top_k(filters.top_k);
    Cutoff field = std::min(top_k, row.min_p(filters.min_p, filters.temperature));
    if (filters.top_p == 1) return propose(softmax, field, stream, 0);

    const double total = weigh(softmax, top_k);
    const double surely_in = (filters.top_p - kMassError) * total;
    const double surely_out = (filters.top_p + kMassError) * total;
    for (uint32_t round = 0;; ++round) {
      const int32_t token = propose(softmax, field, stream, round);
      const float logit = row.logit(token);
      // At most the rest of the chunks that reach it ranks above the token. That settles most.
      double bound = -softmax(splat(logit))[0];
      for (int c = 0; c < row.chunks(); ++c) bound += row.chunk_max(c) >= logit ? mass_[c] : 0.f;
      if (bound < surely_in) return token;

      field = {logit, token - 1};
      const double above = weigh(softmax, field);
      if (above == 0 || above < surely_in) return token;
      if (above > surely_out) continue;
      if (row.top_p(filters.top_p, filters.temperature, top_k).keeps(logit, token)) return token;
    }
  }

  int32_t propose(Softmax softmax, Cutoff field, Stream stream, uint32_t round) {
    weigh(softmax, field);
    const int c = race(mass_.data(), row.chunks(), stream, 2 * round);
    float weights[kChunk];
    for (int i = 0; i < kChunk; i += kLanes) {
      const Floats x = load(row.chunk(c) + i);
      store(weights + i, keep(field.keeps(x, iota(c * kChunk + i)), softmax(x)));
    }
    return c * kChunk + race(weights, kChunk, stream, 2 * round + 1);
  }

  // Sets each chunk's mass to that of its tokens in `field`, and returns the total.
  double weigh(Softmax softmax, Cutoff field) {
    if (!(field < weighed_ || weighed_ < field)) return total_;
    weighed_ = field;
    double total = 0;
    for (int c = 0; c < row.chunks(); ++c) {
      const float* x = row.chunk(c);
      Floats sum{};
      if (row.chunk_max(c) < field.logit) {
        mass_[c] = 0;
        continue;
      } else if (field.keeps_all()) {
#pragma GCC unroll 4
        for (int i = 0; i < kChunk; i += kLanes) sum += softmax(load(x + i));
      } else {
        for (int i = 0; i < kChunk; i += kLanes) {
          const Floats v = load(x + i);
          sum += keep(field.keeps(v, iota(c * kChunk + i)), softmax(v));
        }
      }
      total += mass_[c] = sum_lanes(sum);
    }
    return total_ = total;
  }

  Buffer<float> mass_;
  Cutoff weighed_;  // the field that mass_ and total_ are of
  double total_ = 0;
};

Cutoff find_cutoff(Ranking& row, const Filters& filters, int64_t at_least) {
  if (filters.temperature == 0 || filters.top_p == 0) return row.best(at_least);
  const Cutoff top_k = row.top_k(filters.top_k ? std::max<double>(filters.top_k, at_least) : 0);
  Cutoff cutoff = std::min(top_k, row.min_p(filters.min_p, filters.temperature));
  if (filters.top_p < 1) {
    cutoff = std::min(cutoff, row.top_p(filters.top_p, filters.temperature, top_k));
  }
  return at_least > 1 ? std::max(cutoff, row.best(at_least)) : cutoff;
}

}  // namespace

int64_t sample(const SampleArgs& args, int threads) {
  const int64_t vocab = args.logits.cols;
  FirstBadRow bad;
  const auto body = [&](Sampler& sampler, int64_t r) {
    if (!args.filters[r].valid() || !sampler.row.read(args.logits, r)) {
      args.tokens[r] = -1;
      return bad.report(r);
    }
    const Stream stream{uint64_t(args.seeds[r]), uint64_t(args.step)};
    float* logprob = args.logprobs ? args.logprobs + r : nullptr;
    args.tokens[r] = sampler.draw(args.filters[r], stream, logprob);
  };
  for_each_row(args.logits.rows, vocab, threads, [&] { return Sampler(vocab); }, body);
  return bad.get();
}

int64_t filter_logits(const FilterArgs& args, int threads) {
  const int64_t vocab = args.logits.cols;
  // A kept logit stays finite, however small the temperature.
  const Floats largest = splat(largest_finite(args.out.dtype));
  FirstBadRow bad;
  const auto body = [&](Ranking& row, int64_t r) {
    const Filters& filters = args.filters[r];
    if (!filters.valid() || !row.read(args.logits, r)) return bad.report(r);
    const Cutoff cutoff = find_cutoff(row, filters, args.min_tokens_to_keep);
    const float divisor =
        filters.temperature ? std::clamp<double>(filters.temperature, FLT_MIN, FLT_MAX) : 1;
    for (int c = 0; c < row.chunks(); ++c) {
      if (row.chunk_max(c) < cutoff.logit) {
        write_span(args.out, r, c * kChunk, kChunk, [](int) { return splat(-kInf); });
        continue;
      }
      write_span(args.out, r, c * kChunk, kChunk, [=, chunk = row.chunk(c)](int i) {
        const Floats x = load(chunk + i), scaled = min(max(x / divisor, -largest), largest);
        return cutoff.keeps(x, iota(c * kChunk + i)) ? scaled : splat(-kInf);
      });
    }
  };
  for_each_row(args.logits.rows, vocab, threads, [&] { return Ranking(vocab); }, body);
  return bad.get();
}

}  // namespace normfast::NORMFAST_ISA

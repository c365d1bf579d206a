// Sampling and filtering: one read of a row from memory, and a few from the cache.
// common/draw.h has the method.
#include <numeric>

#include "common/draw.h"
#include "cpu/kernels.h"
#include "cpu/ranking.h"

namespace normfast::NORMFAST_ISA {
namespace {

// Gumbel-max, as the highest weight / Exp(1). Unlike an inverse CDF, it seldom changes its winner
// when the weights change by a rounding error. `bounds` is padded with zeros to a multiple of 4.
// weight(i) is at most `slack` times its bound, and is asked only of one that could then lead.
template <class Weight>
int race(const float* bounds, float slack, Weight weight, int n, Stream stream, uint32_t number) {
  int winner = 0;
  float best = 0;
  for (int i = 0; i < n; i += 4) {
    const float* bound = bounds + i;
    if (bound[0] + bound[1] + bound[2] + bound[3] == 0) continue;
    const Philox block = stream.block(number, i / 4);
    for (int j = 0; j < 4; ++j) {
      const float u = open_unit(block.word[j]);
      // -log(1 - u) >= u, so nearly all lose with no logarithm.
      if (bound[j] * slack <= best * u) continue;
      const float score = weight(i + j) / -std::log1p(-u);
      if (score > best) best = score, winner = i + j;
    }
  }
  return winner;
}

int race(const float* weights, int n, Stream stream, uint32_t number) {
  return race(weights, 1, [=](int i) { return weights[i]; }, n, stream, number);
}

// Each lane's mass in a chunk, against that lane's own maximum.
inline Floats weigh_lanes(const float* x, Floats top, float scale) {
  top = max(top, splat(-FLT_MAX));
  Floats sum{};
#pragma GCC unroll 16
  for (int i = 0; i < kChunk; i += kLanes) sum += exp2((load(x + i) - top) * scale);
  return sum;
}

class Sampler {
 public:
  explicit Sampler(int64_t vocab)
      : row(vocab),
        mass_(row.chunks() + 4),
        lane_mass_(row.chunks() * kLanes),
        known_(row.chunks()) {
    std::fill_n(&mass_[row.chunks()], 4, 0.f);
  }

  Ranking row;

  // Starts on a row, or is false as Ranking::read is. If the `whole` row's mass will be needed, it
  // is weighed while it arrives.
  bool read(const Matrix& logits, int64_t r, double temperature, bool whole) {
    const float scale = Softmax(0, temperature).scale;
    const auto visit = [scale, to = lane_mass_.data()](const float* x, Floats top) mutable {
      store(to, weigh_lanes(x, top, scale)), to += kLanes;
    };
    if (!(whole ? row.read(logits, r, visit) : row.read(logits, r))) return false;
    softmax_ = {row.max(), temperature}, weighed_ = {kInf};
    if (!whole) return true;
    for (int c = 0; c < row.chunks(); ++c) learn(c, load(&lane_mass_[c * kLanes]));
    settle({});
    return true;
  }

  // The first round of draw_truncated with no filter but top-p, from few of the row's exponentials:
  // a lane's mass is between that of its maximum and kChunk / kLanes times that, which as a rule
  // settles both the race and the test. If it does not, this is -1, and the whole row is weighed.
  int32_t shortcut(double top_p, Stream stream) {
    const Softmax softmax = softmax_;
    for (int c = 0; c < row.chunks(); ++c) {
      mass_[c] = sum_lanes(softmax(row.lane_maxima(c))), known_[c] = false;
    }
    const auto mass = [&](int c) {
      if (!known_[c]) learn(c, weigh_lanes(row.chunk(c), row.lane_maxima(c), softmax.scale));
      return mass_[c];
    };
    const int c = race(mass_.data(), kChunk / kLanes + 1, mass, row.chunks(), stream, 0);
    const int32_t token = propose_in(c, {}, stream, 0);
    if (top_p == 1) return token;

    const float logit = row.logit(token);
    double most_above = -softmax(splat(logit))[0], least_total = 0;
    for (int c = 0; c < row.chunks(); least_total += mass_[c++]) {
      if (row.chunk_max(c) < logit) continue;
      mass(c);
      most_above += sum_lanes(keep(row.lane_maxima(c) >= logit, load(&lane_mass_[c * kLanes])));
    }
    if (most_above < (top_p - kMassError) * least_total) return token;
    for (int c = 0; c < row.chunks(); ++c) mass(c);
    settle({});
    return -1;
  }

  double at_most_above(float logit) const {
    double mass = -softmax_(splat(logit))[0];
    for (int c = 0; c < row.chunks(); ++c) mass += row.chunk_max(c) >= logit ? mass_[c] : 0.f;
    return mass;
  }

  int32_t propose(Cutoff field, Stream stream, uint32_t round) {
    weigh(field);
    return propose_in(race(mass_.data(), row.chunks(), stream, 2 * round), field, stream, round);
  }

  double weigh(Cutoff field) {
    if (!(field < weighed_ || weighed_ < field)) return total_;
    const Softmax softmax = softmax_;
    std::fill_n(mass_.data(), row.chunks(), 0.f);
    const auto add = [to = mass_.data(), last = 0u, sum = 0.0](float weight, uint32_t id) mutable {
      const uint32_t c = id / kChunk;
      to[c] = sum = sum * (c == last) + weight, last = c;
    };
    if (row.weigh_listed(field, softmax, add)) return settle(field);
    for (int c = 0; c < row.chunks(); ++c) {
      if (row.chunk_max(c) < field.logit) continue;
      Floats sum{};
      for (int i = 0; i < kChunk; i += kLanes) {
        const Floats x = load(row.chunk(c) + i);
        sum += keep(field.keeps(x, iota(c * kChunk + i)), softmax(x));
      }
      mass_[c] = sum_lanes(sum);
    }
    return settle(field);
  }

 private:
  int32_t propose_in(int c, Cutoff field, Stream stream, uint32_t round) const {
    const Softmax softmax = softmax_;
    float weights[kChunk];
    for (int i = 0; i < kChunk; i += kLanes) {
      const Floats x = load(row.chunk(c) + i);
      store(weights + i, keep(field.keeps(x, iota(c * kChunk + i)), softmax(x)));
    }
    return c * kChunk + race(weights, kChunk, stream, 2 * round + 1);
  }

  // Takes a chunk's masses from weigh_lanes.
  void learn(int c, Floats lanes) {
    lanes *= softmax_(row.lane_maxima(c));
    store(&lane_mass_[c * kLanes], lanes);
    mass_[c] = sum_lanes(lanes), known_[c] = true;
  }

  double settle(Cutoff field) {
    weighed_ = field;
    return total_ = std::reduce(mass_.data(), &mass_[row.chunks()], 0.0);
  }

  Softmax softmax_{0, 1};
  Buffer<float> mass_, lane_mass_;
  Buffer<bool> known_;  // whether a chunk's mass_ is all of it, and not just a bound
  Cutoff weighed_;      // the field that mass_ and total_ are of
  double total_ = 0;
};

}  // namespace

int64_t sample(const SampleArgs& args, int threads) {
  const int64_t vocab = args.logits.cols;
  FirstBadRow bad;
  const auto body = [&](Sampler& sampler, int64_t r) {
    const Filters filters = args.filters[r];
    const bool scored = args.logprobs != nullptr;
    const bool random = filters.temperature > 0, uncut = filters.top_k == 0 && filters.min_p == 0;
    const bool whole = random && (scored || (filters.top_k == 0 && !uncut && filters.top_p < 1));
    if (!filters.valid() || !sampler.read(args.logits, r, filters.temperature, whole)) {
      args.tokens[r] = -1;
      return bad.report(r);
    }
    const Stream stream{uint64_t(args.seeds[r]), uint64_t(args.step())};
    if (random && uncut && !whole && filters.top_p > 0) {
      if ((args.tokens[r] = sampler.shortcut(filters.top_p, stream)) >= 0) return;
    }
    float logprob = 0;
    args.tokens[r] = draw(sampler, filters, stream, scored, logprob);
    if (scored) args.logprobs[r] = logprob;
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
    const Filters filters = args.filters[r];
    if (!filters.valid() || !row.read(args.logits, r)) return bad.report(r);
    const Cutoff cutoff = find_cutoff(row, filters, args.min_tokens_to_keep);
    const float divisor = filters.divisor();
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

// Where top-k and top-p cut a row of logits, found without sorting it.
#pragma once

#include "cpu/convert.h"
#include "cpu/parallel.h"

namespace normfast::NORMFAST_ISA {

// A threshold in [low, high] that k of the values reach, or up to k + slack, or more only through
// ties; `low` if there is none. It bisects the floats' bits, and each step is a branch-free count.
inline float kth_largest(const float* values, int64_t n, int64_t k, int64_t slack, float low,
                         float high) {
  uint32_t lo = to_key(low), hi = to_key(high);
  while (lo < hi) {
    const uint32_t mid = hi - (hi - lo) / 2;
    const float threshold = from_key(mid);
    Ints counts{};
#pragma GCC unroll 4
    for (int64_t i = 0; i < n; i += kLanes) counts -= load(values + i) >= threshold;
    const int64_t count = sum_lanes(counts);
    if (count >= k && count <= k + slack) return threshold;
    count < k ? hi = mid - 1 : lo = mid;
  }
  return from_key(lo);
}

// One row at a time, read from memory once. Later passes find it in the cache, and skip every
// chunk whose maximum is under their cutoff.
class Ranking {
 public:
  explicit Ranking(int64_t vocab)
      : vocab_(vocab),
        chunks_(int(ceil_div(vocab, kChunk))),
        chunk_(chunks_),
        chunk_max_(chunks_),
        lane_max_(chunks_ * kLanes),
        staged_(int64_t{chunks_} * kChunk),
        sifted_(chunks_),
        runs_(chunks_ * (kChunk / 64)),
        logits_(vocab + kLanes),
        ids_(vocab + kLanes),
        masses_(vocab + kLanes) {}

  // False if the row has a NaN, a +inf or no finite logit.
  bool read(const Matrix& logits, int64_t row) {
    return read(logits, row, [](const float*, Floats) {});
  }

  // Also calls visit(chunk, its lanes' maxima), whose arithmetic hides the wait for the next chunk.
  template <class Visit>
  bool read(const Matrix& logits, int64_t row, Visit visit) {
    // Chunks that can be read in place, which spares the usual row a test of its layout for each.
    const bool plain = logits.dtype == Dtype::f32 && logits.col_stride == 1;
    const int in_place = plain ? vocab_ / kChunk : 0;
    const float* first = logits.floats(plain ? row : 0, 0);
    uint32_t nan = 0;
    Floats highest = splat(-kInf);
    for (int c = 0; c < chunks_; ++c) {
      const float* x = __builtin_expect(c < in_place, 1)
                           ? first + c * kChunk
                           : read_span(logits, row, c * kChunk, kChunk, &staged_[c * kChunk]);
      Floats top = splat(-kInf);
#pragma GCC unroll 16
      for (int i = 0; i < kChunk; i += 2 * kLanes) {
        const Floats a = load_once(x + i), b = load_once(x + i + kLanes);
        for (int j = 0; j < 2 * kLanes; j += 16) __builtin_prefetch(x + i + j + kAhead);
        top = NORMFAST_ISA::max(NORMFAST_ISA::max(a, b), top);
        nan |= unordered(a, b);
      }
      store(&lane_max_[c * kLanes], top);
      visit(chunk_[c] = x, top);
      chunk_max_[c] = max_lanes(top);
      highest = NORMFAST_ISA::max(top, highest);
    }
    max_ = nan ? __builtin_nanf("") : max_lanes(highest), listed_from_ = kInf;
    return std::isfinite(max_);
  }

  int chunks() const { return chunks_; }
  const float* chunk(int c) const { return chunk_[c]; }
  float chunk_max(int c) const { return chunk_max_[c]; }
  Floats lane_maxima(int c) const { return load(&lane_max_[c * kLanes]); }
  float max() const { return max_; }
  float logit(int32_t id) const { return chunk_[id / kChunk][id % kChunk]; }

  int32_t argmax() const {
    const int c = int(std::find(chunk_max_.data(), &chunk_max_[chunks_], max_) - chunk_max_.data());
    return c * kChunk + int(std::find(chunk_[c], chunk_[c] + kChunk, max_) - chunk_[c]);
  }

  // Calls visit(logit, id) for each token that `cutoff` keeps.
  template <class Visit>
  void for_each(Cutoff cutoff, Visit visit) {
    for (int64_t i = 0, n = list(cutoff); i < n; ++i) {
      if (cutoff.keeps(logits_[i], ids_[i])) visit(logits_[i], ids_[i]);
    }
  }

  // Calls visit(weight, id) for each token of the list, with 0 for those that `cutoff` drops.
  // False, with no call, unless the list that is left from the last search has all that it keeps.
  template <class Visit>
  bool weigh_listed(Cutoff cutoff, Softmax softmax, Visit visit) const {
    if (cutoff.logit < listed_from_) return false;
    for (int64_t i = 0; i < listed_; i += kLanes) {
      const Floats x = load(&logits_[i]);
      const Ints ids = load<Ints>(&ids_[i]);
      const Floats weights = keep(cutoff.keeps(x, ids), softmax(x));
      for (int j = 0; j < std::min<int64_t>(kLanes, listed_ - i); ++j) visit(weights[j], ids[j]);
    }
    return true;
  }

  // The k best tokens and all that tie with the last. No filter if k is 0.
  Cutoff top_k(double k) { return k == 0 || k >= vocab_ ? Cutoff{} : Cutoff{select(k).logit}; }

  // Exactly the n best tokens.
  Cutoff best(int64_t n) {
    if (n == 1) return {max_, argmax()};
    const auto [threshold, listed] = select(n);
    for (int64_t i = 0; i < listed; ++i) n -= logits_[i] > threshold;
    if (n == 0) return {threshold, -1};
    for (int64_t i = 0; i < listed; ++i) {
      if (logits_[i] == threshold && --n == 0) return {threshold, ids_[i]};
    }
    return {};
  }

  // The fewest tokens of `pool` that hold the share p of its mass, in fp64: a radix select, which
  // histograms the candidates' mass by logit and keeps only the bin where the total crosses p.
  Cutoff top_p(double p, double temperature, Cutoff pool) {
    int64_t n = list(pool);
    const double limit = p * weigh_list(n, temperature);
    double above = 0;
    listed_from_ = kInf;  // it is about to be whittled down
    for (;;) {
      const auto [lo, hi] = key_range(n);
      if (lo == hi) break;
      const int shift = std::max(0, 32 - __builtin_clz(hi - lo) - kRadixBits);
      const auto bin_of = [&, hi = hi](int64_t i) { return (hi - to_key(logits_[i])) >> shift; };
      const uint32_t last = (hi - lo) >> shift;
      double histogram[1 << kRadixBits];
      std::fill_n(histogram, last + 1, 0.0);
      for (int64_t i = 0; i < n; ++i) histogram[bin_of(i)] += masses_[i];
      uint32_t bin = 0;
      while (bin < last && above + histogram[bin] < limit) above += histogram[bin++];
      int64_t kept = 0;
      for (int64_t i = 0; i < n; ++i) {
        if (bin_of(i) != bin) continue;
        logits_[kept] = logits_[i], ids_[kept] = ids_[i], masses_[kept++] = masses_[i];
      }
      n = kept;
    }
    int64_t i = 0;  // only ties are left, in order of id
    while (i + 1 < n && (above += masses_[i]) < limit) ++i;
    return {logits_[0], ids_[i]};
  }

 private:
  static constexpr int kRadixBits = 11;
  static constexpr int kAhead = 1024;  // floats: a page, at whose end the CPU's own prefetch stops

  struct Run {
    uint64_t found;
    const float* logits;
    int32_t first;
  };

  struct Selection {
    float logit;
    int64_t listed;
  };

  // A threshold for the k best, all of which are then in the list. If the maxima of k groups reach
  // a bound then so do k tokens, and among 8k groups of lanes seldom many more: the list is short.
  Selection select(int64_t k) {
    const int64_t lanes = chunks_ * kLanes, groups = std::min(lanes, round_up(8 * k, kLanes));
    float* maxima = logits_.data();
    for (int64_t g = 0; g < groups; g += kLanes) {
      Floats top = splat(-kInf);
      for (int64_t i = g; i < lanes; i += groups) top = NORMFAST_ISA::max(top, load(&lane_max_[i]));
      store(maxima + g, top);
    }
    const float bound = kth_largest(maxima, groups, k, k / 4, -FLT_MAX, max_);
    const int64_t n = list({bound});
    return {kth_largest(logits_.data(), n, k, 0, bound, max_), n};
  }

  // Lists the tokens that reach `cutoff.logit` in order of id, then a vector of -inf. They are few
  // and scattered, so chunks and then runs of 64 are sifted with no branch to mispredict.
  int64_t list(Cutoff cutoff) {
    int32_t *chunks = sifted_.data(), *ids = ids_.data();
    Run* runs = runs_.data();
    int live = 0, full = 0;
    for (int c = 0; c < chunks_; ++c) chunks[live] = c, live += chunk_max_[c] >= cutoff.logit;
    for (int i = 0; i < live; ++i) {
#pragma GCC unroll 4
      for (int first = 0; first < kChunk; first += 64) {
        const float* x = chunk_[chunks[i]] + first;
        uint64_t found = 0;
        for (int j = 0; j < 64; j += kLanes) {
          found |= uint64_t{bits(load(x + j) >= cutoff.logit)} << j;
        }
        runs[full] = {found, x, chunks[i] * kChunk + first}, full += found != 0;
      }
    }
    float* logits = logits_.data();
    int64_t n = 0;
    for (int i = 0; i < full; ++i) {
      auto [found, x, first] = runs[i];
      do {
        const int j = __builtin_ctzll(found);
        logits[n] = x[j], ids[n++] = first + j;
      } while (found &= found - 1);
    }
    store(logits + n, splat(-kInf)), store(ids + n, Ints{});
    listed_from_ = cutoff.logit;
    return listed_ = n;
  }

  double weigh_list(int64_t n, double temperature) {
    const double scale = std::min(kLog2e / temperature, DBL_MAX), top = max_;
    const float* logits = logits_.data();
    double* masses = masses_.data();
    Doubles totals{};
    for (int64_t i = 0; i < n; i += kLanes / 2) {
      Doubles x{};
      for (int lane = 0; lane < kLanes / 2; ++lane) x[lane] = logits[i + lane];
      const Doubles mass = exp2((x - top) * scale);
      store(masses + i, mass);
      totals += mass;
    }
    double total = 0;
    for (int lane = 0; lane < kLanes / 2; ++lane) total += totals[lane];
    return total;
  }

  std::pair<uint32_t, uint32_t> key_range(int64_t n) const {
    uint32_t lo = UINT32_MAX, hi = 0;
    for (int64_t i = 0; i < n; ++i) {
      const uint32_t key = to_key(logits_[i]);
      lo = std::min(lo, key), hi = std::max(hi, key);
    }
    return {lo, hi};
  }

  int64_t vocab_;
  int chunks_;
  float max_ = -kInf;
  Buffer<const float*> chunk_;
  Buffer<float> chunk_max_, lane_max_, staged_;
  Buffer<int32_t> sifted_;
  Buffer<Run> runs_;
  Buffer<float> logits_;  // the list: these three
  Buffer<int32_t> ids_;
  Buffer<double> masses_;
  int64_t listed_ = 0;
  float listed_from_ = kInf;  // the list has every token that reaches this
};

}  // namespace normfast::NORMFAST_ISA

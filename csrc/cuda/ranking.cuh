// Where top-k and top-p cut a row of logits, found without sorting it.
//
// `summarize` reads the logits from memory once, a warp to a few chunks, so even one row fills the
// chip. A block to a row then works from those summaries, and reads again only the chunks that
// reach its cutoff, which are in the cache. Under top-k it reads those once, and gathers the few
// tokens that may survive into shared memory, where it selects and draws.
#pragma once

#include "cuda/block.cuh"
#include "cuda/convert.cuh"

namespace normfast::cuda {

static_assert(kChunk == kWarp * kGroup);

struct Chunk {
  float max, sum;  // the sum is of exp((x - max) / temperature)
  float mass;      // the sampler's own
};

NORMFAST_INLINE int chunks_in(int64_t vocab) { return int((vocab + kChunk - 1) / kChunk); }

// The workspace holds every row's chunks, and then from this offset what an op needs besides.
inline int64_t chunk_bytes(int64_t rows, int64_t vocab) {
  return (rows * chunks_in(vocab) * int64_t{sizeof(Chunk)} + 15) / 16 * 16;
}

template <class T>
T* after_chunks(const Matrix& logits, Launch on) {
  return reinterpret_cast<T*>(static_cast<char*>(on.workspace) +
                              chunk_bytes(logits.rows, logits.cols));
}

// A grid with a warp for each chunk of each row.
struct ChunkGrid {
  static constexpr int kWarps = 8;

  int64_t row;
  int chunk;  // past the row's last for a spare warp

  __device__ explicit ChunkGrid(const Matrix& m) {
    const unsigned blocks_in_row = (chunks_in(m.cols) + warps() - 1) / warps();
    row = blockIdx.x / blocks_in_row, chunk = blockIdx.x % blocks_in_row * warps() + warp();
  }

  template <class... Args>
  static void run(void (*kernel)(Args...), const Matrix& m, Launch on, Args... args) {
    const int chunks = chunks_in(m.cols), size = chunks < kWarps ? chunks : kWarps;
    launch(kernel, m.rows * ((chunks + size - 1) / size), size * kWarp, on, args...);
  }
};

// Fills the workspace's chunks, and returns them.
Chunk* summarize(const Matrix& logits, const BatchFilters& filters, Launch on);

struct Token {
  float logit;
  int32_t id;
};

// One row, for one block. Every thread calls every method, and all get the same answer.
class Ranking {
 public:
  __device__ Ranking(const Matrix& logits, int64_t row, Chunk* chunks)
      : logits_(logits), row_(row), count_(chunks_in(logits.cols)), chunks_(chunks + row * count_) {
    float top = -INFINITY;
    each_summary([&](int, Chunk& chunk) { top = fmaxf(top, chunk.max); });
    max_ = block_reduce(top, Max{});
  }

  __device__ float max() const { return max_; }  // +inf if the row has a NaN
  __device__ bool valid() const { return fabsf(max_) < INFINITY; }
  __device__ float logit(int32_t id) const {
    return id < logits_.cols ? read(logits_, row_, id) : -INFINITY;
  }

  // Whether every token that reaches `floor` is among the survivors. Those are in order, and thread
  // i has the i-th, or else one that no cutoff keeps.
  __device__ bool holds(float floor) const { return held_ && floor >= floor_; }
  __device__ Token survivor(int i) const { return i < held_ ? survivors()[i] : Token{NAN, 0}; }

  // Calls visit(index, chunk) in one thread for each chunk.
  template <class Visit>
  __device__ void each_summary(Visit visit) const {
    for (int c = threadIdx.x; c < count_; c += blockDim.x) visit(c, chunks_[c]);
  }

  // Calls visit(chunk, first id, group) in all of one warp for each chunk that reaches `floor`.
  // Neighbouring chunks go to different warps, since likely tokens have neighbouring ids.
  template <class Visit>
  __device__ void each_chunk(float floor, Visit visit) const {
    for (int base = warp(); base < count_; base += blockDim.x) {
      const int own = base + lane() * warps();
      unsigned live = __ballot_sync(kAllLanes, own < count_ && chunks_[own].max >= floor);
      for (; live; live &= live - 1) {
        const int c = base + (__ffs(live) - 1) * warps(), id = c * kChunk + lane() * kGroup;
        visit(chunks_[c], id, read_group(logits_, row_, id));
      }
    }
  }

  // Calls visit(logit, id) in one thread for each token that reaches `floor`.
  template <class Visit>
  __device__ void each_token(float floor, Visit visit) const {
    if (holds(floor)) {
      const Token own = survivor(threadIdx.x);
      if (own.logit >= floor) visit(own.logit, own.id);
      return;
    }
    each_chunk(floor, [&](Chunk&, int id, const Group& g) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (g.x[i] >= floor && id + i < logits_.cols) visit(g.x[i], id + i);
      }
    });
  }

  __device__ int32_t argmax() const {
    int32_t negated = -INT_MAX;
    each_token(max_, [&](float, int32_t id) { negated = Max{}(negated, -id); });
    return -block_reduce(negated, Max{});
  }

  // The k best tokens and all that tie with the last. No filter if k is 0.
  __device__ Cutoff top_k(double k) {
    if (k == 0 || k >= logits_.cols) return {};
    const float floor = gather(int(k));
    return stricter({held_ ? survivor(int(k) - 1).logit : value(kth(floor, int(k)).key)}, {});
  }

  // Exactly the n best tokens, with those at -inf if need be.
  __device__ Cutoff best(int64_t n) {
    if (n >= logits_.cols) return {-INFINITY};
    const float floor = gather(int(n));
    if (held_) return {survivor(int(n) - 1).logit, survivor(int(n) - 1).id};
    const Crossing<int> edge = kth(floor, int(n));
    return among_ties(value(edge.key), int(n) - edge.above, edge.within);
  }

  // The fewest tokens of `pool` that hold the share p of its mass, in fp64.
  __device__ Cutoff top_p(double p, double temperature, Cutoff pool) const {
    const double scale = fmin(kLog2e / temperature, DBL_MAX);
    const auto mass = [&](float x) { return exp2((double(x) - max_) * scale); };
    double total = 0;
    each_token(pool.logit, [&](float x, int32_t) { total += mass(x); });
    const double target = p * block_reduce(total, Sum{});
    const Crossing<double> edge = descend(pool.logit, target, mass);
    const double each = mass(value(edge.key)), ties = rint(edge.within / each);
    const double wanted = fmin(fmax(ceil((target - edge.above) / each), 1.0), ties);
    return among_ties(value(edge.key), int(wanted), int(ties));
  }

 private:
  template <class Weight>
  struct Crossing {
    uint32_t key;
    Weight above, within;  // the weight of higher keys, and of this one
  };

  // A radix select: the highest key in [lo, hi] at which the running weight reaches `target`.
  // each(add) calls add(key, weigh) for the thread's share of the items.
  template <class Weight, class Each>
  __device__ static Crossing<Weight> cross(uint32_t lo, uint32_t hi, Weight target, Each each) {
    for (Weight above = 0;;) {
      const int shift = Max{}(0, 32 - __clz(hi - lo) - kBinBits);
      Weight bins[kBins] = {};
      each([&](uint32_t key, auto weigh) {
        if (key < lo || key > hi) return;
        const int bin = (hi - key) >> shift;
        const Weight weight = weigh();
#pragma unroll
        for (int b = 0; b < kBins; ++b) bins[b] += b == bin ? weight : Weight{0};
      });
      const Weight* totals = block_histogram(bins);
      int last = kBins - 1, bin = 0;  // rounding must not carry the search into an empty bin
      while (last > 0 && totals[last] == 0) --last;
      while (bin < last && above + totals[bin] < target) above += totals[bin++];
      hi -= uint32_t(bin) << shift;
      if (shift == 0) return {hi, above, totals[bin]};
      if ((hi - lo) >> shift) lo = hi - ((1u << shift) - 1);
    }
  }

  template <class Weight, class Weigh>
  __device__ Crossing<Weight> descend(float floor, Weight target, Weigh weigh) const {
    return cross(key(floor), key(max_), target, [&](auto add) {
      each_token(floor, [&](float x, int32_t) { add(key(x), [&] { return weigh(x); }); });
    });
  }

  __device__ Crossing<int> kth(float floor, int k) const {
    return descend(floor, k, [](float) { return 1; });
  }

  __device__ static Token* survivors() {
    __shared__ Token tokens[kMaxThreads];
    return tokens;
  }

  // Returns a floor that k tokens reach: if k chunks reach a bound, then so do k tokens. All that
  // reach it become the survivors, unless they outnumber the threads.
  __device__ float gather(int k) {
    __shared__ int found;
    held_ = 0;
    if (k >= count_) return -INFINITY;
    if (threadIdx.x == 0) found = 0;  // the select's barriers publish it
    const auto maxima = [&](auto add) {
      each_summary([&](int, Chunk& chunk) { add(key(chunk.max), [] { return 1; }); });
    };
    floor_ = value(cross(key(-INFINITY), key(max_), k, maxima).key);
    each_token(floor_, [&](float x, int32_t id) {
      const unsigned place = atomicAdd(&found, 1);
      if (place < blockDim.x) survivors()[place] = {x, id};
    });
    __syncthreads();
    // A token's place is the number of better ones, so the order in which they came is forgotten.
    const unsigned count = unsigned(found) <= blockDim.x ? found : 0;
    Token own{};
    int place = 0;
    if (threadIdx.x < count) {
      own = survivors()[threadIdx.x];
      const Cutoff above{own.logit, own.id - 1};
      for (unsigned i = 0; i < count; ++i) {
        place += above.keeps(survivors()[i].logit, survivors()[i].id);
      }
    }
    __syncthreads();
    if (threadIdx.x < count) survivors()[place] = own;
    __syncthreads();
    held_ = count;
    return floor_;
  }

  // Keeps the `wanted` lowest ids of the `ties` tokens at `logit`.
  __device__ Cutoff among_ties(float logit, int wanted, int ties) const {
    if (wanted == ties) return {logit};
    const auto last = uint32_t(logits_.cols - 1);
    const auto ids = [&](auto add) {
      each_token(logit, [&](float x, int32_t id) {
        if (x == logit) add(last - id, [] { return 1; });
      });
    };
    return {logit, int32_t(last - cross(0, last, wanted, ids).key)};
  }

  // Keys leave out the bits that the dtype lacks, which spares a select half its passes.
  __device__ int spare_bits() const {
    return logits_.dtype == Dtype::f32 ? 0 : logits_.dtype == Dtype::f16 ? 13 : 16;
  }
  __device__ uint32_t key(float x) const { return to_key(x) >> spare_bits(); }
  __device__ float value(uint32_t key) const {
    const uint32_t word = bit_cast<uint32_t>(from_key(key << spare_bits()));
    return bit_cast<float>(word >> spare_bits() << spare_bits());
  }

  const Matrix logits_;
  const int64_t row_;
  const int count_;
  Chunk* const chunks_;
  float max_, floor_ = INFINITY;
  int held_ = 0;  // survivors
};

}  // namespace normfast::cuda

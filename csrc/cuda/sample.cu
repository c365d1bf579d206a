// Sampling and filtering. common/draw.h has the method, and this file a block's share of the work.
#include "common/draw.h"
#include "cuda/ranking.cuh"

namespace normfast::cuda {
namespace {

// A thread's best entrant in a Gumbel-max race, as (score, lower index first) in one integer.
class Race {
 public:
  __device__ Race(Stream stream, uint32_t number) : stream_(stream), number_(number) {}

  __device__ void enter(int index, float weight) {
    if (weight == 0) return;
    const Philox block = stream_.block(number_, index / 4);
    const uint32_t* w = block.word;  // chosen without an index, which would put it in memory
    const uint32_t word = index & 2 ? (index & 1 ? w[3] : w[2]) : (index & 1 ? w[1] : w[0]);
    const float score = weight / -log1pf(-open_unit(word));
    best_ = Max{}(best_, uint64_t{bit_cast<uint32_t>(score)} << 32 | ~uint32_t(index));
  }

  __device__ int winner() const { return int(~uint32_t(block_reduce(best_, Max{}))); }

 private:
  Stream stream_;
  uint32_t number_;
  uint64_t best_ = ~uint32_t{0};
};

class Sampler {
 public:
  __device__ Sampler(Ranking& row, double temperature)
      : row(row), softmax_(row.max(), temperature) {}

  Ranking& row;

  __device__ double weigh(Cutoff field) {
    if (!(field < weighed_ || weighed_ < field)) return total_;
    weighed_ = field;
    if (row.holds(field.logit)) return total_ = weigh_survivors(field);
    if (!field.keeps_all()) {
      row.each_chunk(field.logit, [&](Chunk& chunk, int id, const Group& g) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) sum += field.keeps(g.x[i], id + i) ? softmax_(g.x[i]) : 0;
        sum = warp_reduce(sum, Sum{});
        if (lane() == 0) chunk.mass = sum;
      });
      __syncthreads();
    }
    double total = 0;
    row.each_summary([&](int, Chunk& chunk) {
      if (field.keeps_all()) chunk.mass = chunk.sum * softmax_(chunk.max);
      if (chunk.max < field.logit) chunk.mass = 0;
      total += chunk.mass;
    });
    return total_ = block_reduce(total, Sum{});
  }

  __device__ int32_t propose(Cutoff field, Stream stream, uint32_t round) {
    Race chunks(stream, 2 * round), tokens(stream, 2 * round + 1);
    if (row.holds(field.logit)) return propose_survivor(field, chunks, tokens);
    weigh(field);
    row.each_summary([&](int c, Chunk& chunk) { chunks.enter(c, chunk.mass); });
    const int32_t first = chunks.winner() * kChunk;
    for (int i = threadIdx.x; i < kChunk; i += blockDim.x) {
      const float x = row.logit(first + i);
      if (field.keeps(x, first + i)) tokens.enter(i, softmax_(x));
    }
    return first + tokens.winner();
  }

  __device__ double at_most_above(float logit) const {
    if (row.holds(logit)) return weigh_survivors({logit}) - softmax_(logit);
    double mass = 0;
    row.each_summary([&](int, Chunk& chunk) { mass += chunk.max >= logit ? chunk.mass : 0.f; });
    return block_reduce(mass, Sum{}) - softmax_(logit);
  }

 private:
  __device__ double weigh_survivors(Cutoff field) const {
    const Token own = row.survivor(threadIdx.x);
    return block_reduce(field.keeps(own.logit, own.id) ? double(softmax_(own.logit)) : 0, Sum{});
  }

  // The same two races. Each survivor enters its chunk, since a repeated entrant changes nothing.
  __device__ int32_t propose_survivor(Cutoff field, Race& chunks, Race& tokens) const {
    const Token own = row.survivor(threadIdx.x);
    const bool is_kept = field.keeps(own.logit, own.id);
    float mass = 0;
    for (int i = 0; is_kept; ++i) {
      const Token other = row.survivor(i);
      if (!field.keeps(other.logit, other.id)) break;
      if (other.id / kChunk == own.id / kChunk) mass += softmax_(other.logit);
    }
    chunks.enter(own.id / kChunk, mass);
    const int32_t chunk = chunks.winner();
    if (is_kept && own.id / kChunk == chunk) tokens.enter(own.id % kChunk, softmax_(own.logit));
    return chunk * kChunk + tokens.winner();
  }

  Softmax softmax_;
  Cutoff weighed_{INFINITY};  // the field that the masses and total_ are of
  double total_ = 0;
};

// The exact top-p takes most of 128 registers, so two blocks of this size fit a multiprocessor.
constexpr int kSamplerThreads = 256;

__global__ void __launch_bounds__(kSamplerThreads, 2)
    sample_kernel(SampleArgs args, Chunk* chunks) {
  const int64_t r = blockIdx.x;
  const Filters filters = args.filters[r];
  Ranking row(args.logits, r, chunks);
  int32_t token = -1;
  float logprob = NAN;
  if (filters.valid() && row.valid()) {
    Sampler sampler(row, filters.temperature);
    token = draw(sampler, filters, {uint64_t(args.seeds[r]), uint64_t(args.step())},
                 args.logprobs != nullptr, logprob);
  }
  if (threadIdx.x != 0) return;
  args.tokens[r] = token;
  if (args.logprobs) args.logprobs[r] = logprob;
}

// A NaN cutoff marks a row with no distribution.
__global__ void __launch_bounds__(kMaxThreads, 1)
    cutoff_kernel(FilterArgs args, Chunk* chunks, Cutoff* cutoffs) {
  const Filters filters = args.filters[blockIdx.x];
  Ranking row(args.logits, blockIdx.x, chunks);
  const bool valid = filters.valid() && row.valid();
  const Cutoff cutoff = valid ? find_cutoff(row, filters, args.min_tokens_to_keep) : Cutoff{NAN};
  if (threadIdx.x == 0) cutoffs[blockIdx.x] = cutoff;
}

__global__ void mask_kernel(FilterArgs args, Chunk* chunks, Cutoff* cutoffs) {
  const ChunkGrid at(args.logits);
  const int count = chunks_in(args.logits.cols), id = at.chunk * kChunk + lane() * kGroup;
  if (at.chunk >= count) return;
  const Cutoff cutoff = cutoffs[at.row];
  const float divisor = args.filters[at.row].divisor(), largest = largest_finite(args.out.dtype);
  const float dropped = cutoff.logit == cutoff.logit ? -INFINITY : NAN;
  const bool reaches = chunks[at.row * count + at.chunk].max >= cutoff.logit;
  Group g = reaches ? read_group(args.logits, at.row, id) : Group{};
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const bool kept = reaches && cutoff.keeps(g.x[i], id + i);
    g.x[i] = kept ? fminf(fmaxf(g.x[i] / divisor, -largest), largest) : dropped;
  }
  write_group(args.out, at.row, id, g);
}

}  // namespace

void sample(const SampleArgs& args, Launch on) {
  Chunk* chunks = summarize(args.logits, args.filters, on);
  const int threads = std::min(threads_for(chunks_in(args.logits.cols)), kSamplerThreads);
  launch(sample_kernel, args.logits.rows, threads, on, args, chunks);
}

void filter_logits(const FilterArgs& args, Launch on) {
  const Matrix& logits = args.logits;
  Chunk* chunks = summarize(logits, args.filters, on);
  auto* cutoffs = after_chunks<Cutoff>(logits, on);
  launch(cutoff_kernel, logits.rows, threads_for(chunks_in(logits.cols)), on, args, chunks,
         cutoffs);
  ChunkGrid::run(mask_kernel, logits, on, args, chunks, cutoffs);
}

}  // namespace normfast::cuda

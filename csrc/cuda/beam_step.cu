// The best continuations of each prompt's beams: one read of the logits, then each beam offers its
// best tokens, and a small merge ranks the offers.
#include "cuda/ranking.cuh"

namespace normfast::cuda {
namespace {

// A beam that is not valid offers NaNs.
__global__ void __launch_bounds__(kMaxThreads, 1)
    offer_kernel(BeamArgs args, Chunk* chunks, Candidate* offers) {
  __shared__ int taken;
  if (threadIdx.x == 0) taken = 0;  // the ranking's barriers publish it
  const int64_t r = blockIdx.x, n = args.offers();
  Ranking row(args.logits, r, chunks);
  Candidate* out = offers + r * n;
  if (!args.valid(r, row.max())) {
    for (int64_t i = threadIdx.x; i < n; i += blockDim.x) out[i] = {NAN, 0, 0};
    return;
  }
  double shift = args.beam_scores[r];
  if (args.normalize) {
    const Softmax softmax(row.max(), 1);
    double total = 0;
    row.each_summary([&](int, Chunk& chunk) { total += chunk.sum * softmax(chunk.max); });
    shift -= row.max() + log(block_reduce(total, Sum{}));
  }
  const Cutoff cutoff = row.best(n);
  row.each_token(cutoff.logit, [&](float x, int32_t id) {
    if (!cutoff.keeps(x, id)) return;
    const double score = args.is_banned(id) ? -INFINITY : x + shift;
    out[atomicAdd(&taken, 1)] = {score, int32_t(r % args.beams), id};
  });
}

// An offer's place is the number of better ones, so the order in which they came does not matter.
__global__ void merge_kernel(BeamArgs args, Candidate* all_offers) {
  const int64_t n = args.beams * args.offers();
  const Candidate* offers = all_offers + blockIdx.x * n;
  for (int64_t i = threadIdx.x; i < n; i += blockDim.x) {
    Candidate own = offers[i];
    int64_t place = 0;
    bool spoiled = false;
    for (int64_t j = 0; j < n; ++j) {
      const Candidate other = offers[j];
      place += other < own, spoiled |= other.score != other.score;
    }
    if (spoiled) place = i, own = {NAN, 0, -1};
    if (place < args.candidates) args.emit(blockIdx.x, place, own.score, own.beam, own.token);
  }
}

}  // namespace

void beam_step(const BeamArgs& args, Launch on) {
  const Matrix& logits = args.logits;
  Chunk* chunks = summarize(logits, {{1, 0, 1, 0}, nullptr}, on);
  auto* offers = after_chunks<Candidate>(logits, on);
  launch(offer_kernel, logits.rows, threads_for(chunks_in(logits.cols)), on, args, chunks, offers);
  const int threads = threads_for((args.beams * args.offers() + kWarp - 1) / kWarp);
  launch(merge_kernel, logits.rows / args.beams, threads, on, args, offers);
}

}  // namespace normfast::cuda

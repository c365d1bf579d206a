// The best continuations of each prompt's beams, in one read of the logits from memory.
//
// Adding a beam's score and subtracting its normaliser keep the order within its row. So each row
// offers only its own best tokens, found from the chunks' maxima, and a small merge ranks those.
#include "cpu/kernels.h"
#include "cpu/ranking.h"

namespace normfast::NORMFAST_ISA {
namespace {

double log_sum_exp(const Ranking& row) {
  const Softmax softmax(row.max(), 1);
  double total = 0;
  for (int c = 0; c < row.chunks(); ++c) {
    Floats sum{};
#pragma GCC unroll 4
    for (int i = 0; i < kChunk; i += kLanes) sum += softmax(load(row.chunk(c) + i));
    total += sum_lanes(sum);
  }
  return row.max() + std::log(total);
}

// Writes the row's n best tokens to `out`. False if the row is not valid.
bool offer(const BeamArgs& args, Ranking& row, int64_t r, int64_t n, Candidate* out) {
  row.read(args.logits, r);
  if (!args.valid(r, row.max())) return false;
  const double shift = args.beam_scores[r] - (args.normalize ? log_sum_exp(row) : 0);
  const int32_t beam = int32_t(r % args.beams);
  int64_t found = 0;
  const auto add = [&](float logit, int32_t id) {
    out[found++] = {args.is_banned(id) ? -kInf : logit + shift, beam, id};
  };
  if (row.max() > -kInf) row.for_each(row.best(n), add);
  for (int32_t id = 0; found < n; ++id) {
    if (row.logit(id) == -kInf) add(-kInf, id);
  }
  return true;
}

}  // namespace

int64_t beam_step(const BeamArgs& args, int threads) {
  const int64_t rows = args.logits.rows, vocab = args.logits.cols, wanted = args.candidates;
  const int64_t n = args.offers();
  const Buffer<Candidate> offers(rows * n);
  FirstBadRow bad;
  const auto body = [&](Ranking& row, int64_t r) {
    if (!offer(args, row, r, n, &offers[r * n])) bad.report(r);
  };
  for_each_row(rows, vocab, threads, [&] { return Ranking(vocab); }, body);
  if (bad.get() >= 0) return bad.get();

  for (int64_t b = 0; b < rows / args.beams; ++b) {
    Candidate* best = &offers[b * args.beams * n];
    std::partial_sort(best, best + wanted, best + args.beams * n);
    for (int64_t i = 0; i < wanted; ++i) {
      args.emit(b, i, best[i].score, best[i].beam, best[i].token);
    }
  }
  return -1;
}

}  // namespace normfast::NORMFAST_ISA

// The best continuations of each prompt's beams, in one read of the logits from memory.
//
// Adding a beam's score and subtracting its normaliser keep the order within its row. So each row
// offers only its own best tokens, found from the chunks' maxima, and a small merge ranks those.
#include "cpu/kernels.h"
#include "cpu/ranking.h"

namespace normfast::NORMFAST_ISA {
namespace {

// Reads a row and returns its log-sum-exp, by an online softmax in each lane.
double read_normalizer(Ranking& row, const Matrix& logits, int64_t r) {
  constexpr float kScale = kLog2e;
  Floats top = splat(-FLT_MAX), total{};
  row.read(logits, r, [&](const float* x, Floats maxima) {
    const Floats higher = max(maxima, top);
    Floats sum{};
#pragma GCC unroll 16
    for (int i = 0; i < kChunk; i += kLanes) sum += exp2((load(x + i) - higher) * kScale);
    total = total * exp2((top - higher) * kScale) + sum, top = higher;
  });
  return row.max() + std::log(double(sum_lanes(total * exp2((top - row.max()) * kScale))));
}

// Writes the row's n best tokens to `out`. False if the row is not valid. The bans are sorted.
bool offer(const BeamArgs& args, Ranking& row, int64_t r, int64_t n, Candidate* out) {
  double shift = args.beam_scores[r];
  if (args.normalize) {
    shift -= read_normalizer(row, args.logits, r);
  } else {
    row.read(args.logits, r);
  }
  if (!args.valid(r, row.max())) return false;
  const int32_t beam = int32_t(r % args.beams);
  int64_t found = 0;
  const auto add = [&](float logit, int32_t id) {
    const bool banned = std::binary_search(args.banned, args.banned + args.banned_count, id);
    out[found++] = {banned ? -kInf : logit + shift, beam, id};
  };
  if (row.max() > -kInf) row.for_each(row.best(n), add);
  for (int32_t id = 0; found < n; ++id) {
    if (row.logit(id) == -kInf) add(-kInf, id);
  }
  return true;
}

}  // namespace

int64_t beam_step(const BeamArgs& given, int threads) {
  std::vector<int64_t> banned(given.banned, given.banned + given.banned_count);
  std::sort(banned.begin(), banned.end());
  BeamArgs args = given;
  args.banned = banned.data();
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

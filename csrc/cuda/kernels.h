// The CUDA kernels. Each call only enqueues work, so it may be captured in a graph.
// A row that has no distribution gets the token -1, or NaNs.
#pragma once

#include "common/args.h"

namespace normfast::cuda {

struct Launch {
  int device;
  void* stream;
  void* workspace;  // of workspace_bytes(), for the kernels that rank tokens
};

// `offers` is the number of candidates that beam_step takes from each row.
int64_t workspace_bytes(int64_t rows, int64_t vocab, int64_t offers);

void sample(const SampleArgs&, Launch);
void filter_logits(const FilterArgs&, Launch);
void beam_step(const BeamArgs&, Launch);
void cross_entropy(const CrossEntropyArgs&, Launch);
void attention(const AttentionArgs&, Launch);

}  // namespace normfast::cuda

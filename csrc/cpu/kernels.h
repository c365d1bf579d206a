// The CPU kernels. Their sources are compiled once for each instruction set, into a namespace of
// that name, and each build is reached through one table.
#pragma once

#include "common/args.h"

namespace normfast {

struct Kernels {
  // These three return the first row that has no distribution, or -1.
  int64_t (*sample)(const SampleArgs&, int threads);
  int64_t (*filter_logits)(const FilterArgs&, int threads);
  int64_t (*beam_step)(const BeamArgs&, int threads);
  void (*cross_entropy)(const CrossEntropyArgs&, int threads);
  void (*linear_by_input)(const LinearArgs&, int threads);
  void (*linear_by_output)(const LinearArgs&, int threads);
  void (*linear_int8)(const Int8Args&, int threads);
  void (*attention)(const AttentionArgs&, int threads);
  void (*gpt2_block)(const BlockArgs&, int threads);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

#ifdef NORMFAST_ISA
namespace NORMFAST_ISA {
int64_t sample(const SampleArgs&, int threads);
int64_t filter_logits(const FilterArgs&, int threads);
int64_t beam_step(const BeamArgs&, int threads);
void cross_entropy(const CrossEntropyArgs&, int threads);
void linear_by_input(const LinearArgs&, int threads);
void linear_by_output(const LinearArgs&, int threads);
void linear_int8(const Int8Args&, int threads);
void attention(const AttentionArgs&, int threads);
void gpt2_block(const BlockArgs&, int threads);
}  // namespace NORMFAST_ISA
#endif

}  // namespace normfast

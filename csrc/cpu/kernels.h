// The CPU kernels. Their sources are compiled once for each instruction set, into a namespace of
// that name, and each build is reached through one table.
#pragma once

#include "cpu/layers.h"

namespace normfast {

struct Kernels {
  // These three return the first row that has no distribution, or -1.
  int64_t (*sample)(const SampleArgs&, int threads);
  int64_t (*filter_logits)(const FilterArgs&, int threads);
  int64_t (*beam_step)(const BeamArgs&, int threads);
  void (*cross_entropy)(const CrossEntropyArgs&, int threads);
  void (*linear)(const LinearArgs&, int threads);
  void (*attention)(const AttentionArgs&, int threads);
  void (*blocks)(const BlocksArgs&, int threads);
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
void blocks(const BlocksArgs&, int threads);
}  // namespace NORMFAST_ISA
#endif

}  // namespace normfast

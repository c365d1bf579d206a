#include "cpu/kernels.h"

namespace normfast::NORMFAST_ISA {

const Kernels kernels{sample, filter_logits, cross_entropy, linear, attention};

}  // namespace normfast::NORMFAST_ISA

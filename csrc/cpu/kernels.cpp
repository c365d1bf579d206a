#include "cpu/kernels.h"

namespace normfast::NORMFAST_ISA {

const Kernels kernels{sample,           filter_logits, beam_step, cross_entropy, linear_by_input,
                      linear_by_output, linear_int8,   attention, gpt2_block};

}  // namespace normfast::NORMFAST_ISA

#pragma once

#include "common/args.h"
#include "cpu/worker.h"

namespace normfast::NORMFAST_ISA {

// It does not wait for the team at its end.
void attention(const AttentionArgs&, Worker&);

}  // namespace normfast::NORMFAST_ISA

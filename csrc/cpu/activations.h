// Functions of each lane, within about 1e-7 of their input's size. Each takes its exponential on
// the side that is at most 1, so that none overflows.
#pragma once

#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {

// x / (1 + 2^-t).
inline Floats times_sigmoid(Floats x, Floats t) {
  const Floats e = exp2(min(t, -t));
  return x * (t < 0 ? e : splat(1)) / (1 + e);
}

inline Floats tanh(Floats x) {
  const Floats e = exp2(min(x, -x) * float(2 * kLog2e)), size = (1 - e) / (1 + e);
  return x < 0 ? -size : size;
}

inline Floats silu(Floats x) { return times_sigmoid(x, x * float(kLog2e)); }

// x (1 + tanh u) / 2 is x sigmoid(2u).
inline Floats gelu_tanh(Floats x) {
  constexpr float kSlope = 2 * 0.7978845608028654 * kLog2e;
  return times_sigmoid(x, x * (x * x * (0.044715f * kSlope) + kSlope));
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun.
inline Floats gelu(Floats x) {
  const Floats t = 1 / (1 + 0.2316419f * max(x, -x));
  Floats p = splat(1.330274429f);
  for (float c : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) p = p * t + c;
  const Floats tail = p * t * 0.3989422804f * exp2(x * x * float(-kLog2e / 2));
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace normfast::NORMFAST_ISA

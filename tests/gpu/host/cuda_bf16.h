// A bf16 is its bits here.
#pragma once

#include "common/order.h"

inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }

inline uint16_t __float2bfloat16_rn(float x) {
  const auto word = normfast::bit_cast<uint32_t>(x);
  return x == x ? (word + 0x7FFF + (word >> 16 & 1)) >> 16 : 0x7FFF;
}

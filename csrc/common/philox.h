// Philox4x32-10 (Salmon et al. 2011), and the layout of a row's stream of random numbers.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace normfast {

struct Philox {
  uint32_t word[4];
};

NORMFAST_INLINE Philox philox(Philox counter, uint64_t key) {
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const uint32_t* c = counter.word;
    const uint64_t a = uint64_t{0xD2511F53u} * c[0], b = uint64_t{0xCD9E8D57u} * c[2];
    counter = {
        {uint32_t(b >> 32) ^ c[1] ^ k0, uint32_t(b), uint32_t(a >> 32) ^ c[3] ^ k1, uint32_t(a)}};
  }
  return counter;
}

// A draw is a series of races, and entrant i of a race owns word i % 4 of block i / 4. Nothing
// depends on the order in which words are asked for, so every back end sees the same numbers.
struct Stream {
  uint64_t seed, step;

  NORMFAST_INLINE Philox block(uint32_t race, uint32_t index) const {
    return philox({{index, race, uint32_t(step), uint32_t(step >> 32)}}, seed);
  }
};

// Strictly inside (0, 1), and finest near 0, where a race's long shots win.
NORMFAST_INLINE float open_unit(uint32_t word) {
  const float u = (float(word) + 0.5f) * 0x1p-32f;
  return u < 1 ? u : 1 - 0x1p-24f;
}

}  // namespace normfast

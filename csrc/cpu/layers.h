// The arguments of the kernels that only a CPU has: matrix products, and a transformer's blocks.
// An optional matrix is absent if its data is null.
#pragma once

#include <vector>

#include "common/args.h"

namespace normfast {

// An [outputs, inputs] weight. In floats, one of its strides is 1. In 8 or 4 bits it is padded to
// whole panels of outputs and whole groups of inputs, and stored as follows.
//
// 8 bits: plus 128, as [panels, inputs / 4, kPanel, 4], with an fp32 scale for each output.
// 4 bits: plus 8, as [panels, inputs / 8, kPanel, 4]. The low halves of four bytes are four inputs,
//   and the high halves are the next four. The scales are bf16 [panels, inputs / kRun, kPanel].
struct Weight {
  static constexpr int kPanel = 64, kGroup = 64, kRun = 32;

  Matrix values;
  int bits;  // 0 for floats
  const void* scales;
};

// out = scale * x @ weight.T + bias, summed in fp32. A bf16 weight meets x rounded to bf16.
struct LinearArgs {
  Matrix x;
  Weight weight;
  Matrix bias;  // optional. A vector has a row stride of 0. It may be `out` itself
  Matrix out;   // its rows are dense
  float scale = 1;
};

// Normalises each run of weight.cols values, and multiplies by offset + weight.
struct Norm {
  Matrix weight, bias;  // one row each. With no weight there is no norm
  float epsilon, offset;
  bool subtracts_mean;
};

struct Lora {
  Weight down, up;
  float scale;
};

struct Projection {
  Weight weight;
  Matrix bias;
  std::vector<Lora> adapters;
};

// Layers that read one input, and whose outputs lie side by side.
using Projections = std::vector<Projection>;

enum class Activation : int { silu, gelu, gelu_tanh };

struct Attention {
  Projections qkv, out;
  int64_t heads, kv_heads, dim;
  float scale;
  Norm before, after, query_norm, key_norm;
  bool qkv_by_head;  // each head's query, key and value are adjacent
  int rotation;      // an index into Buffers::rotations, or -1
  int64_t window;    // 0 for none
  float softcap;     // likewise
};

struct Mlp {
  Projections up, down;  // `up` gives any gate first
  Activation activation;
  bool gated;
  Norm before, after;
};

struct Block {
  Attention attention;
  Mlp mlp;
  bool parallel;  // the MLP reads the block's input, and not what attention has added to it
  float residual_scale;
};

struct Blocks {
  std::vector<Block> blocks;
  Norm final_norm;
};

// What the blocks read and write besides their weights.
struct Buffers {
  std::vector<Matrix> cache;      // each block's keys and then its values
  std::vector<Matrix> rotations;  // fp32 [positions, cosines and then sines]
  Matrix kept;                    // optional [slots, width], for the states after `kept_blocks`
  int64_t kept_blocks;
};

// Runs all the blocks on each row's newest tokens, whose keys and values go to its last slots.
struct BlocksArgs {
  const Blocks& model;
  const Buffers& buffers;
  Matrix hidden;                            // dense fp32 [tokens, width], which is overwritten
  const int64_t *slots, *lengths, *counts;  // as in AttentionArgs
  int64_t rows, capacity;
  float* out;                // [rows, width]: each row's last state, after the final norm
  bool every_token = false;  // `out` is [tokens, width], and has every token's state
  // [tokens] each, or null: the positions and the slots of the tokens, if not those of their
  // places.
  const int64_t *positions = nullptr, *new_slots = nullptr;
};

}  // namespace normfast

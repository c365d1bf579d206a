// Attention for one new token a row, over a cache that rows reach through a table of slots.
// A block takes one head of one row. Its warps share out the slots, each with an online softmax.
#include "cuda/block.cuh"
#include "cuda/convert.cuh"

namespace normfast::cuda {
namespace {

constexpr int kWarps = 8, kMaxDim = 256, kShare = kMaxDim / kWarp;

__global__ void __launch_bounds__(kWarps* kWarp) attention_kernel(AttentionArgs args) {
  __shared__ float partial[kWarps][kMaxDim];
  const int64_t row = blockIdx.x / args.heads, head = blockIdx.x % args.heads, dim = args.dim;
  const int64_t col = head / (args.heads * dim / args.keys.cols) * dim, length = args.lengths[row];
  float query[kShare], sums[kShare] = {}, top = -FLT_MAX, total = 0;
#pragma unroll
  for (int j = 0, d = lane(); j < kShare; ++j, d += kWarp) {
    query[j] = d < dim ? args.queries[blockIdx.x * dim + d] : 0;
  }
  const int64_t first = args.window && args.window < length ? length - args.window : 0;
  for (int64_t i = first + warp(); i < length; i += kWarps) {
    const int64_t slot = args.slots[row * args.capacity + i];
    float score = 0, value[kShare];
#pragma unroll
    for (int j = 0, d = lane(); j < kShare; ++j, d += kWarp) {
      if (d < dim) score += query[j] * read(args.keys, slot, col + d);
      value[j] = d < dim ? read(args.values, slot, col + d) : 0;
    }
    score = warp_reduce(score, Sum{}) * args.scale;
    if (args.softcap) score = args.softcap * tanhf(score / args.softcap);
    if (args.bias) score += args.bias[head * args.capacity + i];
    const float higher = fmaxf(top, score), fade = expf(top - higher),
                weight = expf(score - higher);
    top = higher, total = total * fade + weight;
#pragma unroll
    for (int j = 0; j < kShare; ++j) sums[j] = sums[j] * fade + weight * value[j];
  }
  const float fade = expf(top - block_reduce(top, Max{}));
#pragma unroll
  for (int j = 0; j < kShare; ++j) partial[warp()][j * kWarp + lane()] = sums[j] * fade;
  total = block_reduce(lane() == 0 ? total * fade : 0.f, Sum{});  // its barriers publish `partial`
  if (threadIdx.x >= dim) return;
  float sum = 0;
  for (int w = 0; w < kWarps; ++w) sum += partial[w][threadIdx.x];
  args.out[blockIdx.x * dim + threadIdx.x] = sum / total;
}

}  // namespace

void attention(const AttentionArgs& args, Launch on) {
  if (args.dim > kMaxDim) throw std::length_error("attention heads have at most 256 dimensions");
  launch(attention_kernel, args.rows * args.heads, kWarps * kWarp, on, args);
}

}  // namespace normfast::cuda

// Cross-entropy and its scaled gradient, a block to a row. The forward pass is one read of the
// logits, by online softmax, and the backward pass one read and one write.
#include "cuda/block.cuh"
#include "cuda/convert.cuh"

namespace normfast::cuda {
namespace {

// Calls visit(column) for the thread's groups, which start where the row's address is aligned.
template <class Visit>
__device__ void each_group(const Matrix& m, int64_t row, Visit visit) {
  const int64_t first = aligned_start(m, row) + int64_t{threadIdx.x} * kGroup;
  for (int64_t col = first; col < m.cols; col += blockDim.x * kGroup) visit(col);
}

// A NaN or a +inf in the row, or nothing but -inf, ends as a NaN loss, as it does in torch.
__device__ Normalizer normalize(const Matrix& logits, int64_t row, double temperature) {
  Softmax softmax(-FLT_MAX, temperature);
  float sum = 0;
  const auto raise = [&](float top) {
    const float before = softmax.max;
    softmax.max = fmaxf(before, top);
    sum *= softmax(before);
  };
  each_group(logits, row, [&](int64_t col) {
    const Group g = read_group(logits, row, col);
    raise(group_max(g));
    sum += softmax.sum(g);
  });
  raise(block_reduce(softmax.max, Max{}));
  return {softmax.max, logf(block_reduce(sum, Sum{}))};
}

__global__ void __launch_bounds__(kMaxThreads, 3) cross_entropy_kernel(CrossEntropyArgs args) {
  const int64_t row = blockIdx.x, target = args.targets[row];
  const bool live = target >= 0;
  const float logit = live ? read(args.logits, row, target) : 0;
  Normalizer n{};
  if (live) n = args.losses ? normalize(args.logits, row, args.temperature) : args.normalizers[row];
  const float logprob = (double(logit) - n.max) / args.temperature - n.log_sum;
  if (args.losses && threadIdx.x == 0) args.normalizers[row] = n, args.losses[row] = 0 - logprob;
  if (!args.grad.data) return;

  __syncthreads();  // every thread has read the target's logit, which may now be overwritten
  if (!live || args.scales[row] == 0) {
    return each_group(args.grad, row, [&](int64_t col) { write_group(args.grad, row, col, {}); });
  }
  const Softmax softmax(n.max, args.temperature);
  const float scale = args.scales[row] / args.temperature, factor = scale * expf(-n.log_sum);
  const float at_target = scale * expm1f(logprob);  // keeps its digits when p is near 1
  each_group(args.logits, row, [&](int64_t col) {
    Group g = read_group(args.logits, row, col);
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      g.x[i] = col + i == target ? at_target : softmax(g.x[i]) * factor;
    write_group(args.grad, row, col, g);
  });
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, Launch on) {
  launch(cross_entropy_kernel, args.logits.rows, threads_for(args.logits.cols / (2 * kChunk)), on,
         args);
}

}  // namespace normfast::cuda

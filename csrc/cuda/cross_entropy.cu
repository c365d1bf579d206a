// Cross-entropy and its scaled gradient, a block to a row. The forward pass is one read of the
// logits, by online softmax, and the backward pass one read and one write.
#include "cuda/block.cuh"
#include "cuda/convert.cuh"

namespace normfast::cuda {
namespace {

// A row's groups start where its address is aligned, and the threads take them in turn.
__device__ int first_column(const Matrix& m, int64_t row) {
  return aligned_start(m, row) + int(threadIdx.x) * kGroup;
}

// Calls visit(column, group). Bandwidth comes from loads in flight, so the body takes two at once.
template <class Visit>
__device__ void each_group(const Matrix& m, int64_t row, Visit visit) {
  const int stride = blockDim.x * kGroup, cols = int(m.cols);
  for (int col = first_column(m, row); col < cols; col += stride) {
    for (; m.col_stride == 1 && col >= 0 && col + stride + kGroup <= cols; col += 2 * stride) {
      const Group a = read_vector(m, row, col), b = read_vector(m, row, col + stride);
      visit(col, a), visit(col + stride, b);
    }
    if (col < cols) visit(col, read_group(m, row, col));
  }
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
  each_group(logits, row, [&](int, const Group& g) {
    raise(group_max(g));
    sum += softmax.sum(g);
  });
  raise(block_reduce(softmax.max, Max{}));
  return {softmax.max, logf(block_reduce(sum, Sum{}))};
}

// The dtype is a constant, so that no branch parts a pair of loads.
template <Dtype dtype>
__global__ void __launch_bounds__(kMaxThreads, 2) cross_entropy_kernel(CrossEntropyArgs args) {
  args.logits.dtype = args.grad.dtype = dtype;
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
    for (int col = first_column(args.grad, row); col < args.grad.cols; col += blockDim.x * kGroup) {
      write_group(args.grad, row, col, {});
    }
    return;
  }
  const Softmax softmax(n.max, args.temperature);
  const float scale = args.scales[row] / args.temperature, factor = scale * expf(-n.log_sum);
  const float at_target = scale * expm1f(logprob);  // keeps its digits when p is near 1
  each_group(args.logits, row, [&](int col, Group g) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      g.x[i] = col + i == target ? at_target : softmax(g.x[i]) * factor;
    write_group(args.grad, row, col, g);
  });
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, Launch on) {
  const Dtype dtype = args.logits.dtype;
  const auto kernel = dtype == Dtype::f32   ? cross_entropy_kernel<Dtype::f32>
                      : dtype == Dtype::f16 ? cross_entropy_kernel<Dtype::f16>
                                            : cross_entropy_kernel<Dtype::bf16>;
  launch(kernel, args.logits.rows, threads_for(args.logits.cols / (2 * kChunk)), on, args);
}

}  // namespace normfast::cuda

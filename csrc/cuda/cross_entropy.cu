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

__device__ float capped(float x, float cap) {
  return cap && x != -INFINITY ? cap * tanhf(x / cap) : x;
}

// As each_group, on the capped logits.
template <class Visit>
__device__ void each_capped_group(const Matrix& m, int64_t row, float cap, Visit visit) {
  each_group(m, row, [&](int col, Group g) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) g.x[i] = capped(g.x[i], cap);
    visit(col, g);
  });
}

// A NaN or a +inf in the row, or nothing but -inf, ends as a NaN loss, as it does in torch.
__device__ Normalizer normalize(const Matrix& logits, int64_t row, double temperature, float cap) {
  Softmax softmax(-FLT_MAX, temperature);
  float sum = 0;
  const auto raise = [&](float top) {
    const float before = softmax.max;
    softmax.max = fmaxf(before, top);
    sum *= softmax(before);
  };
  each_capped_group(logits, row, cap, [&](int, const Group& g) {
    raise(group_max(g));
    sum += softmax.sum(g);
  });
  raise(block_reduce(softmax.max, Max{}));
  return {softmax.max, logf(block_reduce(sum, Sum{}))};
}

__device__ void write_zeros(const Matrix& m, int64_t row) {
  for (int col = first_column(m, row); col < m.cols; col += blockDim.x * kGroup) {
    write_group(m, row, col, {});
  }
}

// The dtype is a constant, so that no branch parts a pair of loads.
template <Dtype dtype>
__global__ void __launch_bounds__(kMaxThreads, 2) cross_entropy_kernel(CrossEntropyArgs args) {
  args.logits.dtype = args.grad.dtype = dtype;
  const int64_t row = blockIdx.x, target = args.targets[row];
  const bool live = target >= 0;
  const float logit = live ? read(args.logits, row, target) : 0;
  Normalizer n{};
  if (live)
    n = args.losses ? normalize(args.logits, row, args.temperature, 0) : args.normalizers[row];
  const float logprob = (double(logit) - n.max) / args.temperature - n.log_sum;
  if (args.losses && threadIdx.x == 0) args.normalizers[row] = n, args.losses[row] = 0 - logprob;
  if (!args.grad.data) return;

  __syncthreads();  // every thread has read the target's logit, which may now be overwritten
  if (!live || args.scales[row] == 0) return write_zeros(args.grad, row);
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

// Both passes with a cap, and with the entropy, which takes one more read of the logits.
template <Dtype dtype>
__global__ void __launch_bounds__(kMaxThreads) with_entropy_kernel(CrossEntropyArgs args) {
  args.logits.dtype = args.grad.dtype = dtype;
  const int64_t row = blockIdx.x, target = args.targets[row];
  const bool live = target >= 0;
  const float cap = args.softcap, logit = live ? capped(read(args.logits, row, target), cap) : 0;
  const Normalizer n = live ? normalize(args.logits, row, args.temperature, cap) : Normalizer{};
  const float inverse_temperature = positive_float(1 / args.temperature);
  // That of 0 is finite, so that p * log p is 0.
  const auto logprob = [&](float x) {
    return fmaxf((x - n.max) * inverse_temperature - n.log_sum, -1e4f);
  };
  float entropy = 0;
  if (live) {
    each_capped_group(args.logits, row, cap, [&](int, const Group& g) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) entropy -= expf(logprob(g.x[i])) * logprob(g.x[i]);
    });
    entropy = block_reduce(entropy, Sum{});
  }
  const float loss = n.log_sum - (double(logit) - n.max) / args.temperature;
  if (threadIdx.x == 0)
    args.losses[row] = loss, args.entropies[row] = loss == loss ? entropy : loss;
  if (!args.grad.data) return;

  __syncthreads();  // every thread has read the target's logit, which may now be overwritten
  const float of_loss = args.scales[row] * inverse_temperature;
  const float of_entropy = args.entropy_scales[row] * inverse_temperature;
  if (!live || (of_loss == 0 && of_entropy == 0)) return write_zeros(args.grad, row);
  const float inverse_cap = cap ? 1 / cap : 0, at_target = expm1f(-loss);
  each_capped_group(args.logits, row, cap, [&](int col, Group g) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float own = logprob(g.x[i]), p = expf(own), t = fmaxf(g.x[i], -FLT_MAX) * inverse_cap;
      const float excess = col + i == target ? at_target : p;
      g.x[i] = (of_loss * excess - of_entropy * p * (own + entropy)) * fmaxf(1 - t * t, 0);
    }
    write_group(args.grad, row, col, g);
  });
}

template <Dtype dtype>
auto kernel_for(const CrossEntropyArgs& args) {
  return args.entropies ? with_entropy_kernel<dtype> : cross_entropy_kernel<dtype>;
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, Launch on) {
  const Dtype dtype = args.logits.dtype;
  const auto kernel = dtype == Dtype::f32   ? kernel_for<Dtype::f32>(args)
                      : dtype == Dtype::f16 ? kernel_for<Dtype::f16>(args)
                                            : kernel_for<Dtype::bf16>(args);
  launch(kernel, args.logits.rows, threads_for(args.logits.cols / (2 * kChunk)), on, args);
}

}  // namespace normfast::cuda

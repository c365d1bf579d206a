#include "cuda/ranking.cuh"

namespace normfast::cuda {
namespace {

constexpr int kWarps = 4, kEach = 6;  // a warp has this many chunks in flight

// A result under 2^-126 becomes 0, which a sum of at least 1 cannot show.
__device__ float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// At large batches this pass is bound by its instructions. So the grid gives the row with no
// division, and `kAligned` says that every group is one aligned vector or lies past the row's end.
template <Dtype dtype, bool kAligned>
__global__ void summarize_kernel(Matrix logits, BatchFilters filters, Chunk* chunks) {
  logits.dtype = dtype;
  if (kAligned) logits.col_stride = 1;
  const int64_t row = blockIdx.x;
  const int cols = int(logits.cols), count = chunks_in(cols);
  const float quotient = __fdividef(float(kLog2e), float(filters[row].temperature));
  const float scale = fminf(fmaxf(quotient, FLT_MIN), FLT_MAX);
#pragma unroll 1
  for (int tile = blockIdx.y; tile * kWarps * kEach < count; tile += gridDim.y) {
    const int first = (tile * kWarps + warp()) * kEach;
    Group groups[kEach];
#pragma unroll
    for (int c = 0; c < kEach; ++c) {  // past the end it reads the last group, and drops it below
      const int col = (first + c) * kChunk + lane() * kGroup;
      groups[c] = kAligned ? read_vector(logits, row, col < cols ? col : cols - kGroup)
                           : read_group(logits, row, col);
    }
    Chunk own{};  // lane c writes chunk c
#pragma unroll
    for (int c = 0; c < kEach; ++c) {
      const bool exists = (first + c) * kChunk + lane() * kGroup < cols;
      float top = groups[c].x[0], sum = 0;
#pragma unroll
      for (int i = 1; i < kGroup; ++i) top = fmaxf(top, groups[c].x[i]);
      top = warp_reduce(exists ? top : -INFINITY, [](float a, float b) { return fmaxf(a, b); });
      const float shift = fmaxf(top, -FLT_MAX);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sum += fast_exp2((groups[c].x[i] - shift) * scale);
      sum = warp_reduce(exists ? sum : 0, Sum{});
      if (lane() == c) own.max = top, own.sum = sum;
    }
    if (own.sum != own.sum) own.max = INFINITY;  // a NaN spoils a row just as that does
    if (lane() < kEach && first + lane() < count) chunks[row * count + first + lane()] = own;
  }
}

template <Dtype dtype>
auto kernel_for(const Matrix& m) {
  const int64_t row_bytes = m.row_stride * size_of(dtype);
  const bool is_aligned = m.col_stride == 1 && m.cols % kGroup == 0 &&
                          (uintptr_t(m.data) | uintptr_t(row_bytes)) % sizeof(uint4) == 0;
  return is_aligned ? summarize_kernel<dtype, true> : summarize_kernel<dtype, false>;
}

}  // namespace

int64_t workspace_bytes(int64_t rows, int64_t vocab, int64_t offers) {
  return chunk_bytes(rows, vocab) + rows * (sizeof(Cutoff) + offers * sizeof(Candidate));
}

Chunk* summarize(const Matrix& logits, const BatchFilters& filters, Launch on) {
  auto* chunks = static_cast<Chunk*>(on.workspace);
  const auto kernel = logits.dtype == Dtype::f32   ? kernel_for<Dtype::f32>(logits)
                      : logits.dtype == Dtype::f16 ? kernel_for<Dtype::f16>(logits)
                                                   : kernel_for<Dtype::bf16>(logits);
  const int across = (chunks_in(logits.cols) + kWarps * kEach - 1) / (kWarps * kEach);
  launch(kernel, {logits.rows, std::min(across, Grid::kMostAcross)}, kWarps * kWarp, on, logits,
         filters, chunks);
  return chunks;
}

}  // namespace normfast::cuda

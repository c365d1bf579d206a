// Launches, and reductions over a warp or a block.
//
// These use nothing but shuffles and barriers, so the tests can run them on the host. They add in a
// fixed order, with no atomics, so results repeat. Every thread must call them, and gets the
// result.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/kernels.h"

namespace normfast::cuda {

constexpr int kWarp = 32, kMaxThreads = 512, kMaxWarps = kMaxThreads / kWarp;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp() { return threadIdx.x / kWarp; }
__device__ inline int warps() { return blockDim.x / kWarp; }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

template <class T, class Op>
__device__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int offset = kWarp / 2; offset; offset /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

template <class T, class Op>
__device__ T block_reduce(T value, Op op) {
  __shared__ T partial[kMaxWarps];
  value = warp_reduce(value, op);
  __syncthreads();  // the last reduction has been read
  if (lane() == 0) partial[warp()] = value;
  __syncthreads();
  value = partial[0];
  for (int w = 1; w < warps(); ++w) value = op(value, partial[w]);
  return value;
}

constexpr int kBinBits = 4, kBins = 1 << kBinBits;

// Sums every thread's bins. The result is in shared memory, and stands until the next call.
// Partners swap halves of their bins, so a warp spends 16 shuffles and not 80.
template <class T>
__device__ const T* block_histogram(T (&bins)[kBins]) {
  __shared__ T partial[kMaxWarps][kBins], totals[kBins];
#pragma unroll
  for (int level = 1; level <= kBinBits; ++level) {
    const int half = kBins >> level;
    const bool upper = lane() & half;
#pragma unroll
    for (int i = 0; i < kBins / 2; ++i) {
      if (i >= half) continue;
      const T low = bins[i], high = bins[i + half];
      bins[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, half);
    }
  }
  bins[0] += __shfl_xor_sync(kAllLanes, bins[0], kBins);
  if (lane() < kBins) partial[warp()][lane()] = bins[0];
  __syncthreads();
  if (threadIdx.x < kBins) {
    T total = 0;
    for (int w = 0; w < warps(); ++w) total += partial[w][threadIdx.x];
    totals[threadIdx.x] = total;
  }
  __syncthreads();
  return totals;
}

// Threads for a block that has this many warps' worth of work.
inline int threads_for(int64_t warps) {
  return kWarp * int(std::clamp<int64_t>(warps, 1, kMaxWarps));
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Grid {
  static constexpr int kMostAcross = 65535;

  int64_t blocks;
  int across;

  Grid(int64_t blocks, int across = 1) : blocks(blocks), across(across) {}
};

template <class... Args>
void launch(void (*kernel)(Args...), Grid grid, int threads, Launch on, Args... args) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX)
    throw std::length_error("too many rows for one launch: split the batch");
  void* addresses[] = {&args...};
  check(cudaSetDevice(on.device));
  check(cudaLaunchKernel(kernel, dim3(unsigned(grid.blocks), grid.across), dim3(threads), addresses,
                         0, static_cast<cudaStream_t>(on.stream)));
}

}  // namespace normfast::cuda

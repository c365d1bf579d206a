// Just enough of CUDA to run csrc/cuda's own source on the host.
//
// Blocks run one after another, and a block's threads are fibers that give way at each barrier or
// shuffle. A warp runs as far ahead of the others as it can, and alternate blocks start from the
// last thread, so a missing barrier reads stale data. A barrier that some threads skip is an error.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <utility>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  explicit dim3(unsigned x = 0, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {

enum class State { at_shuffle, at_barrier, done };

struct Fiber {
  jmp_buf context;
  State state;
  int shuffles;
  uint64_t sent[2];  // by turns, since a lane may reach its next shuffle before all have read
};

inline Fiber fibers[1024];
inline unsigned started = 0;
inline jmp_buf scheduler;
inline std::function<void()> body;

// _setjmp, because swapcontext makes a system call each time.
__attribute__((noinline)) inline void give_way(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].context)) _longjmp(scheduler, 1);
}

inline void live() {
  for (;; body()) give_way(State::done);
}

__attribute__((noinline)) inline void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (thread < started) _longjmp(fibers[thread].context, 1);
  constexpr size_t kStack = 64 << 10;
  ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack = {new char[kStack], 0, kStack};
  makecontext(&fresh, live, 0);
  ++started;
  setcontext(&fresh);
}

// Runs the 32 threads from `first` until all stop at a barrier or the end, and says which.
inline State run_warp(unsigned first, bool backwards) {
  for (;;) {
    int shuffling = 0, waiting = 0;
    for (unsigned i = 0; i < 32; ++i) {
      const unsigned thread = first + (backwards ? 31 - i : i);
      resume(thread);
      shuffling += fibers[thread].state == State::at_shuffle;
      waiting += fibers[thread].state == State::at_barrier;
    }
    if (shuffling == 32) continue;
    if (shuffling || waiting % 32) {
      started = 0;
      throw std::logic_error("a warp's lanes parted at a shuffle or a barrier");
    }
    return waiting ? State::at_barrier : State::done;
  }
}

inline void run_block(bool backwards) {
  while (started < blockDim.x) resume(started);
  for (unsigned i = 0; i < blockDim.x; ++i) fibers[i].shuffles = 0;
  for (const unsigned warps = blockDim.x / 32;;) {
    unsigned waiting = 0;
    for (unsigned w = 0; w < warps; ++w) {
      waiting += run_warp(32 * (backwards ? warps - 1 - w : w), backwards) == State::at_barrier;
    }
    if (waiting == 0) return;
    if (waiting < warps) {
      started = 0;
      throw std::logic_error("some warps skipped a barrier");
    }
  }
}

// Sends a value to the warp, and returns a function from a lane to the value that it sent.
template <class T>
auto exchange(T value) {
  const int turn = fibers[threadIdx.x].shuffles++ % 2;
  std::memcpy(&fibers[threadIdx.x].sent[turn], &value, sizeof value);
  give_way(State::at_shuffle);
  return [turn](unsigned lane) {
    T sent;
    std::memcpy(&sent, &fibers[threadIdx.x / 32 * 32 + lane].sent[turn], sizeof sent);
    return sent;
  };
}

template <class... Args, size_t... I>
void call(void (*kernel)(Args...), void** args, std::index_sequence<I...>) {
  kernel(*static_cast<Args*>(args[I])...);
}

}  // namespace host

inline void __syncthreads() { host::give_way(host::State::at_barrier); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int offset) {
  return host::exchange(value)(threadIdx.x % 32 ^ offset);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto vote_of = host::exchange(vote);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) votes |= unsigned{vote_of(lane)} << lane;
  return votes;
}

inline float __fdividef(float a, float b) { return a / b; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int atomicAdd(int* to, int x) { return std::exchange(*to, *to + x); }

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class... Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args...), dim3 grid, dim3 block, void** args, size_t,
                             cudaStream_t) {
  if (!grid.x || !block.x || block.x % 32 || block.x > 1024) return cudaErrorInvalidConfiguration;
  blockDim = block, gridDim = grid;
  host::body = [&] { host::call(kernel, args, std::index_sequence_for<Args...>{}); };
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) host::run_block(blockIdx.x % 2);
  }
  return cudaSuccess;
}

// One thread of a team that runs many kernels in a row, within one OpenMP region.
#pragma once

#include <array>
#include <atomic>
#include <new>
#include <thread>

#include "cpu/parallel.h"

namespace normfast::NORMFAST_ISA {

// Every worker of a team must make the same calls of `share`, `barrier` and `common`.
class Worker {
 public:
  // Calls body(worker) on each thread. If one runs out of memory, they all stop.
  template <class Body>
  static void run(int threads, Body body) {
    Team team;
#pragma omp parallel num_threads(threads) if (threads > 1)
    try {
      Worker worker(team);
      body(worker);
    } catch (const std::bad_alloc&) {
      team.failed = true;
    }
    if (team.failed) throw std::bad_alloc();
  }

  // All the threads, or one if there are few multiplications. A team of any other size would make
  // libgomp stop and restart its pool.
  static int worth(int threads, int64_t multiplications) {
    return multiplications >> 15 ? threads : 1;
  }

  int team_size() const { return size_; }

  // Calls body(first, last) for runs that cover each i below `count` once, on some worker, and does
  // not wait for the others. A worker takes its share of what is left, up to `most`.
  template <class Body>
  void share_runs(int64_t count, Body body, int64_t most = INT64_MAX) {
    const int64_t start = issued_, end = issued_ += count;
    for (int64_t first = team_.taken.load(std::memory_order_relaxed); first < end;) {
      const int64_t last = first + std::min(most, ceil_div(end - first, size_));
      if (!team_.taken.compare_exchange_weak(first, last, std::memory_order_relaxed)) continue;
      body(first - start, last - start), first = last;
    }
  }

  // The same, with a call of body(i) for each.
  template <class Body>
  void share(int64_t count, Body body, int64_t most = INT64_MAX) {
    const auto each = [&](int64_t first, int64_t last) {
      while (first < last) body(first++);
    };
    share_runs(count, each, most);
  }

  // A step has hundreds of these. OpenMP's own makes a system call each time.
  void barrier() {
    constexpr int kSpins = 1 << 10;  // after these, the awaited thread may need this core
    const int64_t all = arrivals_ += size_;
    team_.arrived.fetch_add(1, std::memory_order_acq_rel);
    for (int64_t spins = 0; team_.arrived.load(std::memory_order_acquire) < all; ++spins) {
      if (team_.failed) throw std::bad_alloc();
      spins < kSpins ? pause() : std::this_thread::yield();
    }
  }

  // Uninitialised memory of this worker's, which lasts until it next asks for that Slot.
  template <class T, int Slot = 0>
  T* scratch(int64_t count) {
    return std::get<Slot>(scratch_).template reserve<T>(count);
  }

  // The same for the whole team, once all have finished with what it last held.
  template <class T>
  T* common(int64_t count) {
    barrier();
    share(1, [&](int64_t) { team_.common.reserve<T>(count); });
    barrier();
    return team_.common.reserve<T>(count);
  }

 private:
  class Arena {
   public:
    template <class T>
    T* reserve(int64_t count) {
      const int64_t bytes = count * sizeof(T);
      if (bytes > size_) buffer_ = Buffer<char>(bytes), size_ = bytes;
      return reinterpret_cast<T*>(buffer_.data());
    }

   private:
    Buffer<char> buffer_{0};
    int64_t size_ = 0;
  };

  // The counters only grow, so no one has to reset them.
  struct Team {
    alignas(64) std::atomic<int64_t> taken{0};
    alignas(64) std::atomic<int64_t> arrived{0};
    alignas(64) std::atomic<bool> failed{false};
    Arena common;
  };

  explicit Worker(Team& team) : team_(team) {
#ifdef _OPENMP
    size_ = omp_get_num_threads();
#endif
  }

  static void pause() {
#ifdef __SSE2__
    _mm_pause();
#endif
  }

  Team& team_;
  int size_ = 1;
  int64_t issued_ = 0, arrivals_ = 0;
  std::array<Arena, 3> scratch_;
};

}  // namespace normfast::NORMFAST_ISA

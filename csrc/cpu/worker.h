// One thread of a team that runs many kernels in a row, within one OpenMP region.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <new>
#include <thread>
#include <utility>

#include "cpu/parallel.h"

namespace normfast::NORMFAST_ISA {

// Every worker of a team must make the same calls of `share`, `barrier` and `common`.
//
// A barrier waits for the work that was shared out, and not for the workers. So a thread that has
// no core holds no one up, unless it lost the core in the middle of a task. When it runs again it
// passes the stages that it missed, and finds nothing left in them. For that reason a worker may
// touch the team's data only inside a task.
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
      body(first - start, last - start);
      unreported_ += last - first, first = last;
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

  // Returns once every task that has been shared out is finished. A step has hundreds of these.
  void barrier() {
    if (unreported_) {
      team_.finished.fetch_add(std::exchange(unreported_, 0), std::memory_order_release);
    }
    if (is_finished()) return;
    // Most waits take microseconds. After a longer one, the awaited thread may need this core. A
    // yield would hand it to any other process for a whole time slice, and a sleep does not.
    constexpr std::chrono::nanoseconds kSpin{500'000}, kLongestSleep{1'000'000};
    for (const auto start = Clock::now(); !is_finished();) {
      if (team_.failed) throw std::bad_alloc();
      const std::chrono::nanoseconds waited = Clock::now() - start;
      waited < kSpin ? pause() : std::this_thread::sleep_for(std::min(waited / 2, kLongestSleep));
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
    share(1, [&](int64_t) { team_.common = team_.arena.reserve<T>(count); });
    barrier();
    return static_cast<T*>(team_.common.load());
  }

 private:
  using Clock = std::chrono::steady_clock;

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
    alignas(64) std::atomic<int64_t> finished{0};
    alignas(64) std::atomic<bool> failed{false};
    std::atomic<void*> common{nullptr};
    Arena arena;
  };

  explicit Worker(Team& team) : team_(team) {
#ifdef _OPENMP
    size_ = omp_get_num_threads();
#endif
  }

  bool is_finished() const { return team_.finished.load(std::memory_order_acquire) >= issued_; }

  static void pause() {
#ifdef __SSE2__
    _mm_pause();
#endif
  }

  Team& team_;
  int size_ = 1;
  int64_t issued_ = 0, unreported_ = 0;  // tasks: all so far, and its own since the last barrier
  std::array<Arena, 3> scratch_;
};

}  // namespace normfast::NORMFAST_ISA

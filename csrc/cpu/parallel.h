// Threads, on the OpenMP runtime that torch has loaded, and their scratch memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/simd.h"

namespace normfast::NORMFAST_ISA {

// Uninitialised and aligned to a cache line. Pages that are never touched cost nothing.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size)
      : storage_(new char[size * sizeof(T) + 63]),
        data_(reinterpret_cast<T*>((uintptr_t(storage_.get()) + 63) & ~uintptr_t{63})) {}

  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  std::unique_ptr<char[]> storage_;
  T* data_;
};

// Holds the lowest row that any thread reports.
class FirstBadRow {
 public:
  void report(int64_t row) {
#pragma omp critical(normfast_bad_row)
    if (row_ < 0 || row < row_) row_ = row;
  }
  int64_t get() const { return row_; }

 private:
  int64_t row_ = -1;
};

// Calls body(worker, row) for every row, where `worker` is the thread's own result of make().
// Workers are made up front, because a failed allocation cannot be thrown out of a thread.
// `cost` is the number of elements in a row. A thread starts on the rows that torch's ops give it,
// which may be in its cache still, and then helps the others.
template <class Make, class Body>
void for_each_row(int64_t rows, int64_t cost, int threads, Make make, Body body) {
  constexpr int64_t kWorthAThread = 1 << 14;
  // All the threads or one: a team of any other size makes libgomp stop and restart its pool.
  if (rows < 2 || rows * cost < 2 * kWorthAThread) threads = 1;
  std::vector<decltype(make())> workers;
  for (int i = 0; i < std::min<int64_t>(threads, rows); ++i) workers.push_back(make());
  const int64_t grain = std::max<int64_t>(1, kWorthAThread / std::max<int64_t>(cost, 1));
  struct alignas(64) Share {
    int64_t next, end;
  };
  std::vector<Share> shares;
  for (int64_t i = 0, n = workers.size(); i < n; ++i) {
    shares.push_back({ceil_div(rows * i, n), ceil_div(rows * (i + 1), n)});
  }
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
#ifdef _OPENMP
    const size_t thread = omp_get_thread_num();
#else
    const size_t thread = 0;
#endif
    for (size_t i = 0; thread < shares.size() && i < shares.size();) {
      Share& share = shares[(thread + i) % shares.size()];
      const int64_t first = __atomic_fetch_add(&share.next, grain, __ATOMIC_RELAXED);
      i += first >= share.end;
      for (int64_t row = first; row < std::min(share.end, first + grain); ++row) {
        body(workers[thread], row);
      }
    }
  }
}

}  // namespace normfast::NORMFAST_ISA

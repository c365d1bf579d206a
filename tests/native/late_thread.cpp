// One thread of a team gets no time until the others have been through every stage.
#include <unistd.h>

#include <cstdio>

#include "cpu/worker.h"

using normfast::baseline::Worker;

int main() {
  constexpr int kStages = 200, kTasks = 37;
  alarm(10);  // a team that waits for the late thread never ends
  std::atomic<bool> others_are_through{false};
  std::vector<int64_t> values(kTasks, 1);
  Worker::run(4, [&](Worker& worker) {
    while (omp_get_thread_num() == 1 && !others_are_through) usleep(1000);
    for (int stage = 0; stage < kStages; ++stage) {
      // Each task reads what another wrote, in memory that keeps growing.
      int64_t* sums = worker.common<int64_t>(kTasks + 100 * stage);
      worker.share(kTasks, [&](int64_t i) { sums[i] = values[(i + 1) % kTasks] + 1; });
      worker.barrier();
      worker.share(kTasks, [&](int64_t i) { values[i] = sums[(i + 5) % kTasks]; });
      worker.barrier();
    }
    others_are_through = true;
  });
  for (int64_t value : values) std::printf("%d ", int(value));
}

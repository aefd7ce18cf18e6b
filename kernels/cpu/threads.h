// Runs numbered tasks on several threads.
#pragma once

#include <functional>

namespace gpuopt::cpu {

// The processors that this process may use, or OMP_NUM_THREADS.
int default_threads();

// While one exists, this thread's tasks go to another library's pool, whose workers ours would only
// spin against. `schedule` has the pool call a function, at any later time.
class BorrowedPool {
 public:
  explicit BorrowedPool(std::function<void(std::function<void()>)> schedule);
  ~BorrowedPool();

  const std::function<void(std::function<void()>)> schedule;
};

// Calls `task` once for each index below `count`. It must not throw.
void parallel_for(int count, int threads, const std::function<void(int)>& task);

}  // namespace gpuopt::cpu

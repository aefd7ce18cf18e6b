#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace gpuopt::cpu {

#ifdef _OPENMP
namespace {
// OpenMP shares torch's workers, which would otherwise spin against ours. But libgomp waits
// forever for them in a forked child.
bool in_forked_child = false;
[[maybe_unused]] const int fork_hook =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
}  // namespace

int default_threads() { return omp_get_max_threads(); }
#else
int default_threads() { return std::max(1u, std::thread::hardware_concurrency()); }
#endif

namespace {

thread_local const BorrowedPool* borrowed = nullptr;

// The pool may be busy, even with this very call. So it waits only for tasks that have begun.
void run_on(const BorrowedPool& pool, int count, int threads,
            const std::function<void(int)>& task) {
  struct Progress {
    std::atomic<int> next{0}, done{0};
  };
  const auto work = [progress = std::make_shared<Progress>(), count, &task] {
    for (int i; (i = progress->next++) < count; ++progress->done) task(i);
    return progress;
  };
  for (int k = 1; k < std::min(threads, count); ++k) pool.schedule(work);
  for (const auto progress = work(); progress->done < count;) std::this_thread::yield();
}

}  // namespace

BorrowedPool::BorrowedPool(std::function<void(std::function<void()>)> schedule)
    : schedule(std::move(schedule)) {
  borrowed = this;
}

BorrowedPool::~BorrowedPool() { borrowed = nullptr; }

void parallel_for(int count, int threads, const std::function<void(int)>& task) {
  std::atomic<int> next{0};
  const auto work = [&] {
    for (int i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i);
  };
  if (count <= 1 || threads <= 1) return work();
  if (borrowed) return run_on(*borrowed, count, threads, task);
#ifdef _OPENMP
  if (!in_forked_child) {
    // The whole team, even for few tasks: libgomp ends the workers that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
    work();
    return;
  }
#endif
  std::vector<std::thread> helpers;
  try {
    while (int(helpers.size()) + 1 < std::min(threads, count)) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The step has begun, so it finishes on the threads that it has.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace gpuopt::cpu

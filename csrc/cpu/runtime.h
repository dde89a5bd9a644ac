// Threads, borrowed from torch, and each thread's scratch memory.
#pragma once

#include <atomic>

#include "cpu/vec.h"

namespace minbert {

// Calls work(context) once on each of up to `limit` of torch's threads.
void run_on_threads(int64_t limit, void (*work)(void*), void* context);

// This thread's buffer, with at least `vectors` in it. The next call may move it.
Vec* scratch(int64_t vectors);

template <class Work>
void run_on_threads(int64_t limit, Work work) {
  run_on_threads(limit, [](void* context) { (*static_cast<Work*>(context))(); }, &work);
}

// Calls body(task) for each task in [0, tasks). Threads take `grain` tasks at a time as they come
// free, since sequences differ in length; no result depends on which thread ran a task.
template <class Body>
void parallel_for(int64_t tasks, int64_t grain, Body body) {
  std::atomic<int64_t> next{0};
  run_on_threads(ceil_div(tasks, grain), [&] {
    for (int64_t first; (first = next.fetch_add(grain, std::memory_order_relaxed)) < tasks;) {
      for (int64_t task = first; task < std::min(first + grain, tasks); ++task) body(task);
    }
  });
}

// Calls body(task, the task that this thread will take next), so that it can prefetch for that one.
// After a thread's last task, the next is `tasks` or more.
template <class Body>
void parallel_for_with_next(int64_t tasks, Body body) {
  std::atomic<int64_t> unclaimed{0};
  run_on_threads(tasks, [&] {
    for (int64_t task = unclaimed++, next; task < tasks; task = next) {
      body(task, next = unclaimed++);
    }
  });
}

// A [count, width] matrix, cut into chunks of rows. A backward pass sums its parameter gradients
// over each chunk, and Python adds the chunks up.
struct Rows {
  int64_t count;
  int64_t width;
  int64_t chunk_rows;

  // Calls body(chunk, first row, end row) in parallel.
  template <class Body>
  void for_each_chunk(Body body) const {
    parallel_for(ceil_div(count, chunk_rows), 1, [&](int64_t chunk) {
      body(chunk, chunk * chunk_rows, std::min(count, (chunk + 1) * chunk_rows));
    });
  }
};

}  // namespace minbert

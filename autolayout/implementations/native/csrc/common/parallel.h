// Run tasks on torch's own thread pool.
#pragma once

#include "vector.h"

#define MOST_THREADS 256

// One piece of work. `worker` is below the number of threads, and no two tasks with the same one run at once, so it
// can index scratch memory. Which worker gets which task varies from call to call.
typedef void Task(const void *arguments, i64 task, i64 worker);

// Run `body` for each task from 0 to `count`, on up to `threads` threads, and return when all are done.
void parallel(i64 threads, i64 count, Task *body, const void *arguments);

// The second argument of every kernel that Python calls directly.
typedef struct {
  float *memory;  // aligned to 64 bytes
  i64 size;       // in floats
  i64 needed;     // zero, until the kernel sets it. If it exceeds `size`, the kernel did nothing.
  i64 threads;
} Workspace;

// Return whether the workspace holds this many floats. If it does not, the kernel must return at once.
INLINE int reserve(Workspace *workspace, i64 floats) {
  workspace->needed = floats;
  return floats <= workspace->size;
}

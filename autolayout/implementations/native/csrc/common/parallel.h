// Run tasks on torch's own thread pool.
#pragma once

#include "vector.h"

#define MOST_THREADS 256

// One piece of work. `worker` is below the number of threads, and no two tasks with the same one run at once, so it
// can index scratch memory. Which worker gets which task varies from call to call.
typedef void Task(const void *arguments, i64 task, i64 worker);

// Run `body` for each task from 0 to `count`, on up to `threads` threads, and return when all are done.
void parallel(i64 threads, i64 count, Task *body, const void *arguments);

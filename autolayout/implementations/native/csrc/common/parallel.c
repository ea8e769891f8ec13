// Spread tasks over torch's thread pool, without linking against torch.
//
// Contract: Python passes the address of torch_parallel_for once, after loading this library. Until then, and with
// one thread, tasks run on the calling thread. Each worker starts on its own contiguous share, so that consecutive
// layers find their data in the same core's cache, and then helps with the shares of slower workers.
#include "parallel.h"

typedef void Range(i64 begin, i64 end, void *context);
typedef int32_t ParallelFor(i64 begin, i64 end, i64 grain, Range *function, void *context);

static ParallelFor *torch_parallel_for;

EXPORT void al_use_thread_pool(ParallelFor *function) { torch_parallel_for = function; }

EXPORT i64 al_lanes(void) { return LANES; }

typedef struct {
  _Alignas(64) i64 next;  // a cache line each
  i64 end;
} Share;

typedef struct {
  Task *body;
  const void *arguments;
  i64 workers;
  Share *shares;
} Schedule;

static void work(i64 worker, i64 end, void *context) {
  (void)end;  // whoever is given several workers' indices takes their shares anyway
  const Schedule *job = context;
  for (i64 turn = 0; turn < job->workers; turn++) {
    Share *share = &job->shares[(worker + turn) % job->workers];
    while (__atomic_load_n(&share->next, __ATOMIC_RELAXED) < share->end) {
      i64 task = __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED);
      if (task < share->end) job->body(job->arguments, task, worker);
    }
  }
}

void parallel(i64 threads, i64 count, Task *body, const void *arguments) {
  i64 workers = smaller(smaller(threads, count), MOST_THREADS);
  if (workers < 2 || !torch_parallel_for) {
    for (i64 task = 0; task < count; task++) body(arguments, task, 0);
    return;
  }
  Share shares[MOST_THREADS];
  for (i64 worker = 0; worker < workers; worker++) {
    shares[worker].next = count * worker / workers;
    shares[worker].end = count * (worker + 1) / workers;
  }
  Schedule job = {body, arguments, workers, shares};
  // If torch reports a failure, whatever is left runs here.
  if (torch_parallel_for(0, workers, 1, work, &job)) work(0, workers, &job);
}

EXPORT_SIZE(Workspace);

// A channel shuffle of two groups: the channels of `in` and of `second` take turns in `out`.
//
// Contract: `in` and `second` have `channels` channels each, at least LANES.
#include "call.h"

#define TASK_PIXELS 32

typedef struct {
  i64 pixels, channels;
} Interleave;

static void interleave(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Interleave *s = ((const Job *)context)->arguments;
  i64 tasks = divide_up(s->pixels, TASK_PIXELS), image = task / tasks, first = task % tasks * TASK_PIXELS;
  for (i64 pixel = first; pixel < smaller(first + TASK_PIXELS, s->pixels); pixel++) {
    const float *even = pixel_at(call->in, image, pixel), *odd = pixel_at(call->second, image, pixel);
    float *out = pixel_at(call->out, image, pixel);
    for (i64 done = 0, channels = s->channels; done < channels; done += LANES) {
      i64 c = smaller(done, channels - LANES);
      vec a = load(even + c), b = load(odd + c);
      store(out + 2 * c, zip_low(a, b));
      store(out + 2 * c + LANES, zip_high(a, b));
    }
  }
}

EXPORT void al_interleave(const Call *call, const Interleave *s) {
  i64 threads = threads_for(call, call->images * s->pixels * s->channels * 2);
  run_tasks(call, s, threads, call->images * divide_up(s->pixels, TASK_PIXELS), interleave);
}

EXPORT_SIZE(Interleave);

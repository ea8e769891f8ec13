// LayerNorm over the channels of each pixel: out = (in - mean) / sqrt(variance + eps) * gain + offset.
//
// A second pass takes the variance, and corrects the mean's rounding error. So a large mean costs no precision, and
// equal values give exactly the offset.
// Contract: at least LANES channels. A variance that is not finite sets `not_finite`.
#include <math.h>

#include "call.h"

#define TASK_FLOATS 4096

typedef struct {
  i64 pixels, channels;
  double eps;
  const float *gain, *offset;
} LayerNorm;

static void normalize(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const LayerNorm *n = ((const Job *)context)->arguments;
  const i64 channels = n->channels, last = channels - LANES, size = divide_up(TASK_FLOATS, channels);
  i64 tasks = divide_up(n->pixels, size), image = task / tasks, first = task % tasks * size;
  // The last vector overlaps the one before it. Only its new lanes count.
  mask is_new;
  for (int lane = 0; lane < LANES; lane++) is_new[lane] = last + lane >= divide_up(last, LANES) * LANES ? -1 : 0;
  for (i64 pixel = first; pixel < smaller(first + size, n->pixels); pixel++) {
    const float *in = pixel_at(call->in, image, pixel);
    float *out = pixel_at(call->out, image, pixel);
    vec sum = choose(is_new, load(in + last), splat(0.0f));
    for (i64 c = 0; c < last; c += LANES) sum += load(in + c);
    vec mean = splat(sum_lanes(sum) / (float)channels), tail = choose(is_new, load(in + last) - mean, splat(0.0f));
    vec distances = tail, squares = tail * tail;
    for (i64 c = 0; c < last; c += LANES) {
      vec x = load(in + c) - mean;
      distances += x, squares += x * x;
    }
    float error = sum_lanes(distances) / (float)channels,
          variance = sum_lanes(squares) / (float)channels - error * error;
    if (!isfinite(variance)) __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
    vec inverse = splat(1.0f / sqrtf((variance < 0 ? 0 : variance) + (float)n->eps));
    for (i64 done = 0; done < channels; done += LANES) {
      i64 c = smaller(done, last);
      store(out + c, (load(in + c) - mean - error) * inverse * load(n->gain + c) + load(n->offset + c));
    }
  }
}

EXPORT void al_layer_norm(const Call *call, const LayerNorm *n) {
  i64 threads = threads_for(call, call->images * n->pixels * n->channels);
  run_tasks(call, n, threads, call->images * divide_up(n->pixels, divide_up(TASK_FLOATS, n->channels)), normalize);
}

EXPORT_SIZE(LayerNorm);

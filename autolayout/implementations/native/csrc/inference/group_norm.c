// The statistics of GroupNorm and InstanceNorm, as a scale and a shift for each image and channel.
//
// al_moments finds each channel's mean and squared deviation over each chunk of pixels. al_group_scale combines them
// in double precision. Both stay accurate when the mean is large beside the spread. elementwise.c applies the result.
#include <math.h>

#include "call.h"

typedef struct {
  i64 pixels, channels, chunk;  // `chunk` pixels at a time
  i64 groups;
  double eps;
  const float *gain, *offset;
} GroupNorm;

INLINE void moments_of(i64 lanes, const float *in, i64 pixel_stride, i64 count, float *mean, float *deviation) {
  // Sums of the distances from the median of three pixels. That is near the mean on the scale of the spread, even if
  // one of them is an outlier, as the corner of a padded image can be.
  vec a = load_first(in, lanes), b = load_first(in + count / 3 * pixel_stride, lanes);
  vec c = load_first(in + count * 5 / 7 * pixel_stride, lanes);
  vec origin = at_least(at_most(a, b), at_most(at_least(a, b), c)), sums[4] = {0}, squares[4] = {0};
  i64 pixel = 0;
  for (; pixel + 4 <= count; pixel += 4) {
    UNROLL for (int i = 0; i < 4; i++) {
      vec x = load_first(in + (pixel + i) * pixel_stride, lanes) - origin;
      sums[i] += x, squares[i] += x * x;
    }
  }
  for (; pixel < count; pixel++) {
    vec x = load_first(in + pixel * pixel_stride, lanes) - origin;
    sums[0] += x, squares[0] += x * x;
  }
  vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]), shift = sum / (float)count;
  store_first(mean, origin + shift, lanes);
  store_first(deviation, (squares[0] + squares[1]) + (squares[2] + squares[3]) - sum * shift, lanes);
}

static void measure_chunk(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const GroupNorm *g = ((const Job *)context)->arguments;
  i64 chunks = divide_up(g->pixels, g->chunk), image = task / chunks, chunk = task % chunks;
  i64 count = smaller(g->chunk, g->pixels - chunk * g->chunk);
  const float *in = pixel_at(call->in, image, chunk * g->chunk);
  float *mean = pixel_at(call->out, image, chunk), *deviation = mean + g->channels;
  if (g->channels < LANES) {
    moments_of(g->channels, in, call->in.pixel_stride, count, mean, deviation);
    return;
  }
  for (i64 v = 0; v * LANES < g->channels; v++) {
    i64 c = vector_start(v, g->channels);
    moments_of(LANES, in + c, call->in.pixel_stride, count, mean + c, deviation + c);
  }
}

// `out` has one pixel for each chunk: the means of the channels, then their sums of squared deviations.
EXPORT void al_moments(const Call *call, const GroupNorm *g) {
  i64 threads = threads_for(call, call->images * g->pixels * g->channels);
  run_tasks(call, g, threads, call->images * divide_up(g->pixels, g->chunk), measure_chunk);
}

static void scale_group(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const GroupNorm *g = ((const Job *)context)->arguments;
  i64 image = task / g->groups, size = g->channels / g->groups, first = task % g->groups * size;
  double origin = pixel_at(call->in, image, 0)[first], sum = 0, squares = 0;
  for (i64 chunk = 0; chunk * g->chunk < g->pixels; chunk++) {
    const float *mean = pixel_at(call->in, image, chunk), *deviation = mean + g->channels;
    double count = (double)smaller(g->chunk, g->pixels - chunk * g->chunk);
    for (i64 c = first; c < first + size; c++) {
      double distance = mean[c] - origin;
      sum += count * distance;
      squares += deviation[c] + count * distance * distance;
    }
  }
  double total = (double)(g->pixels * size), shift = sum / total, variance = squares / total - shift * shift;
  double inverse = 1 / sqrt((variance < 0 ? 0 : variance) + g->eps);
  float *scale = pixel_at(call->out, image, 0), *term = scale + g->channels;
  for (i64 c = first; c < first + size; c++) {
    scale[c] = (float)(g->gain[c] * inverse);
    term[c] = (float)(g->offset[c] - (origin + shift) * scale[c]);
  }
  // Squares can overflow here before they do in torch's own order of summing.
  if (!isfinite(variance)) __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
}

// `in` is what al_moments wrote. `out` has one pixel: the scales of the channels, then their shifts.
EXPORT void al_group_scale(const Call *call, const GroupNorm *g) {
  i64 threads = threads_for(call, call->images * divide_up(g->pixels, g->chunk) * g->channels * 4);
  run_tasks(call, g, threads, call->images * g->groups, scale_group);
}

EXPORT_SIZE(GroupNorm);

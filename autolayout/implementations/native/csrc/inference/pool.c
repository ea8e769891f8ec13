// The maximum or the average of windows that Python lists for each axis. That covers adaptive pooling too.
//
// Contract: no window is empty, and each lies inside the input. A NaN in a window gives NaN.
#include "call.h"

#define GROUP 4     // vectors of channels that are pooled side by side
#define LONGEST 32  // pixels that are added up in float. Such sums are then added in double precision

enum { AVERAGE, MAXIMUM };

typedef struct {
  i64 begin, end;
  i64 divisor;  // this axis's factor of what an average divides by
} Interval;

typedef struct {
  Extent in, out;
  i64 channels, reduction;
  i64 parts;                // a task takes one row of outputs, and one of `parts` shares of the channels
  const Interval *windows;  // those of the depth, then the height, then the width
} Pool;

INLINE void pool_vectors(const int reduction, const int is_long, i64 lanes, const Pool *p, const float *in,
                         i64 pixel_stride, Interval z, Interval y, Interval x, i64 first, float *out) {
  i64 c[GROUP], added = 0;
  vec total[GROUP];
  wide_vec long_total[GROUP] = {0};
  mask nan[GROUP];
  UNROLL for (int v = 0; v < GROUP; v++) {
    c[v] = vector_start(first + v, p->channels);
    total[v] = splat(reduction == MAXIMUM ? -__builtin_inff() : 0.0f);
    nan[v] = (mask){0};
  }
  for (i64 k = z.begin; k < z.end; k++) {
    for (i64 i = y.begin; i < y.end; i++) {
      const float *row = in + (k * p->in.height + i) * p->in.width * pixel_stride;
      for (i64 j = x.begin; j < x.end; j++) {
        UNROLL for (int v = 0; v < GROUP; v++) {
          vec value = in_register(load_first(row + j * pixel_stride + c[v], lanes));
          if (reduction == MAXIMUM) {
            total[v] = at_least(value, total[v]);
            nan[v] |= value != value;
          } else {
            total[v] += value;
          }
        }
        if (is_long && ++added % LONGEST == 0) {
          UNROLL for (int v = 0; v < GROUP; v++) long_total[v] += WIDEN(total[v]), total[v] = splat(0.0f);
        }
      }
    }
  }
  float divisor = (float)(z.divisor * y.divisor * x.divisor);
  UNROLL for (int v = 0; v < GROUP; v++) {
    if (is_long) total[v] = __builtin_convertvector(long_total[v] + WIDEN(total[v]), vec);
    vec result = reduction == AVERAGE ? total[v] / divisor : total[v];
    if (reduction == MAXIMUM) result = choose(nan[v], splat(__builtin_nanf("")), result);
    store_first(out + c[v], result, lanes);
  }
}

static void pool_row(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Pool *p = ((const Job *)context)->arguments;
  i64 rows = p->out.depth * p->out.height, part = task % p->parts, row = task / p->parts % rows;
  i64 image = task / p->parts / rows, vectors = divide_up(p->channels, LANES), groups = larger(1, vectors / GROUP);
  // The last share takes what is left over too, because the last vector may overlap the one before it.
  i64 begin = groups * part / p->parts * GROUP,
      end = part + 1 < p->parts ? groups * (part + 1) / p->parts * GROUP : vectors;
  Interval z = p->windows[row / p->out.height], y = p->windows[p->out.depth + row % p->out.height];
  const float *in = pixel_at(call->in, image, 0);
  for (i64 column = 0; column < p->out.width; column++) {
    Interval x = p->windows[p->out.depth + p->out.height + column];
    float *out = pixel_at(call->out, image, row * p->out.width + column);
    int is_long = (z.end - z.begin) * (y.end - y.begin) * (x.end - x.begin) > 2 * LONGEST;
    for (i64 first = begin; first < end; first += GROUP) {
#define POOL_LANES(lanes, ...) pool_vectors(__VA_ARGS__, lanes, p, in, call->in.pixel_stride, z, y, x, first, out)
#define POOL(...) (p->channels < LANES ? POOL_LANES(p->channels, __VA_ARGS__) : POOL_LANES(LANES, __VA_ARGS__))
      if (p->reduction == MAXIMUM) {
        POOL(MAXIMUM, 0);
      } else {
        is_long ? POOL(AVERAGE, 1) : POOL(AVERAGE, 0);
      }
    }
  }
}

EXPORT void al_pool(const Call *call, const Pool *p) {
  i64 threads = threads_for(call, call->images * pixels_in(p->in) * p->channels);
  run_tasks(call, p, threads, call->images * p->out.depth * p->out.height * p->parts, pool_row);
}

EXPORT_SIZE(Pool);
EXPORT_VALUE(AVERAGE);
EXPORT_VALUE(MAXIMUM);

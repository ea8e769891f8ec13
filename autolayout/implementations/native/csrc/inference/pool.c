// The maximum, average or Euclidean length of windows that Python lists for each axis. That covers adaptive and global
// pooling too, and reductions over the spatial axes.
//
// Contract: no window is empty, and each lies inside the input. A NaN in a window gives NaN.
#include "call.h"

#define GROUP 4      // vectors of channels that are pooled side by side
#define LONGEST 256  // pixels that are added up before the sum joins the total, which keeps rounding small

enum { AVERAGE, MAXIMUM, LENGTH };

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

INLINE void pool_vectors(const int reduction, i64 lanes, const Pool *p, const float *in, i64 pixel_stride, Interval z,
                         Interval y, Interval x, i64 first, float *out) {
  i64 c[GROUP];
  vec total[GROUP];
  mask nan[GROUP];
  UNROLL for (int v = 0; v < GROUP; v++) {
    c[v] = vector_start(first + v, p->channels);
    total[v] = splat(reduction == MAXIMUM ? -__builtin_inff() : 0.0f);
    nan[v] = (mask){0};
  }
  for (i64 k = z.begin; k < z.end; k++) {
    for (i64 i = y.begin; i < y.end; i++) {
      const float *row = in + (k * p->in.height + i) * p->in.width * pixel_stride;
      if (reduction == MAXIMUM) {
        for (i64 j = x.begin; j < x.end; j++) {
          UNROLL for (int v = 0; v < GROUP; v++) {
            vec value = in_register(load_first(row + j * pixel_stride + c[v], lanes));
            total[v] = at_least(value, total[v]);
            nan[v] |= value != value;
          }
        }
        continue;
      }
      for (i64 start = x.begin; start < x.end; start += LONGEST) {
        vec sums[GROUP] = {0};
        for (i64 j = start, end = smaller(x.end, start + LONGEST); j < end; j++) {
          UNROLL for (int v = 0; v < GROUP; v++) {
            vec value = load_first(row + j * pixel_stride + c[v], lanes);
            sums[v] += reduction == LENGTH ? value * value : value;
          }
        }
        UNROLL for (int v = 0; v < GROUP; v++) total[v] += sums[v];
      }
    }
  }
  float divisor = (float)(z.divisor * y.divisor * x.divisor);
  UNROLL for (int v = 0; v < GROUP; v++) {
    vec result = reduction == AVERAGE ? total[v] / divisor : total[v];
    if (reduction == MAXIMUM) result = choose(nan[v], splat(__builtin_nanf("")), result);
    for (int lane = 0; reduction == LENGTH && lane < LANES; lane++) result[lane] = __builtin_sqrtf(result[lane]);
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
    for (i64 first = begin; first < end; first += GROUP) {
#define POOL_LANES(reduction, lanes) pool_vectors(reduction, lanes, p, in, call->in.pixel_stride, z, y, x, first, out)
#define POOL(reduction) (p->channels < LANES ? POOL_LANES(reduction, p->channels) : POOL_LANES(reduction, LANES))
      switch (p->reduction) {
        case AVERAGE: POOL(AVERAGE); break;
        case MAXIMUM: POOL(MAXIMUM); break;
        default: POOL(LENGTH);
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
EXPORT_VALUE(LENGTH);

// The sum, the sum of squares or the maximum over any axes, for which Python lists the offsets.
//
// Output o takes `terms` runs of `columns` floats, at in[sources[o] + offsets[t]]. With `across` they all make one
// number. Without, each column makes its own. The terms are taken `chunk` at a time, and each chunk's results go to a
// pixel of their own: out[chunk's index][targets[o] + column]. A second call then combines those pixels.
// Contract: a NaN gives NaN. A sum that is not finite sets `not_finite`, since torch may add in more precision.
#include "call.h"

#define GROUP 4           // vectors that are reduced side by side
#define TASK_COLUMNS 256  // a multiple of GROUP * LANES
#define FEW_TERMS 16      // are summed apart before they join the total, which rounds less
#define LONGEST_RUN 1024  // floats that are added up in float. Such sums are then added in double precision

enum { SUM, SUM_OF_SQUARES, GREATEST };

typedef struct {
  i64 reduction, outputs, terms, columns, across;
  i64 chunk, block;  // a task takes `chunk` terms of `block` outputs
  const i64 *sources, *targets, *offsets;
  double divisor;
} Reduce;

INLINE vec start_of(const int reduction) { return splat(reduction == GREATEST ? -__builtin_inff() : 0.0f); }

INLINE vec take_in(const int reduction, vec total, vec x) {
  if (reduction == GREATEST) return choose(total != total, total, at_least(total, x));
  return reduction == SUM ? total + x : x * x + total;
}

// Each of these returns zeros if its results are finite.
INLINE vec reduce_columns(const int reduction, const int is_whole, const Reduce *r, const float *in, const i64 *offsets,
                          i64 terms, i64 columns, float *out) {
  vec totals[GROUP], check = splat(0.0f);
  UNROLL for (int v = 0; v < GROUP; v++) totals[v] = start_of(reduction);
#define EACH_OF_GROUP UNROLL for (int v = 0; v < GROUP; v++) if (is_whole || v * LANES < columns)
#define WIDTH (is_whole ? LANES : columns - v * LANES)
  for (i64 first = 0; first < terms; first += FEW_TERMS) {
    vec parts[GROUP];
    UNROLL for (int v = 0; v < GROUP; v++) parts[v] = start_of(reduction);
    for (i64 t = first; t < smaller(first + FEW_TERMS, terms); t++) {
      const float *run = in + offsets[t];
      EACH_OF_GROUP parts[v] = take_in(reduction, parts[v], load_first(run + v * LANES, WIDTH));
    }
    EACH_OF_GROUP totals[v] = take_in(reduction == GREATEST ? GREATEST : SUM, totals[v], parts[v]);
  }
  EACH_OF_GROUP {
    store_first(out + v * LANES, totals[v] / (float)r->divisor, WIDTH);
    check += totals[v] * 0.0f;
  }
  return check;
}

INLINE vec reduce_across(const int reduction, const Reduce *r, const float *in, const i64 *offsets, i64 terms,
                         float *out) {
  double sum = 0;
  vec greatest = start_of(reduction);
  for (i64 t = 0; t < terms; t++) {
    for (i64 first = 0; first < r->columns; first += LONGEST_RUN) {
      const float *run = in + offsets[t] + first;
      i64 done = 0, count = smaller(LONGEST_RUN, r->columns - first);
      vec totals[GROUP];
      UNROLL for (int v = 0; v < GROUP; v++) totals[v] = start_of(reduction);
      for (; done + GROUP * LANES <= count; done += GROUP * LANES) {
        UNROLL for (int v = 0; v < GROUP; v++) totals[v] = take_in(reduction, totals[v], load(run + done + v * LANES));
      }
      for (; done < count; done += LANES) {
        vec x = load_first(run + done, count - done);
        totals[0] =
            take_in(reduction, totals[0], choose(lane_numbers() < (int32_t)(count - done), x, start_of(reduction)));
      }
      if (reduction == GREATEST) {
        UNROLL for (int v = 0; v < GROUP; v++) greatest = take_in(GREATEST, greatest, totals[v]);
      } else {
        sum += sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
      }
    }
  }
  if (reduction == GREATEST) {
    vec all = greatest;
    for (int lane = 0; lane < LANES; lane++) all = take_in(GREATEST, all, splat(greatest[lane]));
    sum = all[0];
  }
  *out = (float)(sum / r->divisor);
  return splat(*out * 0.0f);
}

INLINE i64 column_parts(const Reduce *r) { return r->across ? 1 : divide_up(r->columns, TASK_COLUMNS); }

INLINE void reduce_block(const int reduction, const Call *call, const Reduce *r, i64 task) {
  const i64 parts = column_parts(r), blocks = divide_up(r->outputs, r->block), chunks = divide_up(r->terms, r->chunk);
  const i64 begin = task % parts * TASK_COLUMNS, end = smaller(begin + TASK_COLUMNS, r->columns);
  const i64 first = task / parts % blocks * r->block, chunk = task / parts / blocks % chunks;
  const i64 image = task / parts / blocks / chunks, terms = smaller(r->chunk, r->terms - chunk * r->chunk);
  const i64 *offsets = r->offsets + chunk * r->chunk;
  vec check = splat(0.0f);
  for (i64 o = first; o < smaller(first + r->block, r->outputs); o++) {
    const float *in = pixel_at(call->in, image, 0) + r->sources[o];
    float *out = pixel_at(call->out, image, chunk) + r->targets[o];
    if (r->across) {
      check += reduce_across(reduction, r, in, offsets, terms, out);
      continue;
    }
    i64 c = begin;
    for (; c + GROUP * LANES <= end; c += GROUP * LANES) {
      check += reduce_columns(reduction, 1, r, in + c, offsets, terms, 0, out + c);
    }
    if (c < end) check += reduce_columns(reduction, 0, r, in + c, offsets, terms, end - c, out + c);
  }
  if (reduction != GREATEST && sum_lanes(check) != 0.0f) __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
}

static void reduce_task(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Reduce *r = ((const Job *)context)->arguments;
  switch (r->reduction) {
    case SUM: reduce_block(SUM, call, r, task); break;
    case SUM_OF_SQUARES: reduce_block(SUM_OF_SQUARES, call, r, task); break;
    default: reduce_block(GREATEST, call, r, task);
  }
}

EXPORT void al_reduce(const Call *call, const Reduce *r) {
  i64 tasks = call->images * divide_up(r->terms, r->chunk) * divide_up(r->outputs, r->block) * column_parts(r);
  run_tasks(call, r, threads_for(call, call->images * r->outputs * r->terms * r->columns), tasks, reduce_task);
}

EXPORT_SIZE(Reduce);
EXPORT_VALUE(SUM);
EXPORT_VALUE(SUM_OF_SQUARES);
EXPORT_VALUE(GREATEST);

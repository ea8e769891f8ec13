// LayerNorm over the last axis: y = (x - mean) / deviation * weight + bias, and its gradients in one pass.
//
// Contract: x, grad and result are dense, with `rows` rows of `channels` floats, and no size is zero. Without grad,
// this writes y to `result` and fills `statistics`. With it, this reads them, and writes x's gradient to `result`.
#include <math.h>

#include "common.h"

typedef struct {
  i64 rows, channels;
  double eps;
  const float *x, *weight, *bias, *grad;  // the weight and the bias may be null
  float *statistics;                      // [rows][2]: the mean, and the inverse of the standard deviation
  float *result, *dweight, *dbias;        // the last two may be null
} TrainLayerNorm;

typedef struct {
  const TrainLayerNorm *call;
  i64 tasks, padded;
  double *sums;   // [task][2][padded]: the gradients of the weight and of the bias
  float *strips;  // the same
} LayerNormJob;

// x - centre, with zeros in the lanes after the first `count`.
INLINE vec centred(const float *x, float centre, i64 count) {
  const vec offset = load_first(x, count) - centre;
  return count == LANES ? offset : choose(lane_numbers() < (int32_t)count, offset, splat(0.0f));
}

INLINE void add_offsets(const float *x, float centre, int squares, vec *sum, i64 c, i64 count) {
  const vec offset = centred(x + c, centre, count);
  if (!squares) fetch(x, c + AHEAD);
  *sum += squares ? offset * offset : offset;
}

INLINE void normalize_vector(const TrainLayerNorm *n, i64 start, float mean, float inverse, i64 c, i64 count) {
  const vec unit = (load_first(n->x + start + c, count) - mean) * inverse;
  fetch(n->result, start + c + AHEAD);
  store_first(n->result + start + c, unit * load_or(n->weight, c, count, 1.0f) + load_or(n->bias, c, count, 0.0f),
              count);
}

static void normalize_rows(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const LayerNormJob *job = arguments;
  const TrainLayerNorm n = *job->call;
  for (i64 row = share_start(n.rows, job->tasks, task); row < share_start(n.rows, job->tasks, task + 1); row++) {
    const float *x = n.x + row * n.channels;
    vec sum = splat(0.0f), squares = splat(0.0f);
    EACH_VECTOR(n.channels, add_offsets, x, x[0], 0, &sum);  // about the first, so that a large mean loses nothing
    const float mean = x[0] + sum_lanes(sum) / (float)n.channels;
    EACH_VECTOR(n.channels, add_offsets, x, mean, 1, &squares);
    const float inverse = 1 / sqrtf(sum_lanes(squares) / (float)n.channels + (float)n.eps);
    n.statistics[2 * row] = mean, n.statistics[2 * row + 1] = inverse;
    EACH_VECTOR(n.channels, normalize_vector, &n, row * n.channels, mean, inverse);
  }
}

// One row in the backward pass. The sums are of the normalized row's gradient, and of that times the normalized row.
typedef struct {
  i64 start;
  float mean, inverse;
  vec sum, moment;
} NormalizedRow;

INLINE void sum_gradient(const TrainLayerNorm *n, NormalizedRow *row, float *strip, i64 padded, i64 c, i64 count) {
  fetch(n->x, row->start + c + AHEAD);
  fetch(n->grad, row->start + c + AHEAD);
  const vec unit = centred(n->x + row->start + c, row->mean, count) * row->inverse;
  const vec grad = load_first(n->grad + row->start + c, count), scaled = grad * load_or(n->weight, c, count, 1.0f);
  add_to(strip + c, grad * unit);
  add_to(strip + padded + c, grad);
  row->sum += scaled, row->moment += scaled * unit;
}

INLINE void write_gradient(const TrainLayerNorm *n, const NormalizedRow *row, i64 c, i64 count) {
  const vec unit = (load_first(n->x + row->start + c, count) - row->mean) * row->inverse;
  const vec scaled = load_first(n->grad + row->start + c, count) * load_or(n->weight, c, count, 1.0f);
  fetch(n->result, row->start + c + AHEAD);
  store_first(n->result + row->start + c, (scaled - row->sum - unit * row->moment) * row->inverse, count);
}

static void differentiate_rows(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const LayerNormJob *job = arguments;
  const TrainLayerNorm n = *job->call;
  double *sums = job->sums + task * 2 * job->padded;
  float *strip = job->strips + task * 2 * job->padded;
  memset(sums, 0, sizeof(double) * 2 * (size_t)job->padded);
  memset(strip, 0, sizeof(float) * 2 * (size_t)job->padded);
  const i64 end = share_start(n.rows, job->tasks, task + 1);
  for (i64 first = share_start(n.rows, job->tasks, task); first < end; first += STRIP) {
    for (i64 at = first; at < smaller(end, first + STRIP); at++) {
      NormalizedRow row = {.start = at * n.channels, .mean = n.statistics[2 * at], .inverse = n.statistics[2 * at + 1]};
      EACH_VECTOR(n.channels, sum_gradient, &n, &row, strip, job->padded);
      row.sum = splat(sum_lanes(row.sum) / (float)n.channels);
      row.moment = splat(sum_lanes(row.moment) / (float)n.channels);
      EACH_VECTOR(n.channels, write_gradient, &n, &row);
    }
    end_strip(strip, sums, 2 * job->padded);
  }
}

EXPORT void al_train_layer_norm(const TrainLayerNorm *n, Workspace *workspace) {
  const i64 tasks = task_count(n->rows * n->channels, workspace->threads), padded = round_up(n->channels, 16);
  if (!reserve(workspace, tasks * 6 * padded)) return;
  LayerNormJob job = {n, tasks, padded, (double *)workspace->memory, workspace->memory + tasks * 4 * padded};
  parallel(workspace->threads, tasks, n->grad ? differentiate_rows : normalize_rows, &job);
  float *const gradients[] = {n->dweight, n->dbias};
  for (int which = 0; which < 2; which++) {
    for (i64 c = 0; gradients[which] && c < n->channels; c++) {
      double sum = 0;
      for (i64 task = 0; task < tasks; task++) sum += job.sums[(2 * task + which) * padded + c];
      gradients[which][c] = (float)sum;
    }
  }
}

EXPORT_SIZE(TrainLayerNorm);

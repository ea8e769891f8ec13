// The forward pass of a norm: y = activation((x - mean) / deviation * weight + bias + residual).
//
// Contract: see training/norm.h for the shapes. No size is zero, and group_size divides channels. It fills
// `statistics`. Running statistics, where given, have one float for each channel; there is then one sample, group_size
// is 1, and unless they are frozen there are at least two pixels. The variance is accurate however large the mean is.
#include "norm.h"

#include <math.h>

typedef struct {
  Norm norm;
  const float *residual;  // or null
  i64 residual_stride;
  float *running_mean, *running_var;  // or null
  float *y;
  float *kept_bias;  // gets a copy of the bias, unless it is null
} NormForward;

typedef struct {
  const NormForward *call;
  i64 parts, padded;
  double *sums;    // [task][2][padded]: of x, and of its square
  float *scratch;  // [worker][COLUMN_FLOATS * padded]
} NormForwardJob;

// Float sums are taken about the strip's first row, where they lose nothing to a large mean.
INLINE void sum_vector(const float *x, const float *first, float *strip, i64 padded, i64 c, i64 count) {
  fetch(x, c + AHEAD);
  vec offset = load_first(x + c, count) - load_first(first + c, count);
  add_to(strip + c, offset);
  add_to(strip + padded + c, offset * offset);
}

INLINE void end_shifted_strip(const float *first, i64 rows, float *strip, double *sums, i64 padded, i64 c, i64 count) {
  wide_vec shift = WIDEN(load_first(first + c, count)), sum = WIDEN(load(strip + c)),
           total = shift * (double)rows + sum;
  WIDE_AT(sums + c) += total;
  WIDE_AT(sums + padded + c) += WIDEN(load(strip + padded + c)) + shift * (total + sum);
  store(strip + c, splat(0.0f));
  store(strip + padded + c, splat(0.0f));
}

static void sum_rows(const void *arguments, i64 task, i64 worker) {
  const NormForwardJob *job = arguments;
  const Norm norm = job->call->norm;
  i64 padded = job->padded, end = first_row(&norm, job->parts, task + 1);
  double *sums = job->sums + task * 2 * padded;
  float *strip = job->scratch + worker * COLUMN_FLOATS * padded;
  memset(sums, 0, sizeof(double) * 2 * (size_t)padded);
  memset(strip, 0, sizeof(float) * 2 * (size_t)padded);
  for (i64 row = first_row(&norm, job->parts, task); row < end; row += STRIP) {
    const float *first = norm.x + row * norm.x_stride;
    i64 rows = smaller(STRIP, end - row);
    for (i64 r = 1; r < rows; r++)
      EACH_VECTOR(norm.channels, sum_vector, first + r * norm.x_stride, first, strip, padded);
    EACH_VECTOR(norm.channels, end_shifted_strip, first, rows, strip, sums, padded);
  }
}

static void find_statistics(const void *arguments, i64 sample, i64 worker) {
  (void)worker;
  const NormForwardJob *job = arguments;
  const NormForward *call = job->call;
  const Norm *norm = &call->norm;
  float *means = norm->statistics + sample * norm->channels, *inverses = means + norm->samples * norm->channels;
  double size = (double)(norm->pixels * norm->group_size), share = 1 / size, rate = norm->momentum;
  for (i64 first = 0; first < norm->channels; first += norm->group_size) {
    double mean = 0, variance = 0;
    if (norm->frozen) {
      mean = call->running_mean[first];
      variance = call->running_var[first];
    } else {
      for (i64 task = sample * job->parts; task < (sample + 1) * job->parts; task++) {
        for (i64 c = first; c < first + norm->group_size; c++) {
          mean += job->sums[task * 2 * job->padded + c];
          variance += job->sums[(task * 2 + 1) * job->padded + c];
        }
      }
      mean *= share;
      variance = variance * share - mean * mean;
      if (variance < 0) variance = 0;
      if (call->running_mean) {
        call->running_mean[first] = (float)(rate * mean + (1 - rate) * call->running_mean[first]);
        call->running_var[first] = (float)(rate * size / (size - 1) * variance + (1 - rate) * call->running_var[first]);
      }
    }
    float inverse = 1 / sqrtf((float)(variance + norm->eps));
    for (i64 c = first; c < first + norm->group_size; c++) {
      means[c] = (float)mean;
      inverses[c] = inverse;
    }
  }
}

INLINE void apply_vector(const NormForward *call, int kind, const Column *columns, i64 row, i64 c, i64 count) {
  const Norm *norm = &call->norm;
  const Column *column = column_at(columns, c);
  fetch(norm->x, row * norm->x_stride + c + AHEAD);
  fetch(call->y, row * norm->channels + c + AHEAD);
  vec z = normalized(column, load_first(norm->x + row * norm->x_stride + c, count) - column->mean);
  if (call->residual) z += load_first(call->residual + row * call->residual_stride + c, count);
  store_first(call->y + row * norm->channels + c, activate(kind, z, column->a, splat((float)norm->activation.b)),
              count);
}

static void apply_rows(const void *arguments, i64 task, i64 worker) {
  const NormForwardJob *job = arguments;
  const NormForward call = *job->call;
  Column *columns = (Column *)(job->scratch + worker * COLUMN_FLOATS * job->padded);
  EACH_VECTOR(call.norm.channels, fill_column, &call.norm, task / job->parts, columns);
  i64 first = first_row(&call.norm, job->parts, task), end = first_row(&call.norm, job->parts, task + 1);
#define RUN(kind) \
  for (i64 row = first; row < end; row++) EACH_VECTOR(call.norm.channels, apply_vector, &call, kind, columns, row)
  WITH_COMMON_ACTIVATION(call.norm.activation.kind, RUN)
}

EXPORT void al_train_norm(const NormForward *call, Workspace *workspace) {
  const Norm *norm = &call->norm;
  i64 parts = parts_of(norm, workspace->threads), tasks = norm->samples * parts, padded = round_up(norm->channels, 16);
  if (!reserve(workspace, (tasks * 4 + workspace->threads * COLUMN_FLOATS) * padded)) return;
  NormForwardJob job = {call, parts, padded, (double *)workspace->memory, workspace->memory + tasks * 4 * padded};
  if (call->kept_bias) memcpy(call->kept_bias, norm->bias, sizeof(float) * (size_t)norm->channels);
  if (!norm->frozen) parallel(workspace->threads, tasks, sum_rows, &job);
  parallel(workspace->threads, norm->samples, find_statistics, &job);
  parallel(workspace->threads, tasks, apply_rows, &job);
}

EXPORT_SIZE(Norm);
EXPORT_SIZE(NormForward);

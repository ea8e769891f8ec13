// The backward pass of a norm with its residual and activation, in two passes over the image.
//
// The first finds dz, the gradient before the activation, and its sums. The second finds
//     dx = (dz * weight - mean(dz * weight) - xhat * mean(dz * weight * xhat)) / deviation.
//
// Contract: see training/norm.h for the shapes, and `norm` is what the forward pass was given. The activation's input
// is computed again, unless there was a residual. Then the activation is IDENTITY, or else RELU and `y` is given.
#include "norm.h"

typedef struct {
  Norm norm;
  const float *grad;
  i64 grad_stride;
  const float *y;                   // the forward pass's result, or null
  float *dx;                        // or null
  float *dz;                        // unused for IDENTITY. It is the residual's gradient, or else may be dx itself.
  float *dweight, *dbias, *dslope;  // one for each channel, or null
} NormBackward;

enum { PLAIN_SUM, CENTRED_SUM, SLOPE_SUM, SUMS };

typedef struct {
  const NormBackward *call;
  i64 parts, padded;
  double *sums;    // [task][SUMS][padded]
  float *factors;  // [sample][2][padded]: dx = dz * scale + (x - mean) * the first + the second
  float *scratch;  // [worker][SCRATCH * padded]: the columns, and then a strip's sums
} NormBackwardJob;

#define SCRATCH (COLUMN_FLOATS + SUMS)

INLINE Column *columns_for(const NormBackwardJob *job, i64 task, i64 worker) {
  Column *columns = (Column *)(job->scratch + worker * SCRATCH * job->padded);
  EACH_VECTOR(job->call->norm.channels, fill_column, &job->call->norm, task / job->parts, columns);
  return columns;
}

INLINE void sum_vector(const NormBackward *call, int kind, const Column *columns, float *strip, i64 padded, i64 row,
                       i64 c, i64 count) {
  const Norm *norm = &call->norm;
  const Column *column = column_at(columns, c);
  fetch(norm->x, row * norm->x_stride + c + AHEAD);
  fetch(call->grad, row * call->grad_stride + c + AHEAD);
  if (kind != IDENTITY) fetch(call->dz, row * norm->channels + c + AHEAD);
  vec offset = load_first(norm->x + row * norm->x_stride + c, count) - column->mean;
  vec dz = load_first(call->grad + row * call->grad_stride + c, count);
  if (kind != IDENTITY) {
    vec z =
        kind == RELU && call->y ? load_first(call->y + row * norm->channels + c, count) : normalized(column, offset);
    if (kind == LEAKY_RELU) add_to(strip + SLOPE_SUM * padded + c, choose(z > 0.0f, splat(0.0f), z * dz));
    dz = activation_gradient(kind, z, dz, column->a, splat((float)norm->activation.b));
    store_first(call->dz + row * norm->channels + c, dz, count);
  }
  add_to(strip + PLAIN_SUM * padded + c, dz);
  add_to(strip + CENTRED_SUM * padded + c, dz * offset);
}

static void sum_rows(const void *arguments, i64 task, i64 worker) {
  const NormBackwardJob *job = arguments;
  const NormBackward call = *job->call;
  i64 padded = job->padded, end = first_row(&call.norm, job->parts, task + 1);
  double *sums = job->sums + task * SUMS * padded;
  Column *columns = columns_for(job, task, worker);
  float *strip = (float *)columns + COLUMN_FLOATS * padded;
  memset(sums, 0, sizeof(double) * SUMS * (size_t)padded);
  memset(strip, 0, sizeof(float) * SUMS * (size_t)padded);
  for (i64 first = first_row(&call.norm, job->parts, task); first < end; first += STRIP) {
    i64 stop = smaller(end, first + STRIP);
#define RUN(kind)                          \
  for (i64 row = first; row < stop; row++) \
  EACH_VECTOR(call.norm.channels, sum_vector, &call, kind, columns, strip, padded, row)
    WITH_COMMON_ACTIVATION(call.norm.activation.kind, RUN)
    end_strip(strip, sums, SUMS * padded);
  }
}

// Add up a sample's sums in its first task's place, and find its factors.
static void find_factors(const void *arguments, i64 sample, i64 worker) {
  (void)worker;
  const NormBackwardJob *job = arguments;
  const Norm *norm = &job->call->norm;
  i64 padded = job->padded;
  double *sums = job->sums + sample * job->parts * SUMS * padded, share = 1 / (double)(norm->pixels * norm->group_size);
  for (i64 part = 1; part < job->parts; part++) {
    for (i64 i = 0; i < SUMS * padded; i += LANES) WIDE_AT(sums + i) += WIDE_AT(sums + part * SUMS * padded + i);
  }
  const float *inverses = norm->statistics + (norm->samples + sample) * norm->channels;
  float *factors = job->factors + sample * 2 * padded;
  for (i64 first = 0; first < norm->channels; first += norm->group_size) {
    double plain = 0, centred = 0, inverse = inverses[first];
    for (i64 c = first; c < first + norm->group_size; c++) {
      double weight = norm->weight ? norm->weight[c] : 1;
      plain += weight * sums[PLAIN_SUM * padded + c];
      centred += weight * sums[CENTRED_SUM * padded + c];
    }
    for (i64 c = first; c < first + norm->group_size; c++) {
      factors[c] = (float)(-centred * share * inverse * inverse * inverse);
      factors[padded + c] = (float)(-plain * share * inverse);
    }
  }
}

static void find_parameter_gradients(const NormBackwardJob *job) {
  const NormBackward *call = job->call;
  const Norm *norm = &call->norm;
  for (i64 c = 0; c < norm->channels; c++) {
    double weight = 0, bias = 0, slope = 0;
    for (i64 sample = 0; sample < norm->samples; sample++) {
      const double *sums = job->sums + sample * job->parts * SUMS * job->padded + c;
      weight += sums[CENTRED_SUM * job->padded] * norm->statistics[(norm->samples + sample) * norm->channels + c];
      bias += sums[PLAIN_SUM * job->padded];
      slope += sums[SLOPE_SUM * job->padded];
    }
    if (call->dweight) call->dweight[c] = (float)weight;
    if (call->dbias) call->dbias[c] = (float)bias;
    if (call->dslope) call->dslope[c] = (float)slope;
  }
}

INLINE void apply_vector(const NormBackward *call, const Column *columns, const float *factors, i64 padded, i64 row,
                         i64 c, i64 count) {
  const Norm *norm = &call->norm;
  const Column *column = column_at(columns, c);
  fetch(norm->x, row * norm->x_stride + c + AHEAD);
  fetch(call->dx, row * norm->channels + c + AHEAD);
  vec dx = load_first(call->grad + row * call->grad_stride + c, count) * column->scale;
  if (!norm->frozen) {
    vec offset = load_first(norm->x + row * norm->x_stride + c, count) - column->mean;
    dx += offset * load_first(factors + c, count) + load_first(factors + padded + c, count);
  }
  store_first(call->dx + row * norm->channels + c, dx, count);
}

static void apply_rows(const void *arguments, i64 task, i64 worker) {
  const NormBackwardJob *job = arguments;
  NormBackward call = *job->call;
  if (call.norm.activation.kind != IDENTITY) {
    call.grad = call.dz;
    call.grad_stride = call.norm.channels;
  }
  i64 padded = job->padded, end = first_row(&call.norm, job->parts, task + 1);
  const Column *columns = columns_for(job, task, worker);
  const float *factors = job->factors + task / job->parts * 2 * padded;
  for (i64 row = first_row(&call.norm, job->parts, task); row < end; row++) {
    EACH_VECTOR(call.norm.channels, apply_vector, &call, columns, factors, padded, row);
  }
}

EXPORT void al_train_norm_backward(const NormBackward *call, Workspace *workspace) {
  const Norm *norm = &call->norm;
  i64 parts = parts_of(norm, workspace->threads), tasks = norm->samples * parts, padded = round_up(norm->channels, 16);
  i64 sums = tasks * 2 * SUMS * padded, factors = norm->samples * 2 * padded;
  if (!reserve(workspace, sums + factors + workspace->threads * SCRATCH * padded)) return;
  float *memory = workspace->memory;
  NormBackwardJob job = {call, parts, padded, (double *)memory, memory + sums, memory + sums + factors};
  if (!norm->frozen || norm->activation.kind != IDENTITY || call->dweight || call->dbias) {
    parallel(workspace->threads, tasks, sum_rows, &job);
    parallel(workspace->threads, norm->samples, find_factors, &job);
    find_parameter_gradients(&job);
  }
  if (call->dx) parallel(workspace->threads, tasks, apply_rows, &job);
}

EXPORT_SIZE(NormBackward);

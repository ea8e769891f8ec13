// An activation by itself, forward and backward, and the gradient of the bias that came before it.
//
// Contract: every image has `rows` rows of `channels` floats, and neither is zero. `grad` has `grad_stride` floats from
// one row to the next, and the others are dense. Without `grad`, result = activation(x). With it, result = grad *
// activation'(x), and `sums`, unless null, gets that product's sum over the rows. IDENTITY then needs no x or result.
// There are no `sums` without `grad`.
#include "common.h"
#include "gradient.h"

typedef struct {
  i64 rows, channels;
  Activation activation;
  const float *x, *grad;
  i64 grad_stride;
  float *result, *sums;
} Activate;

typedef struct {
  const Activate *call;
  i64 tasks, padded;
  double *sums;   // [task][padded]
  float *strips;  // [task][padded]
} ActivateJob;

INLINE void forward_vector(int kind, const float *x, float *y, vec a, vec b, i64 at, i64 count) {
  store_first(y + at, activate(kind, load_first(x + at, count), a, b), count);
}

static void forward(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const ActivateJob *job = arguments;
  const Activate call = *job->call;
  i64 first = share_start(call.rows, job->tasks, task) * call.channels;
  i64 length = share_start(call.rows, job->tasks, task + 1) * call.channels - first;
  vec a = splat((float)call.activation.a), b = splat((float)call.activation.b);
#define FORWARD(kind) EACH_VECTOR(length, forward_vector, kind, call.x + first, call.result + first, a, b)
  WITH_COMMON_ACTIVATION(call.activation.kind, FORWARD)
}

INLINE void backward_vector(const Activate *call, int kind, float *strip, i64 row, i64 c, i64 count) {
  fetch(call->grad, row * call->grad_stride + c + AHEAD);
  vec dz = load_first(call->grad + row * call->grad_stride + c, count);
  if (kind != IDENTITY) {
    fetch(call->x, row * call->channels + c + AHEAD);
    fetch(call->result, row * call->channels + c + AHEAD);
    vec x = load_first(call->x + row * call->channels + c, count);
    dz = activation_gradient(kind, x, dz, splat((float)call->activation.a), splat((float)call->activation.b));
    store_first(call->result + row * call->channels + c, dz, count);
  }
  if (strip) add_to(strip + c, dz);
}

static void backward(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const ActivateJob *job = arguments;
  const Activate call = *job->call;
  float *strip = call.sums ? job->strips + task * job->padded : NULL;
  if (strip) {
    memset(strip, 0, sizeof(float) * (size_t)job->padded);
    memset(job->sums + task * job->padded, 0, sizeof(double) * (size_t)job->padded);
  }
  i64 end = share_start(call.rows, job->tasks, task + 1);
  for (i64 first = share_start(call.rows, job->tasks, task); first < end; first += STRIP) {
    i64 stop = smaller(end, first + STRIP);
#define BACKWARD(kind) \
  for (i64 row = first; row < stop; row++) EACH_VECTOR(call.channels, backward_vector, &call, kind, strip, row)
    WITH_COMMON_ACTIVATION(call.activation.kind, BACKWARD)
    if (strip) end_strip(strip, job->sums + task * job->padded, job->padded);
  }
}

EXPORT void al_train_activation(const Activate *call, Workspace *workspace) {
  i64 tasks = smaller(call->rows, task_count(call->rows * call->channels, workspace->threads));
  i64 padded = call->sums ? round_up(call->channels, 16) : 0;
  if (!reserve(workspace, tasks * 3 * padded)) return;
  ActivateJob job = {call, tasks, padded, (double *)workspace->memory,
                     padded ? workspace->memory + tasks * 2 * padded : NULL};
  parallel(workspace->threads, tasks, call->grad ? backward : forward, &job);
  for (i64 c = 0; call->sums && c < call->channels; c++) {
    double sum = 0;
    for (i64 task = 0; task < tasks; task++) sum += job.sums[task * job.padded + c];
    call->sums[c] = (float)sum;
  }
}

EXPORT_SIZE(Activate);

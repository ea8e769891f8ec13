// The backward pass of x * scale, where each image has one scale for each channel, as in squeeze-and-excitation.
//
// dx = grad * scale, and dscale = the sum of grad * x over the image, in one pass.
// Contract: x and grad are `samples * pixels` rows of `channels` floats, each with its own pixel stride, and no size is
// zero. dx is dense. scale and dscale are [samples][channels].
#include "common.h"

typedef struct {
  i64 samples, pixels, channels;
  const float *x;
  i64 x_stride;
  const float *grad;
  i64 grad_stride;
  const float *scale;
  float *dx, *dscale;
} Scale;

typedef struct {
  const Scale *call;
  i64 parts, padded;
  double *sums;   // [task][padded]
  float *strips;  // [task][padded]
} ScaleJob;

INLINE void backward_vector(const Scale *call, const float *scale, float *strip, i64 row, i64 c, i64 count) {
  fetch(call->x, row * call->x_stride + c + AHEAD);
  fetch(call->dx, row * call->channels + c + AHEAD);
  vec grad = load_first(call->grad + row * call->grad_stride + c, count);
  store_first(call->dx + row * call->channels + c, grad * load_first(scale + c, count), count);
  add_to(strip + c, grad * load_first(call->x + row * call->x_stride + c, count));
}

static void backward(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const ScaleJob *job = arguments;
  const Scale call = *job->call;
  i64 sample = task / job->parts, part = task % job->parts, base = sample * call.pixels;
  double *sums = job->sums + task * job->padded;
  float *strip = job->strips + task * job->padded;
  memset(sums, 0, sizeof(double) * (size_t)job->padded);
  memset(strip, 0, sizeof(float) * (size_t)job->padded);
  i64 end = base + share_start(call.pixels, job->parts, part + 1);
  for (i64 first = base + share_start(call.pixels, job->parts, part); first < end; first += STRIP) {
    for (i64 row = first; row < smaller(end, first + STRIP); row++) {
      EACH_VECTOR(call.channels, backward_vector, &call, call.scale + sample * call.channels, strip, row);
    }
    end_strip(strip, sums, job->padded);
  }
}

EXPORT void al_train_scale_backward(const Scale *call, Workspace *workspace) {
  i64 parts = divide_up(task_count(call->samples * call->pixels * call->channels, workspace->threads), call->samples);
  i64 tasks = call->samples * parts, padded = round_up(call->channels, 16);
  if (!reserve(workspace, tasks * 3 * padded)) return;
  ScaleJob job = {call, parts, padded, (double *)workspace->memory, workspace->memory + tasks * 2 * padded};
  parallel(workspace->threads, tasks, backward, &job);
  for (i64 sample = 0; sample < call->samples; sample++) {
    for (i64 c = 0; c < call->channels; c++) {
      double sum = 0;
      for (i64 part = 0; part < parts; part++) sum += job.sums[(sample * parts + part) * padded + c];
      call->dscale[sample * call->channels + c] = (float)sum;
    }
  }
}

EXPORT_SIZE(Scale);

// Max pooling, forward and backward. As in torch, the first of equal values wins, and the last NaN beats them all.
//
// Contract: see training/window.h for the limits on the window; no size is zero, and every output has a tap inside the
// input. `source` has `pixel_stride` floats from one pixel to the next. `winners` and `result` are dense. Forward,
// source is the input, and `winners` gets each output's tap. Backward, source is the output's gradient, and result the
// input's.
#include "window.h"

typedef struct {
  Window window;
  i64 channels, backward;
  const float *source;
  i64 pixel_stride;
  float *winners, *result;
} MaxPool;

typedef struct {
  MaxPool call;
  i64 rows, tasks;
} MaxPoolJob;

INLINE void forward_vector(const MaxPool *call, const Run *run, i64 at, i64 c, i64 count) {
  const float *x = call->source + at * run->source_step * call->pixel_stride + c;
  vec best = splat(-__builtin_inff()), winner = splat((float)run->taps[0]);
  for (i64 t = 0; t < run->count; t++) {
    vec value = load_first(x + run->sources[t] * call->pixel_stride, count);
    mask wins = (value > best) | (value != value);
    best = choose(wins, value, best);
    winner = choose(wins, splat((float)run->taps[t]), winner);
  }
  i64 place = (run->pixel + at) * call->channels + c;
  store_first(call->result + place, best, count);
  store_first(call->winners + place, winner, count);
}

INLINE void backward_vector(const MaxPool *call, const Run *run, i64 at, i64 c, i64 count) {
  vec sum = {0};
  for (i64 t = 0; t < run->count; t++) {
    i64 source = run->sources[t] + at;
    mask won = load_first(call->winners + source * call->channels + c, count) == (float)run->taps[t];
    sum += (vec)(won & (mask)load_first(call->source + source * call->pixel_stride + c, count));
  }
  store_first(call->result + (run->pixel + at * run->step) * call->channels + c, sum, count);
}

static void forward_run(const void *context, const Run *run) {
  const MaxPool call = *(const MaxPool *)context;
  for (i64 at = 0; at < run->length; at++) EACH_VECTOR(call.channels, forward_vector, &call, run, at);
}

static void backward_run(const void *context, const Run *run) {
  const MaxPool call = *(const MaxPool *)context;
  for (i64 at = 0; at < run->length; at++) EACH_VECTOR(call.channels, backward_vector, &call, run, at);
}

static void pool_rows(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const MaxPoolJob *job = arguments;
  int backward = job->call.backward != 0;
  walk_rows(&job->call.window, backward, share_start(job->rows, job->tasks, task),
            share_start(job->rows, job->tasks, task + 1), backward ? backward_run : forward_run, &job->call);
}

EXPORT void al_train_max_pool(const MaxPool *call, Workspace *workspace) {
  const Window *window = &call->window;
  i64 tasks = task_count(input_rows(window) * window->width.input * call->channels, workspace->threads);
  MaxPoolJob job = {*call, call->backward ? input_rows(window) : output_rows(window), tasks};
  parallel(workspace->threads, tasks, pool_rows, &job);
}

EXPORT_SIZE(MaxPool);

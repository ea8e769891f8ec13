// A depthwise convolution, forward and backward. One backward pass finds the gradients of both the input and the
// weight.
//
// Contract: see window.h for the limits on the window; no size is zero. x has the window's input extent, and grad its
// output extent, each with its own pixel stride. Results are dense. The weight and its gradient are [channels][taps].
// Without `grad`, result = convolution(x) + bias. With it, result is the input's gradient and dweight the weight's. One
// of the two may be null, and so may then the weight or x, which only that one needs.
#include "window.h"

typedef struct {
  Window window;
  i64 channels;
  const float *x;
  i64 x_stride;
  const float *weight, *bias, *grad;
  i64 grad_stride;
  float *result, *dweight;
} TrainDepthwise;

typedef struct {
  TrainDepthwise call;
  i64 tasks, padded;
  float *weight;  // [taps][padded]
  float *sums;    // [task][2][taps][padded]: the weight's gradient over the latest rows, and over all before them
} DepthwiseJob;

#define PIXELS 5  // in a tile of a long run, which has VECTORS vectors of channels. A short run's has one pixel.
#define VECTORS 2
#define ROWS_SUMMED 16

INLINE void forward_tile(const DepthwiseJob *job, const Run *run, i64 at, int pixels, int vectors, i64 c, i64 count) {
  const TrainDepthwise *call = &job->call;
  i64 step = run->source_step * call->x_stride;
  vec sums[PIXELS][2 * VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) {
    vec bias = load_or(call->bias, c + v * LANES, count, 0.0f);
    UNROLL for (int p = 0; p < pixels; p++) sums[p][v] = bias;
  }
  for (i64 t = 0; t < run->count; t++) {
    const float *x = call->x + run->sources[t] * call->x_stride + at * step + c;
    const float *weight = job->weight + run->taps[t] * job->padded + c;
    UNROLL for (int v = 0; v < vectors; v++) {
      vec w = load(weight + v * LANES);
      UNROLL for (int p = 0; p < pixels; p++) sums[p][v] += w * load_first(x + p * step + v * LANES, count);
    }
  }
  float *y = call->result + (run->pixel + at) * call->channels + c;
  i64 channels = call->channels, next_source = run->count ? run->sources[run->count - 1] + call->window.width.input : 0;
  UNROLL for (int p = 0; p < pixels; p++) {
    // The processor does not foresee this order, so fetch what the next row will be the first to touch.
    fetch(call->x, next_source * call->x_stride + (at + p) * step + c);
    fetch(y, (call->window.width.output + p) * channels);
    UNROLL for (int v = 0; v < vectors; v++) store_first(y + p * channels + v * LANES, sums[p][v], count);
  }
}

INLINE void backward_tile(const int finds_dx, const int finds_dweight, const DepthwiseJob *job, const Run *run, i64 at,
                          int pixels, int vectors, i64 c, i64 count) {
  const TrainDepthwise *call = &job->call;
  i64 pixel = run->pixel + at * run->step, pixel_stride = call->grad_stride, padded = job->padded, taps = run->count;
  const float *first_grad = call->grad + at * pixel_stride + c, *weights = job->weight + c;
  float *dweights = job->sums + c;
  vec x[PIXELS][2 * VECTORS], sums[PIXELS][2 * VECTORS];
  UNROLL for (int p = 0; p < pixels; p++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      x[p][v] = sums[p][v] = splat(0.0f);
      if (finds_dweight)
        x[p][v] = load_first(call->x + (pixel + p * run->step) * call->x_stride + c + v * LANES, count);
    }
  }
  for (i64 t = 0; t < taps; t++) {
    const float *grad = first_grad + run->sources[t] * pixel_stride;
    i64 tap = run->taps[t] * padded;
    UNROLL for (int v = 0; v < vectors; v++) {
      vec w = finds_dx ? load(weights + tap + v * LANES) : splat(0.0f);
      vec dw = finds_dweight ? load(dweights + tap + v * LANES) : splat(0.0f);
      UNROLL for (int p = 0; p < pixels; p++) {
        vec g = in_register(load_first(grad + p * pixel_stride + v * LANES, count));
        sums[p][v] += g * w;
        dw += g * x[p][v];
      }
      if (finds_dweight) store(dweights + tap + v * LANES, dw);
    }
  }
  float *dx = finds_dx ? call->result + pixel * call->channels + c : NULL;
  i64 step = run->step * call->channels, next_source = taps ? run->sources[0] + call->window.width.output : 0;
  UNROLL for (int p = 0; p < pixels; p++) {
    fetch(first_grad, (next_source + p) * pixel_stride);
    if (finds_dweight) fetch(call->x, (pixel + p * run->step + call->window.width.input) * call->x_stride + c);
    if (!finds_dx) continue;
    fetch(dx, call->window.width.input * call->channels + p * step);
    UNROLL for (int v = 0; v < vectors; v++) store_first(dx + p * step + v * LANES, sums[p][v], count);
  }
}

#define BOTH_TILE(...) backward_tile(1, 1, __VA_ARGS__)
#define DX_TILE(...) backward_tile(1, 0, __VA_ARGS__)
#define DWEIGHT_TILE(...) backward_tile(0, 1, __VA_ARGS__)

// Cover a run with tiles of `pixels` pixels, and what is left of it with narrower ones.
#define ALONG_RUN(tile, pixels, vectors, count)                                                         \
  do {                                                                                                  \
    i64 at = 0;                                                                                         \
    for (; at + (pixels) <= run->length; at += (pixels)) tile(job, run, at, pixels, vectors, c, count); \
    for (; at + 2 <= run->length; at += 2) tile(job, run, at, 2, vectors, c, count);                    \
    if (at < run->length) tile(job, run, at, 1, vectors, c, count);                                     \
  } while (0)

// A few channels go along the whole run, so that their weights and the overlap of their windows stay in the cache.
#define WHOLE_RUN(tile, pixels)                                                                            \
  do {                                                                                                     \
    i64 c = 0, channels = job->call.channels;                                                              \
    for (; run->length == 1 && c + 2 * VECTORS * LANES <= channels; c += 2 * VECTORS * LANES)              \
      tile(job, run, 0, 1, 2 * VECTORS, c, LANES);                                                         \
    for (; c + VECTORS * LANES <= channels; c += VECTORS * LANES) ALONG_RUN(tile, pixels, VECTORS, LANES); \
    for (; c + LANES <= channels; c += LANES) ALONG_RUN(tile, 4, 1, LANES);                                \
    if (c < channels) ALONG_RUN(tile, 4, 1, (channels - c) & (LANES - 1));                                 \
  } while (0)

#define DEFINE_VISIT(name, tile, pixels)                                  \
  static void name(const void *context, const Run *run) {                 \
    const DepthwiseJob own = *(const DepthwiseJob *)context, *job = &own; \
    WHOLE_RUN(tile, pixels);                                              \
  }

DEFINE_VISIT(forward_run, forward_tile, PIXELS)
DEFINE_VISIT(both_run, BOTH_TILE, 3)
DEFINE_VISIT(dx_run, DX_TILE, PIXELS)
DEFINE_VISIT(dweight_run, DWEIGHT_TILE, PIXELS)

static void forward(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const DepthwiseJob *job = arguments;
  i64 rows = output_rows(&job->call.window);
  walk_rows(&job->call.window, 0, share_start(rows, job->tasks, task), share_start(rows, job->tasks, task + 1),
            forward_run, job);
}

static void backward(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  DepthwiseJob own = *(const DepthwiseJob *)arguments;
  const Window *window = &own.call.window;
  i64 size = taps_of(window) * own.padded, end = share_start(input_rows(window), own.tasks, task + 1);
  Visit *visit = !own.call.dweight ? dx_run : own.call.result ? both_run : dweight_run;
  own.sums += task * 2 * size;
  memset(own.sums, 0, sizeof(float) * 2 * (size_t)size);
  for (i64 row = share_start(input_rows(window), own.tasks, task); row < end; row += ROWS_SUMMED) {
    walk_rows(window, 1, row, smaller(end, row + ROWS_SUMMED), visit, &own);
    for (i64 i = 0; i < size; i += LANES) {
      store(own.sums + size + i, load(own.sums + size + i) + load(own.sums + i));
      store(own.sums + i, splat(0.0f));
    }
  }
}

EXPORT void al_train_depthwise(const TrainDepthwise *call, Workspace *workspace) {
  const Window *window = &call->window;
  i64 taps = taps_of(window), channels = call->channels, padded = round_up(channels, 32) + 16, size = taps * padded;
  i64 rows = call->grad ? input_rows(window) : output_rows(window);
  i64 work = output_rows(window) * window->width.output * channels * taps / 4;
  i64 tasks = smaller(rows, smaller(task_count(work, workspace->threads), call->grad ? workspace->threads : rows));
  if (!reserve(workspace, size * (call->grad ? 1 + 2 * tasks : 1))) return;
  DepthwiseJob job = {*call, tasks, padded, workspace->memory, workspace->memory + size};
  for (i64 tap = 0; call->weight && tap < taps; tap++) {
    store(job.weight + tap * padded + channels / LANES * LANES, splat(0.0f));
    for (i64 c = 0; c < channels; c++) job.weight[tap * padded + c] = call->weight[c * taps + tap];
  }
  parallel(workspace->threads, tasks, call->grad ? backward : forward, &job);
  if (!call->grad || !call->dweight) return;
  float *total = job.sums + size;
  for (i64 task = 1; task < tasks; task++) {
    for (i64 i = 0; i < size; i += LANES) store(total + i, load(total + i) + load(total + task * 2 * size + i));
  }
  for (i64 c = 0; c < channels; c++) {
    for (i64 tap = 0; tap < taps; tap++) call->dweight[c * taps + tap] = total[tap * padded + c];
  }
}

EXPORT_SIZE(TrainDepthwise);

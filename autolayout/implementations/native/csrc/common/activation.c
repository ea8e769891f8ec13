// The second pass of the activations that are too long to apply inside another kernel.
//
// Contract: each row has `column + channels` floats. Nothing outside those `channels` is read or written.

// An activation is one long chain of dependent steps, so several vectors must take turns. On x86, GCC interleaves
// them only when asked.
#ifndef __clang__
#pragma GCC optimize("schedule-insns", "sched-pressure", "fp-contract=fast")
#endif
#define TOGETHER 4

#include "activation.h"

INLINE void activate_run(int kind, vec a, vec b, float *x, i64 count) {
  if (count < LANES) {
    store_first(x, activate(kind, load_first(x, count), a, b), count);
    return;
  }
  // The last vector may overlap the one before it, so it is read before that one is written.
  vec last = load(x + count - LANES);
  i64 done = 0;
  for (; done + TOGETHER * LANES <= count; done += TOGETHER * LANES) {
    vec values[TOGETHER];
    UNROLL for (int i = 0; i < TOGETHER; i++) values[i] = activate(kind, load(x + done + i * LANES), a, b);
    UNROLL for (int i = 0; i < TOGETHER; i++) store(x + done + i * LANES, values[i]);
  }
  for (; done < count - LANES; done += LANES) store(x + done, activate(kind, load(x + done), a, b));
  if (done < count) store(x + count - LANES, activate(kind, last, a, b));
}

INLINE void each_row(int kind, vec a, vec b, float *const *rows, i64 count, i64 column, i64 channels) {
  for (i64 row = 0, joined; row < count; row += joined) {
    for (joined = 1; row + joined < count && rows[row + joined] == rows[row + joined - 1] + channels;) joined++;
    activate_run(kind, a, b, rows[row] + column, joined * channels);
  }
}

void activate_rows(const Activation *activation, float *const *rows, i64 count, i64 column, i64 channels) {
  vec a = splat((float)activation->a), b = splat((float)activation->b);
#define RUN(kind) each_row(kind, a, b, rows, count, column, channels)
  WITH_ACTIVATION(activation->kind, RUN)
}

void activate_pixels(const Activation *activation, float *first, i64 count, i64 pixel_stride, i64 channels) {
  if (pixel_stride == channels) channels *= count, count = 1;
  for (i64 pixel = 0; pixel < count; pixel++) activate_rows(activation, &first, 1, pixel * pixel_stride, channels);
}

EXPORT_SIZE(Activation);
EXPORT_VALUE(IDENTITY);
EXPORT_VALUE(RELU);
EXPORT_VALUE(CLAMP);
EXPORT_VALUE(HARDSWISH);
EXPORT_VALUE(HARDSIGMOID);
EXPORT_VALUE(LEAKY_RELU);
EXPORT_VALUE(SIGMOID);
EXPORT_VALUE(SILU);
EXPORT_VALUE(TANH);
EXPORT_VALUE(GELU);
EXPORT_VALUE(GELU_TANH);
EXPORT_VALUE(MISH);
EXPORT_VALUE(ELU);

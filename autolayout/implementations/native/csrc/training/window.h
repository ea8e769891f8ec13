// A window that slides over an image of three axes, and the walk over the pixels that it connects.
#pragma once

#include "common.h"

#define MOST_WINDOW_TAPS 1024  // of a window that is walked
#define LONGEST_KERNEL 64

// Output position o reads input position o * stride - padding + tap * dilation, wherever that lies inside the input.
typedef struct {
  i64 input, output, kernel, stride, padding, dilation;
} Axis;

typedef struct {
  i64 batch;
  Axis depth, height, width;
} Window;

INLINE i64 taps_of(const Window *w) { return w->depth.kernel * w->height.kernel * w->width.kernel; }
INLINE i64 input_rows(const Window *w) { return w->batch * w->depth.input * w->height.input; }
INLINE i64 output_rows(const Window *w) { return w->batch * w->depth.output * w->height.output; }

// Evenly spaced pixels of one row that all use the same taps. Pixels are counted from the start of the batch.
// A forward walk goes over the output, and its sources are in the input. A backward walk does the reverse.
typedef struct {
  i64 pixel, step, length;
  i64 source_step;  // from one pixel's sources to the next one's
  i64 count;        // of the taps that do not fall in the padding
  i64 sources[MOST_WINDOW_TAPS], taps[MOST_WINDOW_TAPS];
} Run;

typedef void Visit(const void *context, const Run *run);

// Visit every pixel of some rows once, in runs. The window has at most MOST_WINDOW_TAPS taps, and LONGEST_KERNEL along
// an axis.
void walk_rows(const Window *window, int backward, i64 first, i64 end, Visit *visit, const void *context);

// The walk over a window's pixels. Kernels that use it never test for padding, and do no work there.
//
// Contract: see training/window.h. Strides and dilations are positive.
#include "window.h"

typedef struct {
  i64 count;
  int clipped;  // some tap was left out because it fell outside the image
  i64 sources[LONGEST_KERNEL], taps[LONGEST_KERNEL];
} Reach;

INLINE void find_reach(const Axis *axis, int backward, i64 position, Reach *reach) {
  reach->count = reach->clipped = 0;
  for (i64 tap = 0; tap < axis->kernel; tap++) {
    i64 shift = tap * axis->dilation - axis->padding;
    i64 source = backward ? position - shift : position * axis->stride + shift;
    if (backward && axis->stride > 1) {
      if (source % axis->stride) continue;
      source /= axis->stride;
    }
    if (source < 0 || source >= (backward ? axis->output : axis->input)) {
      reach->clipped = 1;
      continue;
    }
    reach->sources[reach->count] = source;
    reach->taps[reach->count++] = tap;
  }
}

INLINE i64 extent(const Axis *axis, int of_input) { return of_input ? axis->input : axis->output; }

void walk_rows(const Window *window, int backward, i64 first, i64 end, Visit *visit, const void *context) {
  const Axis *depth = &window->depth, *height = &window->height, *width = &window->width;
  i64 columns = extent(width, backward), source_columns = extent(width, !backward);
  Reach deep, high, wide;
  Run run;
  run.step = backward ? width->stride : 1;
  run.source_step = backward ? 1 : width->stride;
  for (i64 row = first; row < end; row++) {
    i64 plane = row / extent(height, backward), image = plane / extent(depth, backward);
    find_reach(depth, backward, plane % extent(depth, backward), &deep);
    find_reach(height, backward, row % extent(height, backward), &high);
    for (i64 phase = 0; phase < run.step; phase++) {
      for (i64 column = phase; column < columns; column += run.length * run.step) {
        find_reach(width, backward, column, &wide);
        run.pixel = row * columns + column;
        run.length = wide.clipped ? 1 : divide_up(columns - column, run.step);
        if (!wide.clipped && wide.count) {
          i64 farthest = larger(wide.sources[0], wide.sources[wide.count - 1]);
          run.length = smaller(run.length, divide_up(source_columns - farthest, run.source_step));
        }
        i64 count = 0;
        for (i64 d = 0; d < deep.count; d++) {
          for (i64 h = 0; h < high.count; h++) {
            i64 source_row =
                (image * extent(depth, !backward) + deep.sources[d]) * extent(height, !backward) + high.sources[h];
            i64 tap_row = deep.taps[d] * height->kernel + high.taps[h];
            for (i64 w = 0; w < wide.count; w++, count++) {
              run.sources[count] = source_row * source_columns + wide.sources[w];
              run.taps[count] = tap_row * width->kernel + wide.taps[w];
            }
          }
        }
        run.count = count;
        visit(context, &run);
      }
    }
  }
}

EXPORT_SIZE(Axis);
EXPORT_SIZE(Window);
EXPORT_VALUE(MOST_WINDOW_TAPS);
EXPORT_VALUE(LONGEST_KERNEL);

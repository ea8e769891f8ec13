// A block of a weight gradient as one matrix product, for any window.
//
// Contract: see weight_sums.h. A step's pixels are copied side by side: those of grad once, and those of x once for
// each tap, with zeros for the padding. `step` is at most LONGEST_STEP.
#include "weight_sums.h"

#define LONGEST_STEP 128
#define CHUNK 256  // columns of the product that are copied at a time

typedef struct {
  i64 depth, height, width, pixel;  // where an output's window starts in the input, but for the padding
} Corner;

i64 direct_scratch(const WeightGradient *call) {
  return call->step * (spread(call->output_block) + spread(CHUNK + LANES));
}

// It may write up to a whole vector.
INLINE void copy_row(float *to, const float *from, i64 count) {
  i64 i = 0;
  _Pragma("GCC unroll 2") for (; i + LANES <= count; i += LANES) store(to + i, load(from + i));
  if (i < count) store(to + i, load_first(from + i, (count - i) & (LANES - 1)));
}

static void find_corners(const Window *window, i64 first, i64 count, Corner *corners) {
  const Axis *depth = &window->depth, *height = &window->height, *width = &window->width;
  i64 row = first / width->output, plane = row / height->output;
  i64 w = first % width->output, h = row % height->output, d = plane % depth->output, image = plane / depth->output;
  for (Corner *corner = corners; corner < corners + count; corner++) {
    *corner = (Corner){d * depth->stride, h * height->stride, w * width->stride, 0};
    corner->pixel =
        ((image * depth->input + corner->depth) * height->input + corner->height) * width->input + corner->width;
    if (++w < width->output) continue;
    w = 0;
    if (++h < height->output) continue;
    h = 0;
    if (++d < depth->output) continue;
    d = 0;
    image++;
  }
}

// Copy `channels` floats for each pixel and each of `taps` taps. Several taps must lie side by side in the input.
static void copy_taps(const WeightGradient *call, Tap tap, i64 taps, const Corner *corners, i64 pixels, const float *x,
                      i64 channels, float *to, i64 row_stride) {
  const Window *window = &call->window;
  uint64_t depth = (uint64_t)window->depth.input, height = (uint64_t)window->height.input;
  i64 width = window->width.input, x_stride = call->x_stride, length = taps * channels;
  i64 shift = (tap.depth * window->height.input + tap.height) * width + tap.width;
  for (const Corner *corner = corners; corner < corners + pixels; corner++, to += row_stride) {
    i64 left = corner->width + tap.width;
    int has_row = (uint64_t)(corner->height + tap.height) < height && (uint64_t)(corner->depth + tap.depth) < depth;
    if (has_row && left >= 0 && left + taps <= width) {
      copy_row(to, x + (corner->pixel + shift) * x_stride, length);
      continue;
    }
    for (i64 i = 0; i < length; i += LANES) store(to + i, splat(0.0f));
    i64 begin = larger(0, -left), end = smaller(taps, width - left);
    if (has_row && begin < end)
      copy_row(to + begin * channels, x + (corner->pixel + shift + begin) * x_stride, (end - begin) * channels);
  }
}

// Copy `width` columns of the product's right-hand matrix, from the column `first` on.
static void copy_columns(const WeightGradient *call, const Block *block, const Corner *corners, i64 pixels, i64 first,
                         i64 width, float *to, i64 row_stride) {
  for (i64 column = 0; column < width;) {
    const Tap *tap = call->taps + (first + column) / block->inputs;
    i64 channel = (first + column) % block->inputs, channels = smaller(block->inputs - channel, width - column),
        taps = 1;
    while (channels == call->x_stride && column + (taps + 1) * channels <= width &&
           tap[taps].width == tap->width + taps && tap[taps].height == tap->height && tap[taps].depth == tap->depth) {
      taps++;
    }
    copy_taps(call, *tap, taps, corners, pixels, block->x + channel, channels, to + column, row_stride);
    column += taps * channels;
  }
}

// Whether the product can read an image's rows where they lie: in whole vectors, and close enough to share the cache.
INLINE int is_readable(i64 channels, i64 row_stride) { return channels % LANES == 0 && row_stride < 128; }

INLINE int is_pointwise(const Axis *axis) { return axis->kernel == 1 && axis->stride == 1 && !axis->padding; }

void direct_sums(const WeightGradient *call, const Block *block, float *scratch) {
  const Window *window = &call->window;
  i64 all = output_rows(window) * window->width.output, columns = call->tap_count * block->inputs;
  i64 first = share_start(all, call->parts, block->part), end = share_start(all, call->parts, block->part + 1);
  i64 steps = divide_up(end - first, call->step);
  int pointwise = is_pointwise(&window->depth) && is_pointwise(&window->height) && is_pointwise(&window->width);
  int copies_grad = !is_readable(block->outputs, call->grad_stride);
  int copies_x = !(pointwise && is_readable(block->inputs, call->x_stride));
  i64 a_stride = copies_grad ? spread(block->outputs) : call->grad_stride;
  i64 b_stride = copies_x ? spread(smaller(columns, CHUNK) + LANES) : call->x_stride;
  float *x_copy = scratch + call->step * spread(block->outputs);
  Corner corners[LONGEST_STEP];
  for (i64 step = 0; step < steps; step++) {
    i64 pixel = first + share_start(end - first, steps, step);
    i64 next = first + share_start(end - first, steps, step + 1), pixels = next - pixel;
    const float *grad = block->grad + pixel * call->grad_stride;
    if (copies_x) find_corners(window, pixel, pixels, corners);
    for (i64 p = 0; copies_grad && p < pixels; p++)
      copy_row(scratch + p * a_stride, grad + p * call->grad_stride, block->outputs);
    i64 coming = smaller(pixels, end - next);
    Upcoming upcoming[2] = {{block->grad, next * call->grad_stride, coming, call->grad_stride, block->outputs},
                            {block->x, next * call->x_stride, pointwise ? coming : 0, call->x_stride, block->inputs}};
    for (i64 chunk = 0; chunk < columns; chunk += CHUNK) {
      i64 width = smaller(CHUNK, columns - chunk);
      if (copies_x) copy_columns(call, block, corners, pixels, chunk, width, x_copy, b_stride);
      outer_products(block->outputs, width, pixels, copies_grad ? scratch : grad, a_stride,
                     copies_x ? x_copy : block->x + pixel * b_stride, b_stride, block->sums + chunk, block->row_stride,
                     step > 0, chunk + width == columns ? upcoming : NULL);
    }
  }
}

EXPORT_VALUE(LONGEST_STEP);

// A pointwise convolution, a depthwise one and perhaps another pointwise one, a band of rows at a time.
//
// The wide tensors between them never leave the core's cache. A task takes one stripe of an image's rows, and keeps the
// expanded rows that its next band needs again. `second` is added to the last pointwise convolution, as in conv.c.
// Contract: the images have one plane. The pointwise convolutions are planned for one thread, and `project.outputs` is
// 0 if there is only one. Each thread's scratch memory holds `expanded_rows` rows of the depthwise convolution's input,
// which are enough for one band, and then `band` rows of its result.
#include "conv.h"
#include "depthwise.h"

typedef struct {
  i64 stripes, band, expanded_rows;
  Conv expand, project;
  Depthwise depthwise;
} Bottleneck;

INLINE View rows_from(View view, i64 image, i64 pixel) {
  return view.data ? (View){pixel_at(view, image, pixel), 0, view.pixel_stride} : view;
}

static void multiply_pixels(const Conv *planned, View out, View in, View residual, i64 pixels) {
  Conv c = *planned;
  c.in.width = c.out.width = pixels;
  c.block = divide_up(pixels, divide_up(pixels, c.block));
  Call call = {.out = out, .in = in, .second = residual, .images = 1, .threads = 1};
  al_conv(&call, &c);
}

static void run_stripe(const void *context, i64 task, i64 worker) {
  const Call *call = ((const Job *)context)->call;
  const Bottleneck *b = ((const Job *)context)->arguments;
  const Depthwise *whole = &b->depthwise;
  const i64 image = task / b->stripes, stripe = task % b->stripes, channels = whole->channels;
  const i64 last = whole->out.height * (stripe + 1) / b->stripes, in_row = whole->in.width * channels;
  const i64 reach = (whole->kernel.height - 1) * whole->dilation.height + 1;
  const View expanded = {call->scratch + worker * call->scratch_size, 0, channels}, none = {0};
  const View filtered = {expanded.data + b->expanded_rows * in_row, 0, channels};
  i64 held_begin = 0, held_end = 0;  // the rows of the input that `expanded` holds
  for (i64 y = whole->out.height * stripe / b->stripes; y < last; y += b->band) {
    const i64 rows = smaller(b->band, last - y), top = y * whole->stride.height - whole->padding.height;
    const i64 begin = smaller(larger(top, 0), whole->in.height);
    const i64 end = larger(begin, smaller(top + (rows - 1) * whole->stride.height + reach, whole->in.height));
    const i64 kept = larger(held_end - begin, 0);
    if (kept) memmove(expanded.data, expanded.data + (begin - held_begin) * in_row, (size_t)(4 * kept * in_row));
    if (begin + kept < end) {
      multiply_pixels(&b->expand, rows_from(expanded, 0, kept * whole->in.width),
                      rows_from(call->in, image, (begin + kept) * whole->in.width), none,
                      (end - begin - kept) * whole->in.width);
    }
    held_begin = begin, held_end = end;

    Depthwise d = *whole;
    d.in.height = end - begin, d.out.height = rows, d.padding.height = begin - top;
    const View out = rows_from(call->out, image, y * d.out.width);
    Call band = {.out = b->project.outputs ? filtered : out, .in = expanded, .images = 1, .threads = 1};
    al_depthwise(&band, &d);
    if (b->project.outputs) {
      multiply_pixels(&b->project, out, filtered, rows_from(call->second, image, y * d.out.width), rows * d.out.width);
    }
  }
}

EXPORT void al_bottleneck(const Call *call, const Bottleneck *b) {
  run_tasks(call, b, call->threads, call->images * b->stripes, run_stripe);
}

EXPORT_SIZE(Bottleneck);

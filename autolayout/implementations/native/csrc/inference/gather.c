// Copy pixels from wherever tables say: padding, cropping, nearest resizing, shuffles, and conversion from NCHW.
//
// out[z][y][x][c] = in[offsets of z + y + x + c], or `fill` where one of the first three is negative.
// Contract: `offsets` lists those of the depth, the height, the width and then the channels, in floats. `channel_step`
// is their spacing if the channels' are evenly spaced from zero, or else 0. Only the image stride of `in` is used.
#include "call.h"

typedef struct {
  Extent out;
  i64 channels, channel_step;
  const i64 *offsets;
  double fill;
} Gather;

INLINE void copy_row(const i64 channels, const i64 step, const Gather *g, const float *in, float *out,
                     i64 pixel_stride) {
  const i64 *columns = g->offsets + g->out.depth + g->out.height, *by_channel = columns + g->out.width;
  const float fill = (float)g->fill;
  for (i64 x = 0, width = g->out.width; x < width; x++, out += pixel_stride) {
    if (!in || columns[x] < 0) {
      for (i64 c = 0; c < channels; c++) out[c] = fill;
      continue;
    }
    const float *from = in + columns[x];
    if (step == 1 && channels >= LANES) {
      for (i64 c = 0; c < channels - LANES; c += LANES) store(out + c, load(from + c));
      store(out + channels - LANES, load(from + channels - LANES));
    } else if (step == 1 && channels > 3) {
      store_first(out, load_first(from, channels), channels);
    } else if (step) {
      _Pragma("GCC unroll 4") for (i64 c = 0; c < channels; c++) out[c] = from[c * step];
    } else {
      _Pragma("GCC unroll 4") for (i64 c = 0; c < channels; c++) out[c] = from[by_channel[c]];
    }
  }
}

static void gather_row(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Gather *g = ((const Job *)context)->arguments;
  i64 rows = g->out.depth * g->out.height, image = task / rows, row = task % rows;
  i64 z = g->offsets[row / g->out.height], y = g->offsets[g->out.depth + row % g->out.height];
  const float *in = z < 0 || y < 0 ? NULL : pixel_at(call->in, image, 0) + z + y;
  float *out = pixel_at(call->out, image, row * g->out.width);
  if (g->channels == 3) {  // colour images, for which the loop over channels would cost more than the copy
    copy_row(3, g->channel_step, g, in, out, call->out.pixel_stride);
  } else if (g->channels == 1) {
    copy_row(1, 1, g, in, out, call->out.pixel_stride);
  } else {
    copy_row(g->channels, g->channel_step, g, in, out, call->out.pixel_stride);
  }
}

EXPORT void al_gather(const Call *call, const Gather *g) {
  i64 threads = threads_for(call, call->images * pixels_in(g->out) * g->channels);
  run_tasks(call, g, threads, call->images * g->out.depth * g->out.height, gather_row);
}

EXPORT_SIZE(Gather);

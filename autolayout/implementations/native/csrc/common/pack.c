// Pack a convolution's weights into panels, as product.h describes them.
//
// Contract: the weight from input channel i to output channel o of group g, at tap t, is
// `source[g * group_stride + o * output_stride + i * input_stride + tap_offsets[t]]`. `packed` has room for
// groups * taps * inputs * outputs floats, with outputs rounded up to whole vectors.
#include "product.h"

static void pack_panel(const Pack *p, const float *source, float *packed, i64 first, i64 width) {
  i64 lanes = smaller(p->outputs, LANES);
  for (i64 input = 0; input < p->inputs; input++) {
    for (i64 v = 0; v < width; v++) {
      const float *from = source + vector_start(first + v, p->outputs) * p->output_stride + input * p->input_stride;
      for (i64 tap = 0; tap < p->taps; tap++) {
        float *to = packed + ((tap * p->inputs + input) * width + v) * LANES;
        const float *column = from + p->tap_offsets[tap];
        if (lanes == LANES) {
          UNROLL for (int lane = 0; lane < LANES; lane++) to[lane] = column[lane * p->output_stride];
        } else {
          for (int lane = 0; lane < LANES; lane++) to[lane] = lane < lanes ? column[lane * p->output_stride] : 0.0f;
        }
      }
    }
  }
}

static void pack_unit(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const Pack *p = arguments;
  i64 vectors = divide_up(p->outputs, LANES), group = task / units_in(vectors), unit = task % units_in(vectors);
  for (i64 v = unit_start(unit, vectors); v < unit_start(unit + 1, vectors); v += panel_width(vectors - v)) {
    float *packed = p->packed + (group * vectors + v) * LANES * p->taps * p->inputs;
    pack_panel(p, p->source + group * p->group_stride, packed, v, panel_width(vectors - v));
  }
}

EXPORT void al_pack(const Pack *p, Workspace *workspace) {
  i64 threads = smaller(workspace->threads, 1 + p->groups * p->outputs * p->inputs * p->taps / 16384);
  parallel(threads, p->groups * units_in(divide_up(p->outputs, LANES)), pack_unit, p);
}

EXPORT i64 al_panel_channels(void) { return PANEL * LANES; }

EXPORT_SIZE(Pack);

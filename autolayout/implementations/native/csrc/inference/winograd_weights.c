// Transform a convolution's weights for winograd.c.
//
// Contract: `packed` is as pack.c leaves it. Each panel's [tap][input] becomes [plane][piece][input] in `transformed`.
#include "winograd.h"

INLINE void transform_kernel(const int size, const vec g[3], vec u[6]) {
  if (size == 1) {
    u[0] = g[0];
    return;
  }
  u[size + 1] = g[2];
  if (size == 2) {
    u[0] = g[0], u[1] = (g[0] + g[2] + g[1]) * 0.5f, u[2] = (g[0] + g[2] - g[1]) * 0.5f;
    return;
  }
  const float over_p = 1 / (2 * P * P * (P * P - Q * Q)), over_q = 1 / (2 * Q * Q * (Q * Q - P * P));
  vec even_p = g[0] + P * P * g[2], even_q = g[0] + Q * Q * g[2];
  u[0] = g[0] * (1 / (P * P * Q * Q));
  u[1] = (even_p + P * g[1]) * over_p, u[2] = (even_p - P * g[1]) * over_p;
  u[3] = (even_q + Q * g[1]) * over_q, u[4] = (even_q - Q * g[1]) * over_q;
}

typedef struct {
  float *transformed;
  const float *packed;
  i64 tile_height, tile_width;
  Extent kernel;
  i64 groups, inputs, outputs;
} WinogradWeights;

INLINE void transform_panel(const int tile_height, const int tile_width, const WinogradWeights *w, const float *from,
                            float *to, i64 width) {
  const int rows = tile_height == 1 ? 1 : 3, down = span_of(tile_height);
  const Extent pieces = pieces_of(tile_height, w->kernel);
  const i64 tap = w->inputs * width * LANES, plane = pixels_in(pieces) * tap, row = w->kernel.width;
  for (i64 k = 0; k < pixels_in(pieces); k++) {
    const i64 column = k % pieces.width * 3, first = k / pieces.width * rows * row + column;
    for (i64 at = 0; at < tap; at += LANES) {
      vec half[6][3], g[3], u[6];
      UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < 3; j++) {
          g[j] = tile_height > 1 || column + j < row ? load(from + (first + i * 3 + j) * tap + at) : splat(0.0f);
        }
        transform_kernel(tile_width, g, u);
        UNROLL for (int j = 0; j < tile_width + 2; j++) half[j][i] = u[j];
      }
      for (int j = 0; j < tile_width + 2; j++) {
        transform_kernel(tile_height, half[j], u);
        UNROLL for (int i = 0; i < down; i++) store(to + (j * down + i) * plane + k * tap + at, u[i]);
      }
    }
  }
}

static void transform_unit(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const WinogradWeights *w = arguments;
  i64 vectors = divide_up(w->outputs, LANES), group = task / units_in(vectors), unit = task % units_in(vectors);
  for (i64 v = unit_start(unit, vectors); v < unit_start(unit + 1, vectors); v += panel_width(vectors - v)) {
    const i64 at = (group * vectors + v) * w->inputs * LANES, width = panel_width(vectors - v);
    const float *from = w->packed + at * pixels_in(w->kernel);
    float *to = w->transformed +
                at * planes_in(w->tile_height, w->tile_width) * pixels_in(pieces_of(w->tile_height, w->kernel));
    if (w->tile_height == 1) {
      transform_panel(1, 4, w, from, to, width);
    } else if (w->tile_height == 2) {
      transform_panel(2, 2, w, from, to, width);
    } else {
      transform_panel(4, 4, w, from, to, width);
    }
  }
}

EXPORT void al_winograd_weights(const WinogradWeights *w, Workspace *workspace) {
  parallel(workspace->threads, w->groups * units_in(divide_up(w->outputs, LANES)), transform_unit, w);
}

EXPORT_SIZE(WinogradWeights);

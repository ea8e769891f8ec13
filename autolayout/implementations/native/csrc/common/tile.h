// The last step of a matrix product, for sums that are in registers. product.c and sparse.c share it.
#pragma once

#include "product.h"

// Start fetching some vectors, `column` floats into a row. They may lie past the row's end, which is harmless.
INLINE void fetch_soon(const float *row, i64 column, const int vectors) {
  UNROLL for (int at = 0; at < vectors * LANES; at += 16) {
    __builtin_prefetch((const void *)((uintptr_t)row + (uintptr_t)(4 * (column + at))), 0, 2);
  }
}

#define EACH_SUM UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
#define SUM sums[r * V + v]
#define PLACE (v == V - 1 ? last : v * LANES)

// Apply all that follows the sum to R rows of V vectors, from row `row` on, and store `lanes` lanes of each vector.
INLINE void finish_tile(const int R, const int V, i64 lanes, const Product *p, i64 row, vec *sums) {
  const i64 column = p->column, last = p->last;
  if (p->scale) EACH_SUM SUM *= load(p->scale + PLACE);
  // Each chunk is summed from zero and then added, which rounds less than one long running sum.
  if (p->resume) {
    EACH_SUM SUM += load_first(p->out[row + r] + column + PLACE, lanes);
  } else if (p->bias) {
    EACH_SUM SUM += load(p->bias + PLACE);
  }
  if (p->residual) EACH_SUM SUM += load_first(p->residual[row + r] + column + PLACE, lanes);
  if (p->activation && p->activation->kind == RELU) {
    EACH_SUM SUM = activate(RELU, SUM, SUM, SUM);
  } else if (p->activation && p->activation->kind == CLAMP) {
    vec low = splat((float)p->activation->a), high = splat((float)p->activation->b);
    EACH_SUM SUM = activate(CLAMP, SUM, low, high);
  } else if (p->activation && p->activation->kind == HARDSWISH) {
    EACH_SUM SUM = activate(HARDSWISH, SUM, SUM, SUM);
  }
  float *const *results = p->out + row;
  UNROLL for (int r = 0; r < R; r++) {
    float *out = results[r] + column;
    UNROLL for (int v = 0; v < V; v++) store_first(out + PLACE, SUM, lanes);
  }
}

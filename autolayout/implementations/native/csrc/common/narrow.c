// A matrix product with very few output channels, such as the last layer of an image-to-image network.
//
// Its vectors run along the input channels, and are summed across their lanes at the end.
// Contract: that of product.h, with `lanes` output channels, except that `depth` is a multiple of LANES, the weights
// are stored as [tap][input vector][output channel][lane], and every activation is left to the caller.
#include "product.h"

#define ROWS 4
#define COLUMNS 3

INLINE void multiply_columns(const int C, const Product *p, i64 first) {
  for (i64 row = 0; row < p->count; row += ROWS) {
    vec sums[ROWS][COLUMNS] = {0};
    const float *weights = p->weights + first * LANES;
    for (i64 tap = 0; tap < p->taps; tap++) {
      const float *rows[ROWS];
      UNROLL for (int r = 0; r < ROWS; r++) {
        rows[r] = p->rows[tap * p->tap_stride + smaller(row + r, p->count - 1)] + p->offset;
      }
      for (i64 k = 0; k < p->depth; k += LANES, weights += p->lanes * LANES) {
        vec right[COLUMNS];
        UNROLL for (int c = 0; c < C; c++) right[c] = load(weights + c * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
          vec left = in_register(load(rows[r] + k));
          UNROLL for (int c = 0; c < C; c++) sums[r][c] = multiply_add(left, right[c], sums[r][c]);
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      if (row + r >= p->count) break;
      UNROLL for (int c = 0; c < C; c++) {
        i64 column = p->column + first + c;
        float sum = sum_lanes(sums[r][c]) + (p->resume ? p->out[row + r][column] : p->bias[first + c]);
        p->out[row + r][column] = p->residual ? sum + p->residual[row + r][column] : sum;
      }
    }
  }
}

void multiply_narrow(const Product *p) {
  for (i64 first = 0; first < p->lanes; first += COLUMNS) {
    switch (p->lanes - first) {
      case 1: multiply_columns(1, p, first); break;
      case 2: multiply_columns(2, p, first); break;
      default: multiply_columns(3, p, first);
    }
  }
}

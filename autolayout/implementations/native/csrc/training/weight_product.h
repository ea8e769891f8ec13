// The matrix product behind the weight gradients.
#pragma once

#include "common.h"

// Rows that will be needed next. A product fetches them into the cache, a few with each of its tiles.
typedef struct {
  const float *base;
  i64 at, rows, row_stride, length;
} Upcoming;

// c[i][j] = sum over k of a[k][i] * b[k][j], added to c if `add` is set. Rows of a and b are read to a whole vector.
// `upcoming` is null, or two ranges, which are used up.
void outer_products(i64 rows, i64 columns, i64 depth, const float *a, i64 a_stride, const float *b, i64 b_stride,
                    float *c, i64 c_stride, int add, Upcoming *upcoming);

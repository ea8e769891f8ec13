// The matrix product of product.h for a left matrix with many zeros, such as a ReLU leaves. It skips them.
//
// The sums are added in the same order, so both products give equal results. That holds for weights that are not
// finite too.
#pragma once

#include "product.h"

#define MOST_SPARSE_VECTORS 12

// Memory that will be needed next: `rows` rows of `length` floats. It need not exist.
typedef struct {
  uintptr_t first;
  i64 rows, row_stride, length;
} Ahead;

// Estimate, from some of its rows, how long the sparse product takes where the dense one takes 1. `half_zero_time` is
// that ratio for many long rows that are half zeros.
float sparse_time(const Product *product, double half_zero_time);

// Return how many vectors to give multiply_sparse next, or 0 if the dense product is faster. `wanted` vectors remain to
// be computed, and `vectors_left` are packed from here on.
i64 sparse_width(float time, i64 wanted, i64 vectors_left);

// Compute `vectors` vectors, which are whole panels of PANEL, with weights that lie `panel_stride` floats apart.
// There is at least one tap. `ahead` is fetched meanwhile, in place of the product's `upcoming` and `next_column`.
void multiply_sparse(const Product *product, i64 vectors, i64 panel_stride, Ahead ahead);

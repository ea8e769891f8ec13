// Products of matrices that are both computed at run time, and that may have any strides.
//
// One operand is copied into a panel: `width` vectors for each step of the sum. The other is read where it lies, one
// number at a time. The result is a panel too. So the heads of an attention layer are never split or merged by a copy.
#pragma once

#include "../common/product.h"
#include "call.h"

// Where each position along one axis lies, in floats.
typedef struct {
  const i64 *offsets;
  i64 count;
  i64 adjacent;  // each offset is one more than the last
} Table;

// Element (i, j) of matrix n lies at starts[n] + rows.offsets[i] + columns.offsets[j].
typedef struct {
  const i64 *starts;
  Table rows, columns;
} Matrices;

INLINE Table part_of(Table table, i64 first, i64 most) {
  return (Table){table.offsets + first, smaller(most, table.count - first), table.adjacent};
}

// Fill a panel, with `along` in its lanes and a row for each position of `down`. Spare lanes are zero, or repeat
// another.
void load_panel(vec *panel, const float *data, Table along, Table down);

// The reverse. Spare lanes are not stored.
void store_panel(const vec *panel, float *data, Table along, Table down);

// out[i] = out[i] * keep + the sum over k of left[rows[i] + depth[k]] * right[k], for rows of `width` <= PANEL vectors.
// `keep` is one such row, or NULL to overwrite `out`.
void multiply_strided(vec *out, const float *left, Table rows, Table depth, const vec *right, i64 width,
                      const vec *keep);

// Cut `count` lanes into `blocks` shares of whole vectors, and return one.
INLINE Table block_of(Table table, i64 block, i64 blocks) {
  i64 vectors = divide_up(table.count, LANES), first = vectors * block / blocks;
  return part_of(table, first * LANES, (vectors * (block + 1) / blocks - first) * LANES);
}

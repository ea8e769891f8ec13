// The matrix product behind the weight gradients: a sum of outer products, a tile of registers at a time.
//
// Contract: see outer_products in weight_product.h. Only `rows` by `columns` floats of c are touched.
#include "weight_product.h"

#define ROWS 6
#if LANES == 16 || defined(__aarch64__)  // these have 32 registers
#define VECTORS 4
#else
#define VECTORS 2
#endif

typedef struct {
  i64 depth, a_stride, b_stride, c_stride;
  int add;
  Upcoming *upcoming;
  i64 rows_fetched[2];  // with each tile
} OuterProducts;

static void fetch_some(const OuterProducts *product) {
  for (int which = 0; which < 2; which++) {
    Upcoming *range = product->upcoming + which;
    for (i64 n = smaller(range->rows, product->rows_fetched[which]); n > 0;
         n--, range->rows--, range->at += range->row_stride) {
      for (i64 i = 0; i < range->length; i += 16) fetch(range->base, range->at + i);
    }
  }
}

// `kept` of the tile's rows exist, and `last` lanes of its last vector.
INLINE void tile(const OuterProducts *product, int rows, int vectors, const float *a, const float *b, float *c,
                 i64 kept, i64 last) {
  if (product->upcoming) fetch_some(product);
  vec sums[ROWS][VECTORS];
  i64 a_stride = product->a_stride, b_stride = product->b_stride, c_stride = product->c_stride;
  UNROLL for (int r = 0; r < rows; r++) {
    if (r < kept) __builtin_prefetch(c + r * c_stride + (vectors - 1) * LANES, 1);
    UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0.0f);
  }
  _Pragma("GCC unroll 2") for (i64 k = product->depth; k > 0; k--, a += a_stride, b += b_stride) {
    vec columns[VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) columns[v] = load(b + v * LANES);
    UNROLL for (int r = 0; r < rows; r++) { UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += a[r] * columns[v]; }
  }
  int add = product->add;
  UNROLL for (int r = 0; r < rows; r++) {
    if (r >= kept) break;
    UNROLL for (int v = 0; v < vectors; v++) {
      float *to = c + r * c_stride + v * LANES;
      i64 count = v == vectors - 1 ? last : LANES;
      store_first(to, add ? sums[r][v] + load_first(to, count) : sums[r][v], count);
    }
  }
}

INLINE void row_of_tiles(const OuterProducts *product, int rows, i64 kept, i64 columns, const float *a, const float *b,
                         float *c) {
  i64 j = 0;
  for (; j + (VECTORS - 1) * LANES < columns; j += VECTORS * LANES) {
    tile(product, rows, VECTORS, a, b + j, c + j, kept, columns - j - (VECTORS - 1) * LANES);
  }
  for (; VECTORS > 2 && j + LANES < columns; j += 2 * LANES)
    tile(product, rows, 2, a, b + j, c + j, kept, columns - j - LANES);
  if (j < columns) tile(product, rows, 1, a, b + j, c + j, kept, columns - j);
}

void outer_products(i64 rows, i64 columns, i64 depth, const float *a, i64 a_stride, const float *b, i64 b_stride,
                    float *c, i64 c_stride, int add, Upcoming *upcoming) {
  OuterProducts product = {depth, a_stride, b_stride, c_stride, add, upcoming, {0, 0}};
  i64 tiles = divide_up(rows, ROWS) * divide_up(columns, VECTORS * LANES);
  for (int which = 0; upcoming && which < 2; which++)
    product.rows_fetched[which] = divide_up(upcoming[which].rows, tiles);
  for (i64 i = 0; i < rows;) {
    i64 left = rows - i;
    // Two tiles of four rows keep the multipliers busier than one of six and one of two.
    if (left > 8 || left == 5 || left == 6) {
      row_of_tiles(&product, ROWS, left, columns, a + i, b, c + i * c_stride);
      i += ROWS;
    } else if (left > 2) {
      row_of_tiles(&product, 4, left, columns, a + i, b, c + i * c_stride);
      i += 4;
    } else {
      row_of_tiles(&product, 2, left, columns, a + i, b, c + i * c_stride);
      i += 2;
    }
  }
}

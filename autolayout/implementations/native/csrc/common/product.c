// One panel of a matrix product, in tiles whose sums stay in registers. product.h states the contract.
#include "tile.h"

#define MOST_ROWS 8

INLINE void add_step(const int R, const int V, vec *sums, const float *const rows[MOST_ROWS], i64 k,
                     const float *weights) {
  vec right[WIDEST_PANEL];
  UNROLL for (int v = 0; v < V; v++) right[v] = load(weights + v * LANES);
  UNROLL for (int r = 0; r < R; r++) {
    vec left = splat(rows[r][k]);
    UNROLL for (int v = 0; v < V; v++) SUM = multiply_add(left, right[v], SUM);
  }
}

// Compute `tiles` tiles of R rows by V vectors, from row `row` on. With `partial`, the one vector is not full.
INLINE void multiply_tiles(const int R, const int V, const int partial, const Product *p, i64 row, i64 tiles,
                           uintptr_t ahead, uintptr_t ahead_step) {
  for (const i64 end = row + tiles * R; row < end; row += R) {
    OPAQUE(row);
    vec sums[MOST_ROWS * WIDEST_PANEL];
    EACH_SUM SUM = splat(0.0f);
    if (p->next_column) {
      UNROLL for (int r = 0; r < R; r++) fetch_soon(p->out[row + r], p->next_column, V);
      if (p->residual) UNROLL for (int r = 0; r < R; r++) fetch_soon(p->residual[row + r], p->next_column, V);
    }

    const float *weights = p->weights, *const *table = p->rows + row;
    for (i64 taps = p->taps; taps; taps--, table += p->tap_stride) {
      OPAQUE(table);
      const float *rows[MOST_ROWS];
      UNROLL for (int r = 0; r < R; r++) rows[r] = table[r];
      i64 k = p->offset;
      const i64 stop = k + p->depth - 3;
      for (; k < stop; k += 4, weights += 4 * V * LANES) {
        OPAQUE(k);
        OPAQUE(weights);
        OPAQUE(ahead);
        __builtin_prefetch((const void *)ahead, 0, 2);
        __builtin_prefetch((const void *)(ahead + ahead_step), 0, 2);
        ahead += 2 * ahead_step;
        UNROLL for (int step = 0; step < 4; step++) add_step(R, V, sums, rows, k + step, weights + step * V * LANES);
      }
      for (; k < stop + 3; k++, weights += V * LANES) {
        OPAQUE(k);
        OPAQUE(weights);
        add_step(R, V, sums, rows, k, weights);
      }
    }
    finish_tile(R, V, partial ? p->lanes : LANES, p, row, sums);
  }
}

typedef void Tiles(const Product *, i64 row, i64 tiles, uintptr_t ahead, uintptr_t ahead_step);

// One function for each shape of tile. A width of 0 stands for one vector that is not full.
#define DEFINE(R, V)                                                                                   \
  static void tiles_##R##_##V(const Product *p, i64 row, i64 tiles, uintptr_t ahead, uintptr_t step) { \
    multiply_tiles(R, V ? V : 1, !V, p, row, tiles, ahead, step);                                      \
  }
#define ENTRY(R, V) [V][R] = tiles_##R##_##V,
#define UP_TO_4(F, V) F(1, V) F(2, V) F(3, V) F(4, V)
#define UP_TO_6(F, V) UP_TO_4(F, V) F(5, V) F(6, V)
#define UP_TO_8(F, V) UP_TO_6(F, V) F(7, V) F(8, V)
#if PANEL == 4
#define SHAPES(F) UP_TO_6(F, 0) UP_TO_8(F, 1) UP_TO_8(F, 2) UP_TO_8(F, 3) UP_TO_6(F, 4)
static const i64 most_rows[] = {6, 8, 8, 8, 6};
#else
#define SHAPES(F) UP_TO_6(F, 0) UP_TO_8(F, 1) UP_TO_6(F, 2) UP_TO_4(F, 3)
static const i64 most_rows[] = {6, 8, 6, 4};
#endif

SHAPES(DEFINE)
static Tiles *const by_shape[WIDEST_PANEL + 1][MOST_ROWS + 1] = {SHAPES(ENTRY)};

void multiply_panel(const Product *p, i64 vectors) {
  // The rows are shared out evenly, since a tile of one or two rows takes nearly as long as a full one.
  i64 width = p->lanes < LANES ? 0 : vectors;
  uint32_t count = (uint32_t)p->count, tiles = (count + (uint32_t)most_rows[width] - 1) / (uint32_t)most_rows[width];
  uint32_t rows = count / tiles, taller = count % tiles;
  // The tiles between them fetch as many upcoming weights as this panel has.
  uintptr_t step = (uint32_t)(8 * vectors * LANES) / tiles, ahead = (uintptr_t)p->upcoming;
  if (taller) by_shape[width][rows + 1](p, 0, taller, ahead, step);
  ahead += step * taller * (uintptr_t)(p->taps * p->depth / 2);
  by_shape[width][rows](p, taller * (rows + 1), tiles - taller, ahead, step);
}

// Move matrices into and out of panels, and multiply by one. panel.h states the contracts.
#include "panel.h"

#include "../common/transpose.h"

#define MOST_ROWS 8

void load_panel(vec *panel, const float *data, Table along, Table down) {
  const i64 width = divide_up(along.count, LANES);
  for (i64 v = 0; v < width; v++, panel++) {
    const Table lanes = part_of(along, v * LANES, LANES);
    if (along.adjacent) {
      const float *first = data + lanes.offsets[0];
      for (i64 k = 0; k < down.count; k++) panel[k * width] = load_first(first + down.offsets[k], lanes.count);
    } else if (down.adjacent) {
      for (i64 k = 0; k < down.count; k += LANES) {
        vec square[LANES];
        const float *first = data + down.offsets[k];
        UNROLL for (int i = 0; i < LANES; i++) {
          square[i] = load_first(first + lanes.offsets[smaller(i, lanes.count - 1)], down.count - k);
        }
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) {
          if (k + i < down.count) panel[(k + i) * width] = square[i];
        }
      }
    } else {
      for (i64 k = 0; k < down.count; k++) {
        float row[LANES] = {0};
        for (i64 i = 0; i < lanes.count; i++) row[i] = data[down.offsets[k] + lanes.offsets[i]];
        panel[k * width] = load(row);
      }
    }
  }
}

void store_panel(const vec *panel, float *data, Table along, Table down) {
  const i64 width = divide_up(along.count, LANES);
  for (i64 v = 0; v < width; v++, panel++) {
    const Table lanes = part_of(along, v * LANES, LANES);
    if (along.adjacent) {
      float *first = data + lanes.offsets[0];
      for (i64 k = 0; k < down.count; k++) store_first(first + down.offsets[k], panel[k * width], lanes.count);
    } else if (down.adjacent) {
      for (i64 k = 0; k < down.count; k += LANES) {
        vec square[LANES];
        float *first = data + down.offsets[k];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = panel[smaller(k + i, down.count - 1) * width];
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) {
          if (i < lanes.count) store_first(first + lanes.offsets[i], square[i], down.count - k);
        }
      }
    } else {
      for (i64 k = 0; k < down.count; k++) {
        for (i64 i = 0; i < lanes.count; i++) data[down.offsets[k] + lanes.offsets[i]] = panel[k * width][i];
      }
    }
  }
}

#define EACH_SUM UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)

// Compute `tiles` tiles of R rows by V vectors.
INLINE void multiply_tiles(const int R, const int V, vec *out, const float *left, const i64 *row_offsets, i64 tiles,
                           const i64 *depth, i64 steps, const vec *right, const vec *keep) {
  for (; tiles; tiles--, row_offsets += R, out += R * V) {
    vec sums[MOST_ROWS][PANEL];
    const float *rows[MOST_ROWS];
    UNROLL for (int r = 0; r < R; r++) {
      rows[r] = left + row_offsets[r];
      OPAQUE(rows[r]);
    }
    EACH_SUM sums[r][v] = splat(0.0f);
    const vec *step = right;
    _Pragma("GCC unroll 2") for (i64 k = 0; k < steps; k++, step += V) {
      const i64 offset = depth[k];
      vec columns[PANEL];
      UNROLL for (int v = 0; v < V; v++) columns[v] = step[v];
      UNROLL for (int r = 0; r < R; r++) {
        vec factor = splat(rows[r][offset]);
        UNROLL for (int v = 0; v < V; v++) sums[r][v] = multiply_add(factor, columns[v], sums[r][v]);
      }
    }
    if (keep) EACH_SUM sums[r][v] = multiply_add(out[r * V + v], keep[v], sums[r][v]);
    EACH_SUM out[r * V + v] = sums[r][v];
  }
}

typedef void Tiles(vec *, const float *, const i64 *, i64, const i64 *, i64, const vec *, const vec *);

#define DEFINE(R, V)                                                                                                  \
  static void strided_##R##_##V(vec *out, const float *left, const i64 *rows, i64 tiles, const i64 *depth, i64 steps, \
                                const vec *right, const vec *keep) {                                                  \
    multiply_tiles(R, V, out, left, rows, tiles, depth, steps, right, keep);                                          \
  }
#define ENTRY(R, V) [V][R] = strided_##R##_##V,
#define UP_TO_6(F, V) F(1, V) F(2, V) F(3, V) F(4, V) F(5, V) F(6, V)
#define UP_TO_8(F, V) UP_TO_6(F, V) F(7, V) F(8, V)
#if PANEL == 4
#define SHAPES(F) UP_TO_8(F, 1) UP_TO_8(F, 2) UP_TO_8(F, 3) UP_TO_6(F, 4)
#else
#define SHAPES(F) UP_TO_8(F, 1) UP_TO_6(F, 2)
#endif

SHAPES(DEFINE)
static Tiles *const by_shape[PANEL + 1][MOST_ROWS + 1] = {SHAPES(ENTRY)};

void multiply_strided(vec *out, const float *left, Table rows, Table depth, const vec *right, i64 width,
                      const vec *keep) {
  // The rows are shared out evenly, since a tile of one or two rows takes nearly as long as a full one.
  uint32_t count = (uint32_t)rows.count, tiles = width == PANEL ? (count + 5) / 6 : (count + 7) / 8;
  uint32_t height = count / tiles, taller = count % tiles, done = taller * (height + 1);
  if (taller) by_shape[width][height + 1](out, left, rows.offsets, taller, depth.offsets, depth.count, right, keep);
  by_shape[width][height](out + done * width, left, rows.offsets + done, tiles - taller, depth.offsets, depth.count,
                          right, keep);
}

EXPORT_SIZE(Table);
EXPORT_SIZE(Matrices);

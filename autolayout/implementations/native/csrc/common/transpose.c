// Transpose each matrix of a batch. That converts images from channels_last to contiguous, and back.
//
// out[m][c][r] = source[m][r][c]
// Contract: both are dense and do not overlap, and a matrix has at least LANES rows and LANES columns.
#include "transpose.h"

#include "parallel.h"

#define BLOCK 256                 // a task's rows and columns, so that what it reads and writes stays in the cache
#define FLOATS_PER_THREAD 0x8000  // with fewer, waking another thread takes longer than it saves

typedef struct {
  const float *source;
  float *out;
  i64 matrices, rows, columns;
} Transposition;

// A last block that is narrower than a vector joins the one before it.
INLINE i64 blocks_in(i64 length) { return (length - LANES) / BLOCK + 1; }

INLINE i64 block_end(i64 block, i64 length) { return block + 1 == blocks_in(length) ? length : (block + 1) * BLOCK; }

static void transpose_block(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const Transposition *t = arguments;
  const i64 rows = t->rows, columns = t->columns, across = blocks_in(columns), down = blocks_in(rows);
  const i64 row_block = task / across % down, column_block = task % across,
            start = task / across / down * rows * columns;
  const i64 last_row = block_end(row_block, rows) - LANES, last_column = block_end(column_block, columns) - LANES;
  // The last square along each side overlaps the one before it.
  for (i64 column = column_block * BLOCK; column < last_column + LANES; column += LANES) {
    for (i64 row = row_block * BLOCK; row < last_row + LANES; row += LANES) {
      const i64 r = smaller(row, last_row), c = smaller(column, last_column);
      vec square[LANES];
      UNROLL for (int i = 0; i < LANES; i++) square[i] = load(t->source + start + (r + i) * columns + c);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) store(t->out + start + (c + i) * rows + r, square[i]);
    }
  }
}

EXPORT void al_transpose(const Transposition *t, const Workspace *workspace) {
  i64 threads = smaller(workspace->threads, 1 + t->matrices * t->rows * t->columns / FLOATS_PER_THREAD);
  parallel(threads, t->matrices * blocks_in(t->rows) * blocks_in(t->columns), transpose_block, t);
}

EXPORT_SIZE(Transposition);

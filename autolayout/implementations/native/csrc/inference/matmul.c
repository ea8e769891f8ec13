// out = in @ second, for `count` pairs of matrices in each image. The columns of the result lie in the lanes.
//
// Contract: the columns are cut into `blocks` panels of at most PANEL vectors. A task takes one of those, and `rows`
// rows. Each thread's scratch memory holds MATMUL_CHUNK + `rows` rows of a panel.
#include "panel.h"

#define MATMUL_CHUNK 128  // steps of the sum that are done at a time

typedef struct {
  i64 count, blocks, rows;
  Matrices out, left, right;
} Matmul;

static void multiply_block(const void *context, i64 task, i64 worker) {
  const Call *call = ((const Job *)context)->call;
  const Matmul *m = ((const Job *)context)->arguments;
  const i64 bands = divide_up(m->out.rows.count, m->rows), block = task % m->blocks;
  const i64 first = task / m->blocks % bands * m->rows, matrix = task / m->blocks / bands % m->count;
  const i64 image = task / m->blocks / bands / m->count;
  const Table lanes = block_of(m->right.columns, block, m->blocks);
  const float *left = pixel_at(call->in, image, 0) + m->left.starts[matrix];
  const float *right = pixel_at(call->second, image, 0) + m->right.starts[matrix];
  vec *panel = (vec *)(call->scratch + worker * call->scratch_size), *sums = panel + MATMUL_CHUNK * PANEL, ones[PANEL];
  UNROLL for (int v = 0; v < PANEL; v++) ones[v] = splat(1.0f);
  for (i64 done = 0; done < m->right.rows.count; done += MATMUL_CHUNK) {
    load_panel(panel, right, lanes, part_of(m->right.rows, done, MATMUL_CHUNK));
    multiply_strided(sums, left, part_of(m->left.rows, first, m->rows), part_of(m->left.columns, done, MATMUL_CHUNK),
                     panel, divide_up(lanes.count, LANES), done ? ones : NULL);
  }
  store_panel(sums, pixel_at(call->out, image, 0) + m->out.starts[matrix], block_of(m->out.columns, block, m->blocks),
              part_of(m->out.rows, first, m->rows));
}

EXPORT void al_matmul(const Call *call, const Matmul *m) {
  i64 matrices = call->images * m->count, tasks = matrices * divide_up(m->out.rows.count, m->rows) * m->blocks;
  i64 products = matrices * m->out.rows.count * m->out.columns.count * m->right.rows.count;
  run_tasks(call, m, threads_for(call, products / 8), tasks, multiply_block);
}

EXPORT_SIZE(Matmul);
EXPORT_VALUE(MATMUL_CHUNK);

// A short program of elementwise operations over operands with any strides. With no operation, it is a strided copy.
//
// The index space has `rank` dimensions. The last two are the rows and the columns of the tiles that are computed at a
// time. An operand whose columns are not side by side is first copied into a tile of scratch memory, and so are the
// results of all instructions but the last.
// Contract: `rank` >= 2, and the result's columns are side by side. `rows` * `columns` <= TILE_FLOATS. Each thread's
// scratch memory holds `operands` + `instructions` tiles of TILE_FLOATS. An instruction's sources number the operands
// first, and then the earlier instructions.
#include <math.h>

#include "../common/transpose.h"
#include "call.h"

#define TILE_FLOATS 2048
#define TILES_PER_TASK 4
#define MOST_INSTRUCTIONS 8
#define NO_SOURCE -1

// MULTIPLY_ADD is a * b + c, where b and c may be left out. PRELU multiplies a by b where it is not positive. SELECT
// gives a where c is not zero, and b elsewhere.
enum {
  MULTIPLY_ADD,
  SUBTRACT,
  DIVIDE,
  GREATER_OF,
  LESSER_OF,
  PRELU,
  SELECT,
  SQUARE_ROOT,
  EXPONENTIAL,
  MAGNITUDE,
  SINE,
  COSINE
};

typedef struct {
  i64 operation, a, b, c;
  Activation activation;  // applied to its result
} Instruction;

typedef struct {
  i64 rank, operands, instructions;
  i64 rows, columns;  // of a tile
  const i64 *sizes;
  const i64 *strides;  // for the result and then each operand: its first offset, and its stride along each dimension
  const Instruction *program;
} Elementwise;

typedef struct {
  float *data;
  i64 row_stride;
} Tile;

static void transpose_tile(Tile to, const float *from, i64 column_stride, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; row += LANES) {
    for (i64 column = 0; column < columns; column += LANES) {
      vec square[LANES];
      UNROLL for (int i = 0; i < LANES; i++) {
        square[i] = load_first(from + smaller(column + i, columns - 1) * column_stride + row, rows - row);
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) {
        if (row + i < rows) store_first(to.data + (row + i) * to.row_stride + column, square[i], columns - column);
      }
    }
  }
}

// Run STATEMENT(column, lanes) for vectors that cover a row. The last may overlap the one before it.
#define EACH_VECTOR(columns, STATEMENT)                                                       \
  if (columns < LANES) {                                                                      \
    STATEMENT(0, columns);                                                                    \
  } else {                                                                                    \
    for (i64 column = 0; column < columns - LANES; column += LANES) STATEMENT(column, LANES); \
    STATEMENT(columns - LANES, LANES);                                                        \
  }

static void copy_tile(Tile to, const float *from, i64 row_stride, i64 column_stride, i64 rows, i64 columns) {
  if (column_stride > 1 && row_stride == 1 && rows >= 4 && columns >= 4) {
    transpose_tile(to, from, column_stride, rows, columns);
    return;
  }
  for (i64 row = 0; row < rows; row++, from += row_stride, to.data += to.row_stride) {
#define COPY(column, lanes) store_first(to.data + column, load_first(from + column, lanes), lanes)
#define FILL(column, lanes) store_first(to.data + column, value, lanes)
    if (columns == 1 || column_stride > 1) {
      for (i64 column = 0; column < columns; column++) to.data[column] = from[column * column_stride];
    } else if (column_stride) {
      EACH_VECTOR(columns, COPY)
    } else {
      vec value = splat(*from);
      EACH_VECTOR(columns, FILL)
    }
  }
}

// e^x over the whole range of float32, down to the subnormal numbers.
INLINE vec exponential(vec x) {
  mask is_tiny = x < -80.0f, is_huge = x > 80.0f;
  vec moved = vec_exp(choose(is_tiny, x + 32.0f, choose(is_huge, x - 32.0f, x)));
  return choose(is_tiny, moved * 1.26641655e-14f, choose(is_huge, moved * 7.89629602e13f, moved));
}

static __attribute__((noinline)) vec sine_by_lanes(int is_cosine, vec x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = is_cosine ? cosf(x[lane]) : sinf(x[lane]);
  return x;
}

// sin(x), or cos(x). The nearest zero is subtracted, and Taylor's series does the rest.
INLINE vec sine(const int is_cosine, vec x) {
  if (sum_lanes(choose(absolute(x) < 8192.0f, splat(0.0f), splat(1.0f))) != 0.0f) return sine_by_lanes(is_cosine, x);
  const float rounder = 0x1.8p23f, half = is_cosine ? 0.5f : 0.0f;
  vec shifted = (x * 0.318309886f + half) + rounder, turns = (shifted - rounder) - half;
  // Pi is in four parts. The first three are so short that their products with `turns` are exact.
  vec r = x - turns * 0x1.92p1f - turns * 0x1.fbp-11f - turns * 0x1.51p-21f - turns * 1.21542010e-10f, s = r * r;
  vec series = ((s * (1.0f / 6227020800) - 1.0f / 39916800) * s + 1.0f / 362880) * s - 1.0f / 5040;
  vec value = r * (((series * s + 1.0f / 120) * s - 1.0f / 6) * s + 1.0f);
  return (vec)((bits)value ^ ((bits)shifted << 31));
}

// `uses` has a bit for each of b and c that is given.
INLINE vec operate(const int operation, const int uses, vec a, vec b, vec c) {
  switch (operation) {
    case SUBTRACT: return a - b;
    case DIVIDE: return a / b;
    case GREATER_OF: return choose(a != a, a, at_least(a, b));
    case LESSER_OF: return choose(a != a, a, at_most(a, b));
    case PRELU: return choose(a > 0.0f, a, a * b);
    case SELECT: return choose(c != 0.0f, a, b);
    case SQUARE_ROOT: return square_root(a);
    case EXPONENTIAL: return exponential(a);
    case MAGNITUDE: return absolute(a);
    case SINE:
    case COSINE: return sine(operation == COSINE, a);
    default: return uses == 3 ? a * b + c : uses == 2 ? a + c : uses == 1 ? a * b : a;
  }
}

INLINE void compute_rows(const int operation, const int uses, const int activation, Tile out, Tile a, Tile b, Tile c,
                         i64 rows, i64 columns) {
  const vec zero = splat(0.0f);
  for (i64 row = 0; row < rows; row++) {
#define SOURCE(tile, column, lanes) load_first(tile.data + row * tile.row_stride + column, lanes)
#define COMPUTE(column, lanes)                                                                                        \
  store_first(out.data + row * out.row_stride + column,                                                               \
              activate(activation,                                                                                    \
                       operate(operation, uses, SOURCE(a, column, lanes), uses & 1 ? SOURCE(b, column, lanes) : zero, \
                               uses & 2 ? SOURCE(c, column, lanes) : zero),                                           \
                       zero, zero),                                                                                   \
              lanes)
    EACH_VECTOR(columns, COMPUTE)
  }
}

static void run_instruction(const Instruction *step, const Tile *sources, Tile out, i64 rows, i64 columns) {
  const Tile a = sources[step->a], b = sources[larger(step->b, 0)], c = sources[larger(step->c, 0)];
  const int uses = (step->b != NO_SOURCE) + 2 * (step->c != NO_SOURCE);
#define RUN(operation, uses, activation) compute_rows(operation, uses, activation, out, a, b, c, rows, columns)
#define RUN_MULTIPLY_ADD(activation)                 \
  switch (uses) {                                    \
    case 0: RUN(MULTIPLY_ADD, 0, activation); break; \
    case 1: RUN(MULTIPLY_ADD, 1, activation); break; \
    case 2: RUN(MULTIPLY_ADD, 2, activation); break; \
    default: RUN(MULTIPLY_ADD, 3, activation);       \
  }
  if (step->operation == MULTIPLY_ADD && step->activation.kind == RELU) {
    RUN_MULTIPLY_ADD(RELU)
    return;
  }
  switch (step->operation) {
    case SUBTRACT: RUN(SUBTRACT, 1, IDENTITY); break;
    case DIVIDE: RUN(DIVIDE, 1, IDENTITY); break;
    case GREATER_OF: RUN(GREATER_OF, 1, IDENTITY); break;
    case LESSER_OF: RUN(LESSER_OF, 1, IDENTITY); break;
    case PRELU: RUN(PRELU, 1, IDENTITY); break;
    case SELECT: RUN(SELECT, 3, IDENTITY); break;
    case SQUARE_ROOT: RUN(SQUARE_ROOT, 0, IDENTITY); break;
    case EXPONENTIAL: RUN(EXPONENTIAL, 0, IDENTITY); break;
    case MAGNITUDE: RUN(MAGNITUDE, 0, IDENTITY); break;
    case SINE: RUN(SINE, 0, IDENTITY); break;
    case COSINE: RUN(COSINE, 0, IDENTITY); break;
    default: RUN_MULTIPLY_ADD(IDENTITY)
  }
  if (step->activation.kind != IDENTITY) activate_pixels(&step->activation, out.data, rows, out.row_stride, columns);
}

INLINE int is_copy(const Elementwise *e) {
  const Instruction *only = e->program;
  return e->instructions == 1 && only->operation == MULTIPLY_ADD && only->b == NO_SOURCE && only->c == NO_SOURCE &&
         only->activation.kind == IDENTITY;
}

// `starts` points at the tile's first element in the result, and then in each operand.
static void compute_tile(const Elementwise *e, float *const *starts, i64 rows, i64 columns, float *scratch) {
  const i64 *strides = e->strides + e->rank - 1;  // the result's, along the rows and the columns
  const Tile out = {starts[0], strides[0]};
  if (is_copy(e)) {
    strides += e->rank + 1;
    copy_tile(out, starts[1], strides[0], strides[1], rows, columns);
    return;
  }
  // Short rows are put end to end, so that they fill the vectors.
  const int joins = columns < LANES && rows > 1;
  Tile sources[MOST_OPERANDS + MOST_INSTRUCTIONS];
  for (i64 i = 0; i < e->operands; i++, scratch += TILE_FLOATS) {
    strides += e->rank + 1;
    sources[i] = (Tile){starts[1 + i], strides[0]};
    if ((strides[1] == 1 || columns == 1) && (!joins || strides[0] == columns)) continue;
    sources[i] = (Tile){scratch, strides[0] || joins ? columns : 0};
    copy_tile(sources[i], starts[1 + i], strides[0], strides[1], sources[i].row_stride ? rows : 1, columns);
  }
  const int is_direct = !joins || out.row_stride == columns;
  Tile result = out;
  for (i64 i = 0; i < e->instructions; i++, scratch += TILE_FLOATS) {
    result = sources[e->operands + i] = i + 1 == e->instructions && is_direct ? out : (Tile){scratch, columns};
    run_instruction(e->program + i, sources, result, joins ? 1 : rows, joins ? rows * columns : columns);
  }
  if (!is_direct) copy_tile(out, result.data, columns, 1, rows, columns);
}

INLINE i64 tiles_in(const Call *call, const Elementwise *e) {
  i64 tiles = call->images * divide_up(e->sizes[e->rank - 2], e->rows) * divide_up(e->sizes[e->rank - 1], e->columns);
  for (i64 dim = 0; dim < e->rank - 2; dim++) tiles *= e->sizes[dim];
  return tiles;
}

INLINE i64 tiles_per_task(const Call *call, const Elementwise *e) {
  i64 most = TILES_PER_TASK * TILE_FLOATS / (e->rows * e->columns);
  return larger(1, smaller(most, tiles_in(call, e) / (4 * call->threads)));
}

static void compute_tiles(const void *context, i64 task, i64 worker) {
  const Call *call = ((const Job *)context)->call;
  const Elementwise *e = ((const Job *)context)->arguments;
  const i64 count = tiles_per_task(call, e), end = smaller((task + 1) * count, tiles_in(call, e));
  for (i64 tile = task * count; tile < end; tile++) {
    i64 offsets[1 + MOST_OPERANDS], lengths[2] = {1, 1}, index = tile;
    for (i64 i = 0; i <= e->operands; i++) offsets[i] = e->strides[i * (e->rank + 1)];
    for (i64 dim = e->rank - 1; dim >= 0; dim--) {
      i64 size = e->sizes[dim], step = dim == e->rank - 1 ? e->columns : dim == e->rank - 2 ? e->rows : 1, at = 0;
      if (step < size) {
        i64 steps = divide_up(size, step);
        at = index % steps * step, index /= steps;
      }
      if (dim >= e->rank - 2) lengths[dim - (e->rank - 2)] = smaller(step, size - at);
      for (i64 i = 0; i <= e->operands; i++) offsets[i] += at * e->strides[i * (e->rank + 1) + 1 + dim];
    }
    float *starts[1 + MOST_OPERANDS] = {0};
    for (i64 i = 0; i <= e->operands; i++) starts[i] = pixel_at(call->views[i], index, 0) + offsets[i];
    compute_tile(e, starts, lengths[0], lengths[1], call->scratch + worker * call->scratch_size);
  }
}

EXPORT void al_elementwise(const Call *call, const Elementwise *e) {
  i64 tiles = tiles_in(call, e), threads = threads_for(call, tiles * e->rows * e->columns);
  run_tasks(call, e, threads, divide_up(tiles, tiles_per_task(call, e)), compute_tiles);
}

EXPORT_SIZE(Instruction);
EXPORT_SIZE(Elementwise);
EXPORT_VALUE(TILE_FLOATS);
EXPORT_VALUE(MOST_INSTRUCTIONS);
EXPORT_VALUE(NO_SOURCE);
EXPORT_VALUE(MULTIPLY_ADD);
EXPORT_VALUE(SUBTRACT);
EXPORT_VALUE(DIVIDE);
EXPORT_VALUE(GREATER_OF);
EXPORT_VALUE(LESSER_OF);
EXPORT_VALUE(PRELU);
EXPORT_VALUE(SELECT);
EXPORT_VALUE(SQUARE_ROOT);
EXPORT_VALUE(EXPONENTIAL);
EXPORT_VALUE(MAGNITUDE);
EXPORT_VALUE(SINE);
EXPORT_VALUE(COSINE);

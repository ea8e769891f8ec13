// The convolution of conv.c, on the model's own weights: nothing is kept between calls, so nothing can be stale.
//
// Each panel of the weight is transposed just before it is used, and the norm is applied to the sums. That reads the
// weight from memory once, as a packed copy would be. With `narrow`, which is for a pointwise convolution at few
// positions, it is not even transposed: vectors run along the input channels, and are summed across their lanes.
//
// Contract: that of conv.c, except as follows.
// - `third.data` points to a LiveWeights, and `weights` and `bias` are not used.
// - The weight is [output][input][tap] if `chunk_taps` == `taps`, and [output][tap][input] if `chunk_taps` is 1.
// - `block` <= MOST_LIVE_PIXELS, `taps` * `block` <= MOST_LIVE_ROWS, and each thread's scratch memory holds
//   `chunk_taps` * `chunk_depth` steps of MOST_SPARSE_VECTORS vectors.
// - With one tap there is no padding. With more, padding would move a NaN or an infinity among the weights, so meeting
//   one sets `not_finite`. So does a norm that is not finite.
#include "../common/sparse.h"
#include "conv.h"
#include "live.h"

#define MOST_LIVE_PIXELS 512
#define MOST_LIVE_ROWS 6144
#define DOT_ROWS (PANEL + 2)  // with DOT_COLUMNS, as many sums as the registers have room for
#define DOT_COLUMNS PANEL

// What a task works on: `count` positions, each with a row of the result and of the input at every tap.
typedef struct {
  const Conv *conv;
  const LiveWeights *live;
  i64 count;
  const float *rows[MOST_LIVE_ROWS];
  float *out[MOST_LIVE_PIXELS], *residual[MOST_LIVE_PIXELS];
  int has_residual;
} LiveBlock;

// Compute the `width` output vectors of a group from `first` on: one panel, or several for the sparse product.
// Returns zeros if their weights are finite.
static vec multiply_live_panels(const LiveBlock *block, i64 group, i64 first, i64 width, float *packed) {
  const Conv *c = block->conv;
  const i64 panel = width > WIDEST_PANEL ? PANEL : width, step = panel * LANES;
  const i64 steps = c->taps * c->depth, lanes = smaller(c->outputs, LANES), start = vector_start(first, c->outputs);
  Product p = {.count = block->count, .tap_stride = block->count, .out = block->out, .lanes = lanes};
  float scale[MOST_SPARSE_VECTORS * LANES], bias[MOST_SPARSE_VECTORS * LANES];
  p.scale = scale, p.bias = bias;
  p.column = group * c->outputs + start, p.last = vector_start(first + width - 1, c->outputs) - start;
  p.next_column = p.column + width * LANES;
  vec check = splat(0.0f);
  for (i64 v = 0; v < width; v++) {
    i64 place = v == width - 1 ? p.last : v * LANES;
    vec shift, factor = fold_norm(block->live, p.column + place, lanes, &shift);
    store(scale + place, factor);
    store(bias + place, shift);
    check += (factor + shift) * 0.0f;
  }
  const float *weight = block->live->weight + p.column * steps;
  uintptr_t upcoming = (uintptr_t)weight + (uintptr_t)(4 * width * LANES * steps);  // the next panel's rows
  for (i64 tap = 0; tap < c->taps; tap += c->chunk_taps) {
    // Taps that read only padding are packed, so that they are checked, but not multiplied.
    i64 first_tap = smaller(larger(tap, c->first_tap), tap + c->chunk_taps - 1);
    p.taps = larger(0, smaller(tap + c->chunk_taps, c->end_tap) - larger(tap, c->first_tap));
    p.rows = block->rows + first_tap * block->count;
    for (i64 done = 0; done < c->depth; done += p.depth, p.resume = 1) {
      p.depth = smaller(c->chunk_depth, c->depth - done);
      const i64 length = c->chunk_taps * p.depth;
      for (i64 v = 0; v < width; v++) {
        const float *from = weight + (v == width - 1 ? p.last : v * LANES) * steps + tap * c->depth;
        from += done * c->chunk_taps;
        float *to = packed + v / panel * length * step + v % panel * LANES;
        check += c->taps == 1 ? pack_vector(from, steps, lanes, p.depth, 1, 0, to, step)
                              : pack_vector(from, steps, lanes, p.depth, c->chunk_taps, 1, to, step);
      }
      int is_last = tap + c->chunk_taps == c->taps && done + p.depth == c->depth;
      p.residual = is_last && block->has_residual ? (const float *const *)block->residual : NULL;
      p.activation = is_last ? &c->activation : NULL;
      p.offset = group * c->depth + done;
      p.weights = packed + (first_tap - tap) * p.depth * step;
      p.upcoming = (const float *)upcoming;
      upcoming += (uintptr_t)(4 * length * width * LANES);
      if (width == panel) {
        multiply_panel(&p, width);
      } else {
        const i64 next = is_last ? width * LANES * steps : tap * c->depth + done * c->chunk_taps + length;
        const Ahead ahead = {(uintptr_t)weight + (uintptr_t)(4 * next), width * LANES, steps, length};
        multiply_sparse(&p, width, length * step, ahead);
      }
    }
  }
  return check;
}

// Lane i of the result is the sum of all lanes of `parts[i]`.
INLINE vec sum_each(vec parts[LANES]) {
  UNROLL for (int half = LANES / 2; half; half /= 2) {
    UNROLL for (int i = 0; i < half; i++) {
      parts[i] = zip_low(parts[i], parts[i + half]) + zip_high(parts[i], parts[i + half]);
    }
  }
  return parts[0];
}

// Write the dot products of R positions with DOT_COLUMNS filters, each still spread over a vector. Meanwhile fetch
// memory from `ahead` on, `ahead_step` bytes for each step of the sum.
INLINE void multiply_dots(const int R, const float *const *positions, const float *const filters[DOT_COLUMNS],
                          i64 depth, vec sums[][LANES], i64 column, uintptr_t ahead, uintptr_t ahead_step) {
  vec partial[DOT_ROWS][DOT_COLUMNS] = {0}, right[DOT_COLUMNS];
  const float *rows[DOT_ROWS];
  UNROLL for (int r = 0; r < R; r++) rows[r] = positions[r];
  i64 k = 0;
  for (; k + LANES <= depth; k += LANES, ahead += ahead_step) {
    UNROLL for (uintptr_t part = 0; part < DOT_COLUMNS; part++) {
      __builtin_prefetch((const void *)(ahead + part * (ahead_step / DOT_COLUMNS)));
    }
    UNROLL for (int f = 0; f < DOT_COLUMNS; f++) right[f] = in_register(load(filters[f] + k));
    UNROLL for (int r = 0; r < R; r++) {
      vec left = in_register(load(rows[r] + k));
      UNROLL for (int f = 0; f < DOT_COLUMNS; f++) partial[r][f] = multiply_add(left, right[f], partial[r][f]);
    }
  }
  if (k < depth) {
    UNROLL for (int f = 0; f < DOT_COLUMNS; f++) right[f] = load_first(filters[f] + k, depth - k);
    UNROLL for (int r = 0; r < R; r++) {
      vec left = load_first(rows[r] + k, depth - k);
      UNROLL for (int f = 0; f < DOT_COLUMNS; f++) partial[r][f] = multiply_add(left, right[f], partial[r][f]);
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int f = 0; f < DOT_COLUMNS; f++) sums[r][column + f] = partial[r][f];
  }
}

// Compute `count` output channels from `channel` on, at most LANES, for a pointwise convolution.
// Returns zeros if their norm is finite.
static vec multiply_untransposed(const LiveBlock *block, i64 channel, i64 count) {
  const i64 depth = block->conv->depth, tiles = divide_up(block->count, DOT_ROWS);
  vec shift, scale = fold_norm(block->live, channel, count, &shift);
  // The tiles between them fetch the next filters. A single tile reads each only once, and need not look as far.
  const i64 next = channel + (tiles == 1 ? LANES / 2 : LANES);
  uintptr_t ahead = (uintptr_t)block->live->weight + (uintptr_t)(4 * next * depth);
  const uintptr_t ahead_step = (uintptr_t)divide_up(4 * LANES * DOT_COLUMNS, tiles);
  for (i64 tile = 0, row = 0; tile < tiles; tile++) {
    vec sums[DOT_ROWS][LANES];
    const i64 rows = divide_up(block->count - row, tiles - tile);
    for (i64 column = 0; column < LANES; column += DOT_COLUMNS) {
      const float *filters[DOT_COLUMNS];
      UNROLL for (int f = 0; f < DOT_COLUMNS; f++) {
        filters[f] = block->live->weight + (channel + smaller(column + f, count - 1)) * depth;
      }
      UNROLL for (int R = 1; R <= DOT_ROWS; R++) {
        if (rows == R) multiply_dots(R, block->rows + row, filters, depth, sums, column, ahead, ahead_step);
      }
      ahead += ahead_step * (uintptr_t)(depth / LANES);
    }
    for (i64 r = 0; r < rows; r++, row++) {
      vec result = sum_each(sums[r]) * scale + shift;
      if (block->has_residual) result += load_first(block->residual[row] + channel, count);
      store_first(block->out[row] + channel, result, count);
    }
  }
  return (scale + shift) * 0.0f;
}

static void convolve_live_block(const void *context, i64 task, i64 worker) {
  const Call *call = ((const Job *)context)->call;
  const Conv *c = ((const Job *)context)->arguments;
  i64 positions = call->images * pixels_in(c->out), blocks = divide_up(positions, c->block);
  i64 first = task % blocks * c->block, part = task / blocks;
  // Threads divide the whole vectors. A last one that is not whole overlaps its neighbour, and so goes with that.
  i64 vectors = divide_up(c->outputs, LANES), units = larger(1, c->outputs / LANES);
  i64 first_unit = c->groups * units * part / c->parts, end_unit = c->groups * units * (part + 1) / c->parts;
  i64 begin = first_unit / units * c->outputs + first_unit % units * LANES;
  i64 end = end_unit / units * c->outputs + end_unit % units * LANES;

  LiveBlock block;
  block.conv = c, block.live = (const LiveWeights *)call->third.data;
  block.count = smaller(c->block, positions - first), block.has_residual = call->second.data != NULL;
  Span spans[MOST_LIVE_PIXELS];
  i64 span_count = spans_of(c, first, block.count, spans);
  point_at_result(c, call->out, spans, span_count, block.out);
  if (block.has_residual) point_at_result(c, call->second, spans, span_count, block.residual);
  for (i64 tap = 0; tap < c->taps; tap++) {
    point_at_input(c, call->in, c->offsets[tap], spans, span_count, block.rows + tap * block.count);
  }

  vec check = splat(0.0f);
  if (c->narrow) {
    for (i64 at = begin; at < end; at += LANES) check += multiply_untransposed(&block, at, smaller(LANES, end - at));
  } else {
    for (i64 group = first_unit / units; group * units < end_unit; group++) {
      i64 stop = (group + 1) * units <= end_unit ? vectors : end_unit % units;
      const Product whole = {.rows = block.rows + c->first_tap * block.count,
                             .count = block.count,
                             .taps = c->end_tap - c->first_tap,
                             .tap_stride = block.count,
                             .depth = c->depth,
                             .offset = group * c->depth};
      const int has_empty_chunk = c->chunk_taps == 1 && whole.taps < c->taps;
      const float time = has_empty_chunk ? 1 : sparse_time(&whole, c->half_zero_time);
      for (i64 v = larger(0, first_unit - group * units), width; v < stop; v += width) {
        width = sparse_width(time, stop - v, stop - v);
        if (!width) width = panel_width(stop - v);
        check += multiply_live_panels(&block, group, v, width, call->scratch + worker * call->scratch_size);
      }
    }
  }
  if (sum_lanes(check) != 0.0f) __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
  if (needs_second_pass(&c->activation) || (c->narrow && c->activation.kind != IDENTITY)) {
    activate_rows(&c->activation, block.out, block.count, begin, end - begin);
  }
}

EXPORT void al_live_conv(const Call *call, const Conv *c) {
  i64 blocks = divide_up(call->images * pixels_in(c->out), c->block);
  run_tasks(call, c, call->threads, blocks * c->parts, convolve_live_block);
}

EXPORT_SIZE(LiveWeights);
EXPORT_VALUE(MOST_LIVE_PIXELS);
EXPORT_VALUE(MOST_LIVE_ROWS);

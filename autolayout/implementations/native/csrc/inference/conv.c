// A dense or grouped convolution as a matrix product through a table of row pointers, one for each pixel and tap.
//
// out = activation(convolution(in) + bias + second). Output position o reads the input at o * stride + offset for each
// tap's offset, and zeros outside the image. That covers padding and dilation. A transposed convolution is one call for
// each phase of its stride, which writes every n-th pixel through `out_step`.
// Contract: `block` <= MOST_PIXELS, `chunk_taps` <= MOST_CHUNK_TAPS, and `chunk_depth` == `depth` unless `chunk_taps`
// is 1. With `skips_padding`, `chunk_taps` is 1 and the weights are not `narrow`.
#include "conv.h"

#include "../common/sparse.h"

#define MOST_PIXELS 192
#define MOST_CHUNK_TAPS 32

i64 spans_of(const Conv *c, i64 position, i64 count, Span *spans) {
  i64 row = position / c->out.width, plane = row / c->out.height, found = 0;
  Span at = {plane / c->out.depth, plane % c->out.depth, row % c->out.height, position % c->out.width, 0};
  for (; count; count -= at.count, at.x = 0) {
    at.count = smaller(count, c->out.width - at.x);
    spans[found++] = at;
    if (++at.y < c->out.height) continue;
    at.y = 0;
    if (++at.z < c->out.depth) continue;
    at.z = 0;
    at.image++;
  }
  return found;
}

void point_at_result(const Conv *c, View view, const Span *spans, i64 span_count, float **rows) {
  i64 step = c->out_step.width * view.pixel_stride;
  for (const Span *span = spans; span < spans + span_count; span++) {
    i64 pixel = span->z * c->out_step.depth + span->y * c->out_step.height + span->x * c->out_step.width;
    float *first = pixel_at(view, span->image, c->out_origin + pixel);
    for (i64 i = 0; i < span->count; i++) *rows++ = first + i * step;
  }
}

void point_at_input(const Conv *c, View in, Extent offset, const Span *spans, i64 span_count, const float **rows) {
  const float *zeros = c->zeros;
  i64 stride = c->stride.width, width = c->in.width, step = stride * in.pixel_stride;
  for (const Span *span = spans; span < spans + span_count; rows += span->count, span++) {
    i64 z = span->z * c->stride.depth + offset.depth, y = span->y * c->stride.height + offset.height;
    i64 x = span->x * stride + offset.width, begin = 0, end = span->count;
    if (z < 0 || z >= c->in.depth || y < 0 || y >= c->in.height) {
      while (begin < end) rows[begin++] = zeros;
    }
    while (begin < end && x + begin * stride < 0) rows[begin++] = zeros;
    while (begin < end && x + (end - 1) * stride >= width) rows[--end] = zeros;
    if (begin == end) continue;
    const float *first = pixel_at(in, span->image, (z * c->in.height + y) * width + x + begin * stride);
    for (i64 i = begin; i < end; i++) rows[i] = first + (i - begin) * step;
  }
}

// The output vectors of one group that a task computes.
typedef struct {
  i64 group, begin, end;
} VectorRange;

// Add one chunk of the sum, which starts `position` steps into it, to every panel of a share.
static void multiply_share(const Conv *c, Product *p, VectorRange share, i64 position, const float *next_chunk,
                           i64 next_block) {
  i64 vectors = divide_up(c->outputs, LANES), steps = c->taps * c->depth;
  const float *weights = c->weights + share.group * vectors * LANES * steps;
  const float time = share.end - share.begin > WIDEST_PANEL ? sparse_time(p, c->half_zero_time) : 1;
  for (i64 v = share.begin, next; v < share.end; v = next) {
    const i64 sparse = sparse_width(time, share.end - v, vectors - v), panel = panel_width(vectors - v);
    const i64 start = vector_start(v, c->outputs);
    next = v + (sparse ? sparse : panel);
    p->weights = weights + (v * steps + position * panel) * LANES;
    p->upcoming =
        next < share.end ? weights + (next * steps + position * panel_width(vectors - next)) * LANES : next_chunk;
    p->column = share.group * c->outputs + start;
    p->last = vector_start(next - 1, c->outputs) - start;
    p->bias = c->bias + p->column;
    p->next_column = next < share.end ? p->column + panel * LANES : next_block;
    if (sparse) {
      const i64 stride = steps * PANEL * LANES, length = p->taps * p->depth * PANEL * LANES;
      multiply_sparse(p, sparse, stride, (Ahead){(uintptr_t)p->upcoming, sparse / PANEL, stride, length});
    } else {
      multiply_panel(p, panel);
    }
  }
}

// Add the chunk of the sum that starts `done` steps into a tap, to the output channels from `first_unit` to `end_unit`.
static void multiply_chunk(const Conv *c, Product *p, i64 first_unit, i64 end_unit, i64 tap, i64 done,
                           i64 next_position, i64 next_block) {
  i64 vectors = divide_up(c->outputs, LANES), units = units_in(vectors), position = tap * c->depth + done;
  if (c->narrow) {
    p->offset = done;
    p->weights = c->weights + position * c->outputs;
    p->bias = c->bias;
    multiply_narrow(p);
    return;
  }
  for (i64 unit = first_unit; unit < end_unit;) {
    i64 group = unit / units, stop = smaller(end_unit, (group + 1) * units);
    VectorRange share = {group, unit_start(unit - group * units, vectors), unit_start(stop - group * units, vectors)};
    i64 next =
        (group * vectors + share.begin) * c->taps * c->depth + next_position * panel_width(vectors - share.begin);
    p->offset = group * c->depth + done;
    multiply_share(c, p, share, position, c->weights + next * LANES, next_block);
    unit = stop;
  }
}

// Keep only the positions at which a tap reads the image. Returns how many there are.
static i64 without_padding(const Conv *c, i64 count, const float **rows, float *const *out, float **kept) {
  i64 found = 0;
  for (i64 i = 0; i < count; i++) {
    rows[found] = rows[i], kept[found] = out[i];
    found += rows[i] != c->zeros;
  }
  return found;
}

static void convolve_block(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Conv *c = ((const Job *)context)->arguments;
  i64 positions = call->images * pixels_in(c->out), blocks = divide_up(positions, c->block);
  i64 first = task % blocks * c->block, count = smaller(c->block, positions - first), part = task / blocks;
  i64 units = units_in(divide_up(c->outputs, LANES)), next_block = count * call->out.pixel_stride;
  i64 first_unit = c->groups * units * part / c->parts, end_unit = c->groups * units * (part + 1) / c->parts;

  Span spans[MOST_PIXELS];
  float *out[MOST_PIXELS], *residual[MOST_PIXELS], *inside[MOST_PIXELS];
  const float *rows[MOST_CHUNK_TAPS * MOST_PIXELS];
  i64 span_count = spans_of(c, first, count, spans);
  point_at_result(c, call->out, spans, span_count, out);
  if (call->second.data) point_at_result(c, call->second, spans, span_count, residual);
  const float *const *added = call->second.data ? (const float *const *)residual : NULL;

  // Where no tap need reach every position, a chunk without taps comes first for the bias, and another comes last.
  const Product whole = {
      .rows = rows, .count = count, .tap_stride = count, .out = out, .lanes = smaller(c->outputs, LANES)};
  const i64 start = c->first_tap * c->depth;
  Product p = whole;
  if (c->skips_padding) {
    multiply_chunk(c, &p, first_unit, end_unit, c->first_tap, 0, start, 0);
    p.resume = 1, p.out = inside;
  }
  i64 tap = c->first_tap;
  do {  // at least once, because a phase of a transposed convolution may have a bias and no tap
    p.taps = smaller(c->chunk_taps, c->end_tap - tap);
    for (i64 t = 0; t < p.taps; t++)
      point_at_input(c, call->in, c->offsets[tap + t], spans, span_count, rows + t * count);
    if (c->skips_padding) p.count = without_padding(c, count, rows, out, inside);
    for (i64 done = 0; p.count && done < c->depth; done += p.depth, p.resume = 1) {
      p.depth = smaller(c->chunk_depth, c->depth - done);
      int is_last = tap + p.taps == c->end_tap && done + p.depth == c->depth;
      if (is_last && !c->skips_padding) p.residual = added, p.activation = &c->activation;
      i64 next_position = is_last ? start : tap * c->depth + done + p.taps * p.depth;
      multiply_chunk(c, &p, first_unit, end_unit, tap, done, next_position, next_block);
    }
    tap += p.taps;
  } while (tap < c->end_tap);
  if (c->skips_padding) {
    p = whole, p.resume = 1, p.residual = added, p.activation = &c->activation;
    multiply_chunk(c, &p, first_unit, end_unit, c->first_tap, 0, start, next_block);
  }

  if (needs_second_pass(&c->activation) || (c->narrow && c->activation.kind != IDENTITY)) {
    i64 begin = first_unit / units * c->outputs + first_unit % units * PANEL * LANES;
    i64 end = end_unit / units * c->outputs + end_unit % units * PANEL * LANES;
    activate_rows(&c->activation, out, count, begin, end - begin);
  }
}

EXPORT void al_conv(const Call *call, const Conv *c) {
  i64 blocks = divide_up(call->images * pixels_in(c->out), c->block);
  run_tasks(call, c, call->threads, blocks * c->parts, convolve_block);
}

EXPORT_SIZE(Conv);
EXPORT_VALUE(MOST_PIXELS);
EXPORT_VALUE(MOST_CHUNK_TAPS);

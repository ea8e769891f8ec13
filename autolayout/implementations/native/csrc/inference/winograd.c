// A 3x3 convolution of stride 1 by Winograd's algorithm, on tiles of 4x4 or 2x2 outputs.
//
// A tile of (side + 2)^2 inputs is transformed into as many planes. Each plane is one matrix product with transformed
// weights, and the planes are transformed back. A 3-D kernel's depth joins the input channels in that product.
// With dilation, a tile's pixels lie that far apart. out = activation(convolution(in) + bias + second).
//
// A tile's rounding errors are in proportion to its largest numbers, and reach all its outputs. So an output that is
// far smaller than the rest of its tile is "swamped", and is computed again directly. That one rule keeps exact zeros,
// and confines a NaN, an infinity or a huge no-data value to the outputs that read it. See swamped_pixels.
//
// Contract: a group has at least LANES input and output channels, `block` <= MOST_TILES, and the scratch memory is as
// convolution.py computes it.
#include <math.h>

#include "../common/product.h"
#include "call.h"

#define MOST_TILES 96
#define GAP 16  // floats between planes, so that they do not fall into the same cache sets

#define MOST_SWAMPED 96  // pixels that are computed directly at a time

// Shares of a tile's typical result. Ordinary data has a small result once in 160, and a tiny one once in 10,000.
#define SMALL (1.0f / 128)
#define TINY (1.0f / 8192)

// The 4x4 tile interpolates at 0, P, -P, Q, -Q and infinity. These points round less than the usual 1 and 2.
#define P 0.625f
#define Q 1.5f

typedef struct {
  i64 side;  // of a tile's outputs
  Extent in, out, padding, dilation;
  i64 kernel_depth, groups, inputs, outputs;  // the channels are those of one group
  const float *weights;                       // transformed
  const float *packed;                        // the same weights as conv.c takes them
  const float *bias;
  const float *zeros;  // as many as the larger channel count
  i64 block, parts;    // a task takes `block` tiles, and one of `parts` shares of the output channels
  i64 chunk;           // units of output channels between two output transforms
  Activation activation;
} Winograd;

INLINE void transform_input(const int side, const vec d[6], vec r[6]) {
  if (side == 2) {
    r[0] = d[0] - d[2], r[1] = d[1] + d[2], r[2] = d[2] - d[1], r[3] = d[3] - d[1];
    return;
  }
  vec even_p = d[4] - Q * Q * d[2], odd_p = d[3] - Q * Q * d[1];
  vec even_q = d[4] - P * P * d[2], odd_q = d[3] - P * P * d[1];
  r[0] = even_p + P * P * (Q * Q * d[0] - d[2]);
  r[1] = even_p + P * odd_p, r[2] = even_p - P * odd_p;
  r[3] = even_q + Q * odd_q, r[4] = even_q - Q * odd_q;
  r[5] = (d[5] - Q * Q * d[3]) - P * P * odd_p;
}

INLINE void transform_output(const int side, const vec m[6], vec y[4]) {
  if (side == 2) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
    return;
  }
  vec sum_p = m[1] + m[2], gap_p = m[1] - m[2], sum_q = m[3] + m[4], gap_q = m[3] - m[4];
  y[0] = m[0] + sum_p + sum_q;
  y[1] = P * gap_p + Q * gap_q;
  y[2] = P * P * sum_p + Q * Q * sum_q;
  y[3] = P * P * P * gap_p + (Q * Q * Q * gap_q + m[5]);
}

INLINE void transform_kernel(const int side, const vec g[3], vec u[6]) {
  u[side + 1] = g[2];
  if (side == 2) {
    u[0] = g[0], u[1] = (g[0] + g[2] + g[1]) * 0.5f, u[2] = (g[0] + g[2] - g[1]) * 0.5f;
    return;
  }
  const float over_p = 1 / (2 * P * P * (P * P - Q * Q)), over_q = 1 / (2 * Q * Q * (Q * Q - P * P));
  vec even_p = g[0] + P * P * g[2], even_q = g[0] + Q * Q * g[2];
  u[0] = g[0] * (1 / (P * P * Q * Q));
  u[1] = (even_p + P * g[1]) * over_p, u[2] = (even_p - P * g[1]) * over_p;
  u[3] = (even_q + Q * g[1]) * over_q, u[4] = (even_q - Q * g[1]) * over_q;
}

// An output pixel. A tile is known by its first one.
typedef struct {
  i64 image, z, y, x;
} Position;

// The tiles along one axis. With dilation, `gap` of them interleave, and the next so many start after those.
INLINE i64 tiles_along(i64 length, i64 side, i64 gap) {
  return length / (side * gap) * gap + smaller(length % (side * gap), gap);
}
INLINE i64 tile_start(i64 index, i64 side, i64 gap) { return index / gap * side * gap + index % gap; }

// Transform one tile of one depth slice, for all input channels, into `planes`, which lie `stride` floats apart.
INLINE void read_tile(const int side, const Winograd *w, View in, Position tile, i64 z, float *planes, i64 stride) {
  const int span = side + 2;
  const float *pixels[6][6];
  UNROLL for (int i = 0; i < span; i++) {
    i64 y = tile.y + i * w->dilation.height - w->padding.height;
    int inside = z >= 0 && z < w->in.depth && y >= 0 && y < w->in.height;
    UNROLL for (int j = 0; j < span; j++) {
      i64 x = tile.x + j * w->dilation.width - w->padding.width, pixel = (z * w->in.height + y) * w->in.width + x;
      pixels[i][j] = inside && x >= 0 && x < w->in.width ? pixel_at(in, tile.image, pixel) : w->zeros;
    }
  }
  for (i64 v = 0, channels = w->inputs; v * LANES < channels; v++) {
    i64 c = vector_start(v, channels);
    vec half[6][6], d[6], r[6];
    for (int i = 0; i < span; i++) {
      UNROLL for (int j = 0; j < span; j++) d[j] = load(pixels[i][j] + c);
      transform_input(side, d, r);
      UNROLL for (int j = 0; j < span; j++) half[j][i] = r[j];
    }
    for (int j = 0; j < span; j++) {
      transform_input(side, half[j], r);
      UNROLL for (int i = 0; i < span; i++) store(planes + (j * span + i) * stride + c, r[i]);
    }
  }
}

// Transform one vector of a tile's planes along the first axis. Returns the size of a typical result for each channel,
// which is NaN where a result may not be finite.
INLINE vec transform_columns(const int side, const float *planes, i64 stride, vec half[4][6]) {
  const int span = side + 2;
  vec m[6], y[4], total = splat(0.0f);
  for (int j = 0; j < span; j++) {
    UNROLL for (int i = 0; i < span; i++) m[i] = in_register(load(planes + (j * span + i) * stride));
    vec sum = absolute(m[0]);
    UNROLL for (int i = 1; i < span; i++) sum += absolute(m[i]);
    total += sum;
    transform_output(side, m, y);
    UNROLL for (int i = 0; i < side; i++) half[i][j] = y[i];
  }
  // The divisors are those of random data. No result is 16 times the total.
  return total * (side == 2 ? 1.0f / 7 : 1.0f / 40) + total * 16.0f * 0.0f;
}

INLINE mask is_below(vec size, vec limit) { return ~(size >= limit); }  // NaN counts as below

// Return whether `any` holds in any channel, or `most` in most of those whose results are not all zero.
INLINE int any_or_most(mask any, mask most, vec typical) {
  vec votes = choose(most, splat(1.0f), choose(typical == 0.0f, splat(0.5f), splat(0.0f)));
  return sum_lanes(choose(any, splat(LANES), votes)) > LANES / 2;
}

// Return bit `4 * row + column` for each pixel of a tile that has a swamped result in one vector of channels.
//
// A result is swamped if it could be rounding error alone, or if it is small and chance does not explain that: most
// channels of its pixel are small too, or several pixels of its channel.
static __attribute__((noinline)) unsigned swamped_pixels(const Winograd *w, const float *planes, i64 stride, i64 height,
                                                         i64 width) {
  vec half[4][6], y[4][4], small_count = splat(0.0f);
  vec typical = w->side == 2 ? transform_columns(2, planes, stride, half) : transform_columns(4, planes, stride, half);
  // Six standard deviations of the measured error, which grows with the length of the sums.
  vec noise = typical * (1e-6f * (4 + 0.75f * sqrtf((float)(w->kernel_depth * w->inputs)))), small = typical * SMALL;
  for (i64 i = 0; i < height; i++) {
    w->side == 2 ? transform_output(2, half[i], y[i]) : transform_output(4, half[i], y[i]);
    for (i64 j = 0; j < width; j++) small_count += choose(absolute(y[i][j]) < small, splat(1.0f), splat(0.0f));
  }
  vec limit = choose(small_count >= 4.0f, small, noise);
  unsigned pixels = 0;
  for (i64 i = 0; i < height; i++) {
    for (i64 j = 0; j < width; j++) {
      vec size = absolute(y[i][j]);
      pixels |= (unsigned)any_or_most(is_below(size, limit), size < small, typical) << (4 * i + j);
    }
  }
  return pixels;
}

// Transform one tile's planes back, for the output vectors from `begin` to `end`. Returns its swamped_pixels.
INLINE unsigned write_tile(const int side, const Call *call, const Winograd *w, Position tile, const float *planes,
                           i64 stride, i64 begin, i64 end) {
  const int kind = (int)w->activation.kind;
  i64 height = side, width = side;
  while (tile.y + (height - 1) * w->dilation.height >= w->out.height) height--;
  while (tile.x + (width - 1) * w->dilation.width >= w->out.width) width--;
  i64 pixel = (tile.z * w->out.height + tile.y) * w->out.width + tile.x, row_pixels = w->dilation.height * w->out.width;
  i64 pixel_stride = w->dilation.width * call->out.pixel_stride, row = row_pixels * call->out.pixel_stride;
  i64 residual_stride = w->dilation.width * call->second.pixel_stride;
  i64 residual_row = row_pixels * call->second.pixel_stride;
  float *out = pixel_at(call->out, tile.image, pixel);
  const float *residual = call->second.data ? pixel_at(call->second, tile.image, pixel) : NULL;
  unsigned swamped = 0;
  vec low = lowest_of(&w->activation), high = highest_of(&w->activation);
  for (i64 v = begin; v < end; v++, planes += LANES) {
    i64 c = vector_start(v, w->outputs);
    vec half[4][6], y[4], bias = load(w->bias + c);
    vec typical = transform_columns(side, planes, stride, half), least = typical;
    for (int i = 0; i < height; i++) {
      transform_output(side, half[i], y);
      UNROLL for (int j = 0; j < side; j++) {
        if (j >= width) break;
        least = at_most(absolute(y[j]), least);
        vec value = y[j] + bias;
        if (residual) value += load(residual + i * residual_row + j * residual_stride + c);
        if (kind == RELU || kind == CLAMP) value = activate(CLAMP, value, low, high);
        store(out + i * row + j * pixel_stride + c, value);
      }
    }
    // Each channel's least result clears nearly all tiles of ordinary data.
    if (any_or_most(is_below(least, typical * TINY), least < typical * SMALL, typical)) {
      swamped |= swamped_pixels(w, planes, stride, height, width);
    }
  }
  if (kind > CLAMP) {
    float *rows[16];
    for (i64 i = 0; i < height * width; i++) rows[i] = out + i / width * row + i % width * pixel_stride;
    activate_rows(&w->activation, rows, height * width, begin * LANES,
                  smaller(end * LANES, w->outputs) - begin * LANES);
  }
  return swamped;
}

// Compute some pixels without Winograd's algorithm, for the output vectors from `begin` to `end`.
static void convolve_directly(const Call *call, const Winograd *w, const Position *pixels, i64 count, i64 begin,
                              i64 end) {
  const float *rows[MOST_SWAMPED], *residual[MOST_SWAMPED];
  float *out[MOST_SWAMPED];
  for (i64 i = 0; i < count; i++) {
    i64 pixel = (pixels[i].z * w->out.height + pixels[i].y) * w->out.width + pixels[i].x;
    out[i] = pixel_at(call->out, pixels[i].image, pixel);
    if (call->second.data) residual[i] = pixel_at(call->second, pixels[i].image, pixel);
  }
  i64 taps = 9 * w->kernel_depth, vectors = divide_up(w->outputs, LANES);
  Product p = {.rows = rows, .count = count, .taps = 1, .depth = w->inputs, .out = out, .lanes = LANES};
  for (i64 tap = 0; tap < taps; tap++, p.resume = 1) {
    for (i64 i = 0; i < count; i++) {
      i64 z = pixels[i].z + tap / 9 * w->dilation.depth - w->padding.depth;
      i64 y = pixels[i].y + tap / 3 % 3 * w->dilation.height - w->padding.height;
      i64 x = pixels[i].x + tap % 3 * w->dilation.width - w->padding.width;
      int inside = z >= 0 && z < w->in.depth && y >= 0 && y < w->in.height && x >= 0 && x < w->in.width;
      rows[i] = inside ? pixel_at(call->in, pixels[i].image, (z * w->in.height + y) * w->in.width + x) : w->zeros;
    }
    if (tap == taps - 1) {
      p.residual = call->second.data ? residual : NULL;
      p.activation = &w->activation;
    }
    for (i64 v = begin, panel; v < end; v += panel) {
      panel = panel_width(vectors - v);
      p.weights = w->packed + (v * taps + tap * panel) * w->inputs * LANES;
      p.upcoming = p.weights + panel * w->inputs * LANES;
      p.column = vector_start(v, w->outputs);
      p.last = vector_start(v + panel - 1, w->outputs) - p.column;
      p.bias = w->bias + p.column;
      multiply_panel(&p, panel);
    }
  }
  if (needs_second_pass(&w->activation)) {
    activate_rows(&w->activation, out, count, begin * LANES, smaller(end * LANES, w->outputs) - begin * LANES);
  }
}

// Return whether the weights are whole numbers, judging by one vector of the middle tap. Such a convolution counts
// things, and its results may be compared for equality, so all of them are computed directly.
static int counts(const Winograd *w) {
  i64 panel = panel_width(divide_up(w->outputs, LANES));
  vec some = load(w->packed + 9 * w->kernel_depth / 2 * panel * w->inputs * LANES);
  vec fraction = some - ((some + 0x1.8p23f) - 0x1.8p23f);
  return sum_lanes(absolute(fraction)) == 0 && sum_lanes(absolute(some)) > 0;
}

INLINE void convolve_tiles(const int side, const Call *call, const Winograd *w, i64 task, i64 worker) {
  const i64 planes = (side + 2) * (side + 2);
  const Extent gap = w->dilation;
  i64 across = tiles_along(w->out.width, side, gap.width), down = tiles_along(w->out.height, side, gap.height);
  i64 total = call->images * w->out.depth * down * across, blocks = divide_up(total, w->block);
  i64 first = task % blocks * w->block, count = smaller(w->block, total - first), part = task / blocks;
  i64 vectors = divide_up(w->outputs, LANES), units = units_in(vectors), depth = w->kernel_depth * w->inputs;
  i64 width = smaller(vectors, (w->chunk + 1) * PANEL - 1) * LANES;
  i64 in_stride = count * depth + GAP, out_stride = count * width + GAP;
  float *in_planes = call->scratch + worker * call->scratch_size;
  float *out_planes = in_planes + divide_up(planes * in_stride, 16) * 16;

  Position tiles[MOST_TILES];
  const float *rows[MOST_TILES];
  float *out[MOST_TILES];
  for (i64 t = 0; t < count; t++) {
    i64 row = (first + t) / across, slice = row / down;
    tiles[t] = (Position){slice / w->out.depth, slice % w->out.depth, tile_start(row % down, side, gap.height),
                          tile_start((first + t) % across, side, gap.width)};
    rows[t] = in_planes + t * depth;
    out[t] = out_planes + t * width;
    for (i64 k = 0; k < w->kernel_depth; k++) {
      i64 z = tiles[t].z + k * gap.depth - w->padding.depth;
      read_tile(side, w, call->in, tiles[t], z, in_planes + t * depth + k * w->inputs, in_stride);
    }
  }

  const unsigned always = counts(w) ? (side == 2 ? 0x33 : 0xffff) : 0;
  Product p = {.rows = rows, .count = count, .taps = 1, .depth = depth, .out = out, .lanes = LANES};
  for (i64 unit = units * part / w->parts, stop = units * (part + 1) / w->parts; unit < stop; unit += w->chunk) {
    i64 begin = unit_start(unit, vectors), end = unit_start(smaller(unit + w->chunk, stop), vectors);
    for (i64 plane = 0; plane < planes; plane++) {
      p.offset = plane * in_stride;
      for (i64 v = begin; v < end;) {
        i64 panel = panel_width(vectors - v), next = v + panel, next_plane = plane;
        if (next == end) next = ++next_plane < planes ? begin : end % vectors;
        p.weights = w->weights + (v * planes + plane * panel) * depth * LANES;
        p.upcoming = w->weights + (next * planes + next_plane % planes * panel_width(vectors - next)) * depth * LANES;
        p.column = plane * out_stride + (v - begin) * LANES;
        p.last = (panel - 1) * LANES;
        multiply_panel(&p, panel);
        v += panel;
      }
    }
    Position swamped[MOST_SWAMPED];
    for (i64 t = 0, found = 0; t < count; t++) {
      Position tile = tiles[t];
      unsigned set = always | write_tile(side, call, w, tile, out[t], out_stride, begin, end);
      for (; set; set &= set - 1) {
        int bit = __builtin_ctz(set);
        Position pixel = {tile.image, tile.z, tile.y + bit / 4 * gap.height, tile.x + bit % 4 * gap.width};
        if (pixel.y < w->out.height && pixel.x < w->out.width) swamped[found++] = pixel;
      }
      if (found && (found + side * side > MOST_SWAMPED || t == count - 1)) {
        convolve_directly(call, w, swamped, found, begin, end);
        found = 0;
      }
    }
  }
}

INLINE i64 tasks_for_a_group(const Call *call, const Winograd *w) {
  i64 tiles = call->images * w->out.depth * tiles_along(w->out.height, w->side, w->dilation.height) *
              tiles_along(w->out.width, w->side, w->dilation.width);
  return divide_up(tiles, w->block) * w->parts;
}

static void convolve_block(const void *context, i64 task, i64 worker) {
  // Each group is a convolution of its own, on a slice of the channels.
  Call call = *((const Job *)context)->call;
  Winograd w = *(const Winograd *)((const Job *)context)->arguments;
  i64 tasks = tasks_for_a_group(&call, &w), group = task / tasks, planes = (w.side + 2) * (w.side + 2);
  call.in.data += group * w.inputs;
  call.out.data += group * w.outputs;
  if (call.second.data) call.second.data += group * w.outputs;
  w.bias += group * w.outputs;
  i64 plane_size = w.kernel_depth * w.inputs * divide_up(w.outputs, LANES) * LANES;
  w.weights += group * planes * plane_size;
  w.packed += group * 9 * plane_size;
  if (w.side == 2) {
    convolve_tiles(2, &call, &w, task % tasks, worker);
  } else {
    convolve_tiles(4, &call, &w, task % tasks, worker);
  }
}

EXPORT void al_winograd(const Call *call, const Winograd *w) {
  run_tasks(call, w, call->threads, w->groups * tasks_for_a_group(call, w), convolve_block);
}

// Transform weights that pack.c has packed. A panel's [depth][3][3][input] becomes [plane][depth][input].
typedef struct {
  float *transformed;
  const float *packed;
  i64 side, kernel_depth, groups, inputs, outputs;
} WinogradWeights;

INLINE void transform_panel(const int side, const WinogradWeights *w, const float *from, float *to, i64 width) {
  i64 tap = w->inputs * width * LANES, plane = w->kernel_depth * tap;
  for (i64 k = 0; k < w->kernel_depth; k++) {
    for (i64 at = 0; at < tap; at += LANES) {
      vec half[6][3], g[3], u[6];
      UNROLL for (int i = 0; i < 3; i++) {
        UNROLL for (int j = 0; j < 3; j++) g[j] = load(from + (k * 9 + i * 3 + j) * tap + at);
        transform_kernel(side, g, u);
        UNROLL for (int j = 0; j < side + 2; j++) half[j][i] = u[j];
      }
      for (int j = 0; j < side + 2; j++) {
        transform_kernel(side, half[j], u);
        UNROLL for (int i = 0; i < side + 2; i++) store(to + (j * (side + 2) + i) * plane + k * tap + at, u[i]);
      }
    }
  }
}

static void transform_unit(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const WinogradWeights *w = arguments;
  i64 vectors = divide_up(w->outputs, LANES), size = w->kernel_depth * w->inputs * LANES;
  i64 group = task / units_in(vectors), unit = task % units_in(vectors);
  for (i64 v = unit_start(unit, vectors); v < unit_start(unit + 1, vectors); v += panel_width(vectors - v)) {
    i64 at = (group * vectors + v) * size;
    if (w->side == 2) {
      transform_panel(2, w, w->packed + at * 9, w->transformed + at * 16, panel_width(vectors - v));
    } else {
      transform_panel(4, w, w->packed + at * 9, w->transformed + at * 36, panel_width(vectors - v));
    }
  }
}

EXPORT void al_winograd_weights(const WinogradWeights *w, Workspace *workspace) {
  parallel(workspace->threads, w->groups * units_in(divide_up(w->outputs, LANES)), transform_unit, w);
}

EXPORT_SIZE(Winograd);
EXPORT_SIZE(WinogradWeights);
EXPORT_VALUE(MOST_TILES);
EXPORT_VALUE(GAP);

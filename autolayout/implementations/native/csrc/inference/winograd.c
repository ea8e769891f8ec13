// A convolution of stride 1 by Winograd's algorithm, on tiles of 4x4, 2x2 or 1x4 outputs.
//
// The kernel is cut into pieces: of 3x3 taps for the square tiles, and of 1x3 for the others, with zeros after its last
// tap. The inputs that a piece reads for a tile are transformed into as many planes. Each plane is one matrix product
// with transformed weights, over all pieces and input channels, and the planes are transformed back.
// With dilation, a tile's pixels lie that far apart. out = activation(convolution(in) + bias + second).
//
// A tile's rounding errors are in proportion to its largest numbers, and reach all its outputs. So an output that is
// far smaller than the rest of its tile is "swamped", and is computed again directly. That one rule keeps exact zeros,
// and confines a NaN, an infinity or a huge no-data value to the outputs that read it. See swamped_pixels.
//
// Contract: a group has at least LANES input and output channels, `block` <= MOST_TILES, and the scratch memory is as
// convolution.py computes it. Square tiles need a kernel that is 3x3 in its last two axes.
#include "winograd.h"

#include <math.h>

#define MOST_TILES 96
#define GAP 16  // floats between planes, so that they do not fall into the same cache sets

#define MOST_SWAMPED 96  // pixels that are computed directly at a time

// Shares of a tile's typical result. Ordinary data has a small result once in 160, and a tiny one once in 10,000.
#define SMALL (1.0f / 128)
#define TINY (1.0f / 8192)

typedef struct {
  i64 tile_height, tile_width;  // in outputs
  Extent in, out, kernel, padding, dilation;
  i64 groups, inputs, outputs;  // the channels are those of one group
  const float *weights;         // transformed
  const float *packed;          // the same weights as conv.c takes them
  const float *bias;
  const float *zeros;  // as many as the larger channel count
  i64 block, parts;    // a task takes `block` tiles, and one of `parts` shares of the output channels
  i64 chunk;           // units of output channels between two output transforms
  Activation activation;
} Winograd;

INLINE void transform_input(const int size, const vec d[6], vec r[6]) {
  if (size == 2) {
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

INLINE void transform_output(const int size, const vec m[6], vec y[4]) {
  if (size == 1) {
    y[0] = m[0];
    return;
  }
  if (size == 2) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
    return;
  }
  vec sum_p = m[1] + m[2], gap_p = m[1] - m[2], sum_q = m[3] + m[4], gap_q = m[3] - m[4];
  y[0] = m[0] + sum_p + sum_q;
  y[1] = P * gap_p + Q * gap_q;
  y[2] = P * P * sum_p + Q * Q * sum_q;
  y[3] = P * P * P * gap_p + (Q * Q * Q * gap_q + m[5]);
}

// An output pixel. A tile is known by its first one.
typedef struct {
  i64 image, z, y, x;
} Position;

// The tiles along one axis. With dilation, `gap` of them interleave, and the next so many start after those.
INLINE i64 tiles_along(i64 length, i64 size, i64 gap) {
  return length / (size * gap) * gap + smaller(length % (size * gap), gap);
}
INLINE i64 tile_start(i64 index, i64 size, i64 gap) { return index / gap * size * gap + index % gap; }

// Return the input pixel that one tap reads for an output pixel. It may lie in the padding.
INLINE Position read_by(const Winograd *w, Position pixel, Extent tap) {
  return (Position){pixel.image, pixel.z + tap.depth * w->dilation.depth - w->padding.depth,
                    pixel.y + tap.height * w->dilation.height - w->padding.height,
                    pixel.x + tap.width * w->dilation.width - w->padding.width};
}

// Transform the inputs from `first` on, for all input channels, into `planes`, which lie `stride` floats apart.
INLINE void read_tile(const int tile_height, const int tile_width, const Winograd *w, View in, Position first,
                      float *planes, i64 stride) {
  const int down = span_of(tile_height), across = span_of(tile_width);
  const float *pixels[6][6];
  UNROLL for (int i = 0; i < down; i++) {
    i64 z = first.z, y = first.y + i * w->dilation.height;
    int inside = z >= 0 && z < w->in.depth && y >= 0 && y < w->in.height;
    UNROLL for (int j = 0; j < across; j++) {
      i64 x = first.x + j * w->dilation.width, pixel = (z * w->in.height + y) * w->in.width + x;
      pixels[i][j] = inside && x >= 0 && x < w->in.width ? pixel_at(in, first.image, pixel) : w->zeros;
    }
  }
  for (i64 v = 0, channels = w->inputs; v * LANES < channels; v++) {
    i64 c = vector_start(v, channels);
    vec half[6][6], d[6], r[6];
    for (int i = 0; i < down; i++) {
      UNROLL for (int j = 0; j < across; j++) d[j] = load(pixels[i][j] + c);
      transform_input(tile_width, d, r);
      UNROLL for (int j = 0; j < across; j++) {
        if (tile_height == 1) store(planes + j * stride + c, r[j]);
        half[j][i] = r[j];
      }
    }
    for (int j = 0; tile_height > 1 && j < across; j++) {
      transform_input(tile_height, half[j], r);
      UNROLL for (int i = 0; i < down; i++) store(planes + (j * down + i) * stride + c, r[i]);
    }
  }
}

// Transform one vector of a tile's planes along the first axis. Returns the size of a typical result for each channel,
// which is NaN where a result may not be finite.
INLINE vec transform_columns(const int tile_height, const int tile_width, const float *planes, i64 stride,
                             vec half[4][6]) {
  const int down = span_of(tile_height);
  vec m[6], y[4], total = splat(0.0f);
  for (int j = 0; j < span_of(tile_width); j++) {
    UNROLL for (int i = 0; i < down; i++) m[i] = in_register(load(planes + (j * down + i) * stride));
    vec sum = absolute(m[0]);
    UNROLL for (int i = 1; i < down; i++) sum += absolute(m[i]);
    total += sum;
    transform_output(tile_height, m, y);
    UNROLL for (int i = 0; i < tile_height; i++) half[i][j] = y[i];
  }
  // The divisors are those of random data. No result is 16 times the total.
  return total * (tile_height == 1 ? 1.0f / 6 : tile_height == 2 ? 1.0f / 7 : 1.0f / 40) + total * 16.0f * 0.0f;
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
  vec typical = w->tile_height == 1   ? transform_columns(1, 4, planes, stride, half)
                : w->tile_height == 2 ? transform_columns(2, 2, planes, stride, half)
                                      : transform_columns(4, 4, planes, stride, half);
  const i64 steps = pixels_in(pieces_of(w->tile_height, w->kernel)) * w->inputs;
  // Six standard deviations of the measured error, which grows with the length of the sums.
  vec noise = typical * (1e-6f * (4 + 0.75f * sqrtf((float)steps))), small = typical * SMALL;
  for (i64 i = 0; i < height; i++) {
    w->tile_width == 2 ? transform_output(2, half[i], y[i]) : transform_output(4, half[i], y[i]);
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
INLINE unsigned write_tile(const int tile_height, const int tile_width, const Call *call, const Winograd *w,
                           Position tile, const float *planes, i64 stride, i64 begin, i64 end) {
  const int kind = (int)w->activation.kind;
  i64 height = tile_height, width = tile_width;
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
    vec typical = transform_columns(tile_height, tile_width, planes, stride, half), least = typical;
    for (int i = 0; i < height; i++) {
      transform_output(tile_width, half[i], y);
      UNROLL for (int j = 0; j < tile_width; j++) {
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
  const Extent kernel = w->kernel;
  i64 taps = pixels_in(kernel), vectors = divide_up(w->outputs, LANES);
  Product p = {.rows = rows, .count = count, .taps = 1, .depth = w->inputs, .out = out, .lanes = LANES};
  for (i64 tap = 0; tap < taps; tap++, p.resume = 1) {
    const i64 row = tap / kernel.width;
    const Extent place = {row / kernel.height, row % kernel.height, tap % kernel.width};
    for (i64 i = 0; i < count; i++) {
      const Position read = read_by(w, pixels[i], place);
      i64 z = read.z, y = read.y, x = read.x;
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
  vec some = load(w->packed + pixels_in(w->kernel) / 2 * panel * w->inputs * LANES);
  vec fraction = some - ((some + 0x1.8p23f) - 0x1.8p23f);
  return sum_lanes(absolute(fraction)) == 0 && sum_lanes(absolute(some)) > 0;
}

INLINE void convolve_tiles(const int tile_height, const int tile_width, const Call *call, const Winograd *w, i64 task,
                           i64 worker) {
  const i64 planes = planes_in(tile_height, tile_width);
  const Extent gap = w->dilation, pieces = pieces_of(tile_height, w->kernel);
  i64 across = tiles_along(w->out.width, tile_width, gap.width),
      down = tiles_along(w->out.height, tile_height, gap.height);
  i64 total = call->images * w->out.depth * down * across, blocks = divide_up(total, w->block);
  i64 first = task % blocks * w->block, count = smaller(w->block, total - first), part = task / blocks;
  i64 vectors = divide_up(w->outputs, LANES), units = units_in(vectors), depth = pixels_in(pieces) * w->inputs;
  i64 width = smaller(vectors, (w->chunk + 1) * PANEL - 1) * LANES;
  i64 in_stride = count * depth + GAP, out_stride = count * width + GAP;
  float *in_planes = call->scratch + worker * call->scratch_size;
  float *out_planes = in_planes + divide_up(planes * in_stride, 16) * 16;

  Position tiles[MOST_TILES];
  const float *rows[MOST_TILES];
  float *out[MOST_TILES];
  for (i64 t = 0; t < count; t++) {
    i64 row = (first + t) / across, slice = row / down;
    tiles[t] = (Position){slice / w->out.depth, slice % w->out.depth, tile_start(row % down, tile_height, gap.height),
                          tile_start((first + t) % across, tile_width, gap.width)};
    rows[t] = in_planes + t * depth;
    out[t] = out_planes + t * width;
    float *piece = in_planes + t * depth;
    for (Extent tap = {0}; tap.depth < pieces.depth; tap.depth++) {
      for (tap.height = 0; tap.height < pieces.height; tap.height++) {
        for (tap.width = 0; tap.width < 3 * pieces.width; tap.width += 3, piece += w->inputs) {
          read_tile(tile_height, tile_width, w, call->in, read_by(w, tiles[t], tap), piece, in_stride);
        }
      }
    }
  }

  const unsigned always = counts(w) ? (tile_height == 1 ? 0xf : tile_height == 2 ? 0x33 : 0xffff) : 0;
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
      unsigned set = always | write_tile(tile_height, tile_width, call, w, tile, out[t], out_stride, begin, end);
      for (; set; set &= set - 1) {
        int bit = __builtin_ctz(set);
        Position pixel = {tile.image, tile.z, tile.y + bit / 4 * gap.height, tile.x + bit % 4 * gap.width};
        if (pixel.y < w->out.height && pixel.x < w->out.width) swamped[found++] = pixel;
      }
      if (found && (found + tile_height * tile_width > MOST_SWAMPED || t == count - 1)) {
        convolve_directly(call, w, swamped, found, begin, end);
        found = 0;
      }
    }
  }
}

INLINE i64 tasks_for_a_group(const Call *call, const Winograd *w) {
  i64 tiles = call->images * w->out.depth * tiles_along(w->out.height, w->tile_height, w->dilation.height) *
              tiles_along(w->out.width, w->tile_width, w->dilation.width);
  return divide_up(tiles, w->block) * w->parts;
}

static void convolve_block(const void *context, i64 task, i64 worker) {
  // Each group is a convolution of its own, on a slice of the channels.
  Call call = *((const Job *)context)->call;
  Winograd w = *(const Winograd *)((const Job *)context)->arguments;
  i64 tasks = tasks_for_a_group(&call, &w), group = task / tasks;
  call.in.data += group * w.inputs;
  call.out.data += group * w.outputs;
  if (call.second.data) call.second.data += group * w.outputs;
  w.bias += group * w.outputs;
  i64 tap_size = w.inputs * divide_up(w.outputs, LANES) * LANES;
  w.weights +=
      group * planes_in(w.tile_height, w.tile_width) * pixels_in(pieces_of(w.tile_height, w.kernel)) * tap_size;
  w.packed += group * pixels_in(w.kernel) * tap_size;
  if (w.tile_height == 1) {
    convolve_tiles(1, 4, &call, &w, task % tasks, worker);
  } else if (w.tile_height == 2) {
    convolve_tiles(2, 2, &call, &w, task % tasks, worker);
  } else {
    convolve_tiles(4, 4, &call, &w, task % tasks, worker);
  }
}

EXPORT void al_winograd(const Call *call, const Winograd *w) {
  run_tasks(call, w, call->threads, w->groups * tasks_for_a_group(call, w), convolve_block);
}

EXPORT_SIZE(Winograd);
EXPORT_VALUE(MOST_TILES);
EXPORT_VALUE(GAP);

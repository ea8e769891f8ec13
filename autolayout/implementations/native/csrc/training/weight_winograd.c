// A block of a weight gradient by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications:
//     dweight = G' (sum over tiles of (A grad A') * (B' x B)) G.
//
// Rounding errors are in proportion to the largest numbers in the tiles, and reach all nine taps. So, as in
// inference/winograd.c, a tap that is far smaller than the rest is "swamped", and is computed again directly.
//
// Contract: see weight_sums.h. Along the height and the width, the kernel is 3 and the stride and dilation are 1.
// `taps` lists all nine for each depth that it lists. The depths are summed one after another.
// A block has at most WIDEST input and output channels.
#include "weight_sums.h"

#define PLANES 36
#define WIDEST 64
#define TINY (1.0f / 4096)  // of a typical tap. A smaller one may be swamped
#define SMALL (1.0f / 128)  // the same, beside a tap that is known to be
#define MOST_SWAMPED 16     // taps of a block. With more, a no-data value is the likely cause, and spoils others too

typedef struct {
  i64 a_stride, b_stride;           // from one tile's channels to the next one's
  i64 a_plane, b_plane, sum_plane;  // from one plane to the next
} Layout;

static Layout layout_of(const WeightGradient *call) {
  i64 a_stride = round_up(call->output_block, LANES), b_stride = round_up(call->input_block, LANES);
  return (Layout){a_stride, b_stride, spread(call->step * a_stride), spread(call->step * b_stride),
                  spread(call->output_block * b_stride)};
}

i64 winograd_scratch(const WeightGradient *call) {
  Layout layout = layout_of(call);
  return PLANES * (layout.a_plane + layout.b_plane + layout.sum_plane);
}

INLINE void transform_input(const vec d[6], vec t[6]) {
  vec even = d[4] - 4.0f * d[2], odd = d[3] - 4.0f * d[1], near = d[4] - d[2], far = d[3] - d[1];
  t[0] = 4.0f * (d[0] - d[2]) + near;
  t[1] = even + odd;
  t[2] = even - odd;
  t[3] = near + 2.0f * far;
  t[4] = near - 2.0f * far;
  t[5] = d[5] - d[3] - 4.0f * far;
}

INLINE void transform_gradient(const vec g[6], vec t[6]) {
  vec even = g[0] + g[2], odd = g[1] + g[3], wide_even = g[0] + 4.0f * g[2], wide_odd = g[1] + 4.0f * g[3];
  t[0] = g[0];
  t[1] = even + odd;
  t[2] = even - odd;
  t[3] = wide_even + 2.0f * wide_odd;
  t[4] = wide_even - 2.0f * wide_odd;
  t[5] = g[3];
}

INLINE void transform_sums(const vec u[6], vec w[3]) {
  vec near = (u[1] + u[2]) * (1.0f / 6), far = u[3] + u[4];
  w[0] = u[0] * 0.25f - near + far * (1.0f / 24);
  w[1] = (u[2] - u[1]) * (1.0f / 6) + (u[3] - u[4]) * (1.0f / 12);
  w[2] = u[5] - near + far * (1.0f / 6);
}

// A square of pixels from one plane of an image. It may reach past the edges, where it is zero.
typedef struct {
  const float *plane;
  i64 height, width, pixel_stride, top, left;
} Square;

INLINE void transform_vector(const Square *square, int side, int inside, float *to, i64 plane, i64 c, i64 count) {
  vec half[6][6], line[6], done[6];
  UNROLL for (int i = 0; i < side; i++) {
    i64 row = square->top + i;
    UNROLL for (int j = 0; j < side; j++) {
      i64 column = square->left + j;
      int exists = inside || ((uint64_t)row < (uint64_t)square->height && (uint64_t)column < (uint64_t)square->width);
      line[j] = exists ? load_first(square->plane + (row * square->width + column) * square->pixel_stride + c, count)
                       : splat(0.0f);
    }
    side == 6 ? transform_input(line, half[i]) : transform_gradient(line, half[i]);
  }
  UNROLL for (int j = 0; j < 6; j++) {
    UNROLL for (int i = 0; i < side; i++) line[i] = half[i][j];
    side == 6 ? transform_input(line, done) : transform_gradient(line, done);
    UNROLL for (int i = 0; i < 6; i++) store(to + (i * 6 + j) * plane + c, done[i]);
  }
}

INLINE void transform_square(Square square, int side, i64 channels, float *to, i64 plane) {
  i64 c = 0;
  if (square.top >= 0 && square.left >= 0 && square.top + side <= square.height && square.left + side <= square.width) {
    for (; c + LANES <= channels; c += LANES) transform_vector(&square, side, 1, to, plane, c, LANES);
  }
  for (; c + LANES <= channels; c += LANES) transform_vector(&square, side, 0, to, plane, c, LANES);
  if (c < channels) transform_vector(&square, side, 0, to, plane, c, (channels - c) & (LANES - 1));
}

// Write the nine taps for one vector of input channels, and replace the first plane of `sums` with the size of a
// typical tap. `check` becomes NaN if they are not finite, and otherwise positive if one is tiny.
INLINE void finish_vector(float *sums, i64 plane, float *to, i64 inputs, vec *check, i64 c, i64 count) {
  vec half[6][3], line[6], done[3], total = splat(0.0f);
  UNROLL for (int i = 0; i < 6; i++) {
    UNROLL for (int j = 0; j < 6; j++) line[j] = in_register(load(sums + (i * 6 + j) * plane + c));
    // Planes 2 and 4 along each axis are made of the same pixels as 1 and 3.
    if (i != 2 && i != 4) total += (absolute(line[0]) + absolute(line[1])) + (absolute(line[3]) + absolute(line[5]));
    transform_sums(line, half[i]);
  }
  // The divisor is that of random data. The last term is NaN where a tap may have overflowed.
  vec typical = total * (1.0f / 144) + total * 64.0f * 0.0f, least = typical;
  UNROLL for (int j = 0; j < 3; j++) {
    UNROLL for (int i = 0; i < 6; i++) line[i] = half[i][j];
    transform_sums(line, done);
    UNROLL for (int i = 0; i < 3; i++) {
      store_first(to + (i * 3 + j) * inputs + c, done[i], count);
      least = at_most(absolute(done[i]), least);
    }
  }
  store(sums + c, typical);
  *check += choose(least < typical * TINY, splat(1.0f), typical * 0.0f);
}

// The tiles that a block sums at one depth of the kernel: those of its part, in the output planes at which that depth
// lies inside the input.
typedef struct {
  const WeightGradient *call;
  const Block *block;
  i64 shift, first_depth, depths, down, across, first, end;
  float *taps;  // the block's sums at this depth
} Tiles;

static Tiles tiles_of(const WeightGradient *call, const Block *block, i64 first_tap) {
  const Axis *depth = &call->window.depth;
  Tiles t = {.call = call, .block = block, .shift = call->taps[first_tap].depth};
  t.first_depth = divide_up(larger(0, -t.shift), depth->stride);
  t.depths = smaller(depth->output, divide_up(depth->input - t.shift, depth->stride)) - t.first_depth;
  t.down = divide_up(call->window.height.output, 4), t.across = divide_up(call->window.width.output, 4);
  i64 all = call->window.batch * t.depths * t.down * t.across;
  t.first = share_start(all, call->parts, block->part), t.end = share_start(all, call->parts, block->part + 1);
  t.taps = block->sums + first_tap * block->inputs;
  return t;
}

INLINE void locate(const Tiles *t, i64 tile, Square *grad, Square *x) {
  const WeightGradient *call = t->call;
  const Axis *depth = &call->window.depth, *height = &call->window.height, *width = &call->window.width;
  i64 row = tile / t->across, left = tile % t->across * 4, top = row % t->down * 4;
  i64 image = row / t->down / t->depths, d = t->first_depth + row / t->down % t->depths;
  i64 output = (image * depth->output + d) * height->output * width->output;
  i64 input = (image * depth->input + d * depth->stride + t->shift) * height->input * width->input;
  *grad = (Square){
      t->block->grad + output * call->grad_stride, height->output, width->output, call->grad_stride, top, left};
  *x = (Square){t->block->x + input * call->x_stride,
                height->input,
                width->input,
                call->x_stride,
                top - height->padding,
                left - width->padding};
}

// The pixels of a run of tiles that lie inside the image. Rows and columns count from the first tile's corner.
typedef struct {
  Square first;
  i64 top, bottom, left, right;
} Strip;

INLINE Strip strip_of(Square s, i64 rows, i64 columns) {
  return (Strip){s, larger(0, -s.top), smaller(rows, s.height - s.top), larger(0, -s.left),
                 smaller(columns, s.width - s.left)};
}

INLINE const float *pixel_in(const Strip *strip, i64 row, i64 column) {
  const Square *s = &strip->first;
  return s->plane + ((s->top + row) * s->width + s->left + column) * s->pixel_stride;
}

// Find the strips from a tile to the end of its row. Returns the next tile.
static i64 next_strips(const Tiles *t, i64 tile, Strip *grad, Strip *x) {
  i64 count = smaller(t->across - tile % t->across, t->end - tile);
  Square grad_square, x_square;
  locate(t, tile, &grad_square, &x_square);
  *grad = strip_of(grad_square, 4, 4 * count), *x = strip_of(x_square, 6, 4 * count + 2);
  return tile + count;
}

INLINE float *tap_at(const Tiles *t, i64 output, i64 input, i64 tap) {
  return t->taps + output * t->block->row_stride + tap * t->block->inputs + input;
}

// Compute a tiny tap directly if it is swamped, and return whether it was. It is not if it is a sum of ordinary terms
// that happen to cancel, which the first few of them show.
static int mend_tap(const Tiles *t, i64 output, i64 input, i64 tap, double typical) {
  double sum = 0, squares = 0;
  i64 down = tap / 3, right = tap % 3;
  for (i64 tile = t->first; tile < t->end;) {
    Strip grad, x;
    tile = next_strips(t, tile, &grad, &x);
    for (i64 i = larger(grad.top, x.top - down); i < smaller(grad.bottom, x.bottom - down); i++) {
      for (i64 j = larger(grad.left, x.left - right); j < smaller(grad.right, x.right - right); j++) {
        double term = (double)pixel_in(&grad, i, j)[output] * pixel_in(&x, i + down, j + right)[input];
        sum += term, squares += term * term;
      }
      if (squares * 256 > typical * typical) return 0;
    }
  }
  *tap_at(t, output, input, tap) = (float)sum;
  return 1;
}

// One word for a tile of one channel has bit `6 * row + column` set for each pixel that is not zero.
typedef uint64_t word __attribute__((may_alias));
typedef uint64_t words __attribute__((vector_size(4 * LANES), aligned(8), may_alias));
#define WORDS (LANES / 2)

INLINE void mark_vector(const Strip *tile, int side, word *to, i64 stride, i64 c, i64 count) {
  bits halves[2] = {0};  // of three rows each
  UNROLL for (int i = 0; i < side; i++) {
    if (i < tile->top || i >= tile->bottom) continue;
    UNROLL for (int j = 0; j < side; j++) {
      if (j < tile->left || j >= tile->right) continue;
      halves[i / 3] |= (bits)(load_first(pixel_in(tile, i, j) + c, count) != 0.0f) & 1u << (i % 3 * 6 + j);
    }
  }
  for (i64 lane = 0; lane < count; lane++) to[(c + lane) * stride] = halves[0][lane] | (word)halves[1][lane] << 18;
}

INLINE int overlap(const word *grad, const word *x, i64 count, int tap) {
  words found = {0};
  for (i64 i = 0; i < count; i += WORDS)
    found |= *(const words *)(grad + i) & *(const words *)(x + i) >> (tap / 3 * 6 + tap % 3);
  word any = 0;
  UNROLL for (int lane = 0; lane < WORDS; lane++) any |= found[lane];
  return any != 0;
}

// A bit for each tap, for each output and input channel.
typedef struct {
  uint16_t of[WIDEST][WIDEST];
  char in_output[WIDEST];  // whether an output channel may have any
} TapSets;

#define EACH_TAP(sets, block)                                                         \
  for (i64 output = 0; output < (block)->outputs; output++)                           \
    for (i64 input = 0; (sets).in_output[output] && input < (block)->inputs; input++) \
      for (int rest = (sets).of[output][input], tap; rest && (tap = __builtin_ctz(rest), 1); rest &= rest - 1)

// Add each tap that is tiny in a quarter of a channel's pairs to all of its pairs. In a flat image, a pair's planes can
// all cancel together, and its rounding errors then do not look tiny.
static void extend_to_channels(TapSets *sets, const Block *block) {
  uint8_t by_output[WIDEST][9] = {0}, by_input[WIDEST][9] = {0};
  uint16_t of_output[WIDEST] = {0}, of_input[WIDEST] = {0};
  EACH_TAP(*sets, block) {
    if (++by_output[output][tap] * 4 > block->inputs) of_output[output] |= 1 << tap;
    if (++by_input[input][tap] * 4 > block->outputs) of_input[input] |= 1 << tap;
  }
  for (i64 output = 0; output < block->outputs; output++) {
    for (i64 input = 0; input < WIDEST; input++) sets->of[output][input] |= of_output[output] | of_input[input];
    sets->in_output[output] = 1;
  }
}

// Set to zero the tiny taps whose terms are all zero, and take them out of the set. Channels that a ReLU leaves nearly
// empty make thousands of those, and this finds them all in one pass. `a` and `b` are the planes' memory.
static void clear_empty_taps(const Tiles *t, TapSets *tiny, word *a, word *b) {
  TapSets empty = *tiny;
  extend_to_channels(&empty, t->block);
  i64 most = 16 * t->call->step, stride = most + WORDS;  // two floats each, where PLANES * step fit
  for (i64 first = t->first; first < t->end; first += most) {
    i64 count = smaller(most, t->end - first);
    for (i64 i = 0; i < round_up(count, WORDS); i++) {
      Square grad, x;
      locate(t, first + smaller(i, count - 1), &grad, &x);
      Strip grad_tile = strip_of(grad, 4, 4), x_tile = strip_of(x, 6, 6);
      EACH_VECTOR(t->block->outputs, mark_vector, &grad_tile, 4, a + i, stride);
      EACH_VECTOR(t->block->inputs, mark_vector, &x_tile, 6, b + i, stride);
    }
    EACH_TAP(empty, t->block) {
      if (overlap(a + output * stride, b + input * stride, count, tap)) empty.of[output][input] ^= 1 << tap;
    }
  }
  EACH_TAP(empty, t->block) {
    *tap_at(t, output, input, tap) = 0;
    tiny->of[output][input] &= ~(1 << tap);
  }
}

// Note the tiny taps of one output channel, for one vector of input channels.
INLINE void find_tiny(const Tiles *t, i64 output, const float *typical, TapSets *tiny, i64 c, i64 count) {
  typedef uint16_t shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
  mask set = {0};
  UNROLL for (int tap = 0; tap < 9; tap++) {
    set |= (absolute(load_first(tap_at(t, output, c, tap), count)) < load(typical + c) * TINY) & 1 << tap;
  }
  *(shorts *)(tiny->of[output] + c) = __builtin_convertvector(set, shorts);
}

// Find the nine taps at one depth of the kernel. Returns 0 if the direct method has to.
static int sum_depth(const WeightGradient *call, const Block *block, i64 first_tap, float *scratch) {
  const Layout layout = layout_of(call);
  const Tiles all = tiles_of(call, block, first_tap);
  float *a = scratch, *b = a + PLANES * layout.a_plane, *sums = b + PLANES * layout.b_plane;
  i64 length = all.end - all.first, steps = larger(1, divide_up(length, call->step));
  for (i64 step = 0; step < steps; step++) {
    i64 start = share_start(length, steps, step), tiles = share_start(length, steps, step + 1) - start;
    for (i64 t = 0; t < tiles; t++) {
      Square grad, x;
      locate(&all, all.first + start + t, &grad, &x);
      transform_square(grad, 4, block->outputs, a + t * layout.a_stride, layout.a_plane);
      transform_square(x, 6, block->inputs, b + t * layout.b_stride, layout.b_plane);
    }
    for (i64 plane = 0; plane < PLANES; plane++) {
      outer_products(block->outputs, round_up(block->inputs, LANES), tiles, a + plane * layout.a_plane, layout.a_stride,
                     b + plane * layout.b_plane, layout.b_stride, sums + plane * layout.sum_plane, layout.b_stride,
                     step > 0, NULL);
    }
  }
  TapSets tiny = {0};
  for (i64 output = 0; output < block->outputs; output++) {
    vec check = splat(0.0f);
    float *typical = sums + output * layout.b_stride;
    EACH_VECTOR(block->inputs, finish_vector, typical, layout.sum_plane, tap_at(&all, output, 0, 0), block->inputs,
                &check);
    float found = sum_lanes(check);
    if (__builtin_isnan(found)) return 0;
    if (found > 0) EACH_VECTOR(block->inputs, find_tiny, &all, output, typical, &tiny);
    tiny.in_output[output] = found > 0;
  }
  i64 swamped = 0;
  EACH_TAP(tiny, block) {
    if (!(tiny.of[output][input] >> tap & 1)) continue;
    float typical = sums[output * layout.b_stride + input];
    if (!mend_tap(&all, output, input, tap, typical)) continue;
    if (++swamped == 1) clear_empty_taps(&all, &tiny, (word *)a, (word *)b);
    if (swamped > MOST_SWAMPED) return 0;
    for (i64 other = 0; other < 9; other++) {
      float size = __builtin_fabsf(*tap_at(&all, output, input, other));
      if (size >= typical * TINY && size < typical * SMALL) mend_tap(&all, output, input, other, typical);
    }
  }
  return 1;
}

int winograd_sums(const WeightGradient *call, const Block *block, float *scratch) {
  for (i64 tap = 0; tap < call->tap_count; tap += 9) {
    if (!sum_depth(call, block, tap, scratch)) return 0;
  }
  return 1;
}

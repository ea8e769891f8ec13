// A block of a weight gradient by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications:
//     dweight = G' (sum over tiles of (A grad A') * (B' x B)) G.
//
// Contract: see weight_sums.h. Along the height and the width, the kernel is 3 and the stride and dilation are 1.
// `taps` lists all nine for each depth that it lists. The depths are summed one after another.
#include "weight_sums.h"

#define PLANES 36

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

INLINE void finish_vector(const float *sums, i64 plane, float *to, i64 inputs, i64 c, i64 count) {
  vec half[6][3], line[6], done[3];
  UNROLL for (int i = 0; i < 6; i++) {
    UNROLL for (int j = 0; j < 6; j++) line[j] = load_first(sums + (i * 6 + j) * plane + c, count);
    transform_sums(line, half[i]);
  }
  UNROLL for (int j = 0; j < 3; j++) {
    UNROLL for (int i = 0; i < 6; i++) line[i] = half[i][j];
    transform_sums(line, done);
    UNROLL for (int i = 0; i < 3; i++) store_first(to + (i * 3 + j) * inputs + c, done[i], count);
  }
}

// Find the nine taps at one depth of the kernel, from the output planes at which that depth lies inside the input.
static void sum_depth(const WeightGradient *call, const Block *block, i64 first_tap, float *scratch) {
  const Axis *depth = &call->window.depth, *height = &call->window.height, *width = &call->window.width;
  const Layout layout = layout_of(call);
  float *a = scratch, *b = a + PLANES * layout.a_plane, *sums = b + PLANES * layout.b_plane;
  i64 shift = call->taps[first_tap].depth, nearest = divide_up(larger(0, -shift), depth->stride);
  i64 depths = smaller(depth->output, divide_up(depth->input - shift, depth->stride)) - nearest;
  i64 down = divide_up(height->output, 4), across = divide_up(width->output, 4);
  i64 all = call->window.batch * depths * down * across, first = share_start(all, call->parts, block->part);
  i64 length = share_start(all, call->parts, block->part + 1) - first, steps = larger(1, divide_up(length, call->step));
  for (i64 step = 0; step < steps; step++) {
    i64 start = share_start(length, steps, step), tiles = share_start(length, steps, step + 1) - start;
    for (i64 t = 0; t < tiles; t++) {
      i64 row = (first + start + t) / across, left = (first + start + t) % across * 4, top = row % down * 4;
      i64 image = row / down / depths, d = nearest + row / down % depths;
      i64 output = (image * depth->output + d) * height->output * width->output;
      i64 input = (image * depth->input + d * depth->stride + shift) * height->input * width->input;
      Square grad = {
          block->grad + output * call->grad_stride, height->output, width->output, call->grad_stride, top, left};
      Square x = {block->x + input * call->x_stride,
                  height->input,
                  width->input,
                  call->x_stride,
                  top - height->padding,
                  left - width->padding};
      transform_square(grad, 4, block->outputs, a + t * layout.a_stride, layout.a_plane);
      transform_square(x, 6, block->inputs, b + t * layout.b_stride, layout.b_plane);
    }
    for (i64 plane = 0; plane < PLANES; plane++) {
      outer_products(block->outputs, round_up(block->inputs, LANES), tiles, a + plane * layout.a_plane, layout.a_stride,
                     b + plane * layout.b_plane, layout.b_stride, sums + plane * layout.sum_plane, layout.b_stride,
                     step > 0, NULL);
    }
  }
  for (i64 output = 0; output < block->outputs; output++) {
    float *to = block->sums + output * block->row_stride + first_tap * block->inputs;
    EACH_VECTOR(block->inputs, finish_vector, sums + output * layout.b_stride, layout.sum_plane, to, block->inputs);
  }
}

void winograd_sums(const WeightGradient *call, const Block *block, float *scratch) {
  for (i64 tap = 0; tap < call->tap_count; tap += 9) sum_depth(call, block, tap, scratch);
}

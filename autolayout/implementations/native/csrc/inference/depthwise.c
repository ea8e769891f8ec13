// A depthwise convolution, or one whose groups fit in a vector: out = activation(convolution(in) + bias + second).
//
// A tile is several neighbouring outputs of one row, for one vector of channels. Each input is loaded once for a row of
// the kernel, and added to every output that it belongs to. In a group of several channels, each of them in turn is
// first copied to all of the group's lanes.
// A dilated row may be cut into `phases`. Each takes outputs that lie that far apart, and so is an ordinary row.
// Contract: `phases` is 1, or the dilation of a row with no stride and at least that many outputs.
// A group has `members` channels, in both the input and the result, and that divides LANES. Only a depthwise
// convolution may have fewer than LANES channels. There are at most MOST_DEPTHWISE_TAPS taps, and the weights are
// stored as [vector][tap][member][lane].
#include "depthwise.h"

#define MOST_DEPTHWISE_TAPS 1024
#define MOST_OUTPUTS 10  // in a tile
#define MOST_INPUTS 21   // that a tile of groups reads from one row

// What a vector holds: a channel in each lane, channels in some lanes only, several groups, or one group.
enum { CHANNELS, FEW_CHANNELS, GROUPS, ONE_GROUP };

// The pieces of the kernel that reach the image from one row of outputs. A piece is K taps along the width.
typedef struct {
  const float *row;
  i64 x;        // the input that the piece's first tap reads for the row's first output
  i64 weights;  // floats into a vector's weights
} Piece;

// Add a piece's input number i, times each of its K taps, to the outputs that it belongs to.
INLINE void add_input(const int K, const int S, const int T, const int i, vec x, const vec *taps, vec *sums) {
  x = in_register(x);
  UNROLL for (int k = 0; k < K; k++) {
    if (i >= k && (i - k) % S == 0 && (i - k) / S < T) sums[(i - k) / S] = multiply_add(x, taps[k], sums[(i - k) / S]);
  }
}

// Add one piece to a tile. `pixels` points at its inputs, of which the channels from `c` on are read.
INLINE void add_piece(const int form, const int K, const int S, const int T, const float *const *pixels, i64 c,
                      i64 lanes, i64 members, const float *weights, vec *sums) {
  const int span = (T - 1) * S + K;
  vec taps[7], inputs[MOST_INPUTS];
  if (form == CHANNELS || form == FEW_CHANNELS) {
    UNROLL for (int k = 0; k < K; k++) taps[k] = in_register(load(weights + k * LANES));
    UNROLL for (int i = 0; i < span; i++) add_input(K, S, T, i, load_first(pixels[i] + c, lanes), taps, sums);
    return;
  }
  UNROLL for (int i = 0; i < span; i++) inputs[i] = load(pixels[i] + c);
  mask from = lane_numbers() & -(int32_t)members;
  for (i64 member = 0; member < members; member++, from += 1, weights += LANES) {
    UNROLL for (int k = 0; k < K; k++) taps[k] = in_register(load(weights + k * members * LANES));
    UNROLL for (int i = 0; i < span; i++) {
      vec x = form == GROUPS ? shuffle_in_halves(inputs[i], from) : splat(inputs[i][member]);
      add_input(K, S, T, i, x, taps, sums);
    }
  }
}

// Compute one row of outputs, in tiles of T. S is the stride between the inputs that the table of a piece points at:
// a kernel with no specialised form has pieces of one tap, whose table has just the inputs that they need.
INLINE void convolve_row(const int form, const int K, const int S, const int T, const Depthwise *d, const Piece *pieces,
                         i64 count, i64 in_stride, float *out, i64 out_stride, const View *residual) {
  const int span = (T - 1) * S + K, kind = (int)d->activation.kind;
  const i64 spacing = K == 1 ? d->stride.width : 1, channels = d->channels;
  const i64 lanes = form == FEW_CHANNELS ? channels : LANES;
  const i64 members = form == GROUPS ? d->members : form == ONE_GROUP ? LANES : 1;
  const i64 filter = pixels_in(d->kernel) * members * LANES;
  const float *table[MOST_DEPTHWISE_TAPS * MOST_OUTPUTS];
  for (i64 start = 0; start < d->out.width; start += T) {
    // The last tile is moved back to end with the row. In a row that is shorter, the spare outputs are not stored.
    i64 first = larger(0, smaller(start, d->out.width - T)), stored = smaller(T, d->out.width);
    for (i64 p = 0; p < count; p++) {
      i64 x = pieces[p].x + first * d->stride.width;
      const float *row = pieces[p].row;
      if (x >= 0 && x + (span - 1) * spacing < d->in.width) {
        UNROLL for (int i = 0; i < span; i++) table[p * span + i] = row + (x + i * spacing) * in_stride;
        continue;
      }
      for (int i = 0; i < span; i++, x += spacing) {
        table[p * span + i] = x >= 0 && x < d->in.width ? row + x * in_stride : d->zeros;
      }
    }
    const float *weights = d->weights;
    for (i64 done = 0; done < channels; done += LANES, weights += filter) {
      i64 c = smaller(done, channels - lanes);
      vec sums[MOST_OUTPUTS];
      UNROLL for (int t = 0; t < T; t++) sums[t] = load(d->bias + c);
      for (i64 p = 0; p < count; p++) {
        add_piece(form, K, S, T, table + p * span, c, lanes, members, weights + pieces[p].weights, sums);
      }
      if (residual->data) {
        const float *from = residual->data + first * residual->pixel_stride + c;
        UNROLL for (int t = 0; t < T; t++) {
          if (t < stored) sums[t] += load_first(from + t * residual->pixel_stride, lanes);
        }
      }
      if (kind == RELU) {
        UNROLL for (int t = 0; t < T; t++) sums[t] = activate(RELU, sums[t], sums[t], sums[t]);
      } else if (kind == CLAMP) {
        vec low = splat((float)d->activation.a), high = splat((float)d->activation.b);
        UNROLL for (int t = 0; t < T; t++) sums[t] = activate(CLAMP, sums[t], low, high);
      } else if (kind == HARDSWISH) {
        UNROLL for (int t = 0; t < T; t++) sums[t] = activate(HARDSWISH, sums[t], sums[t], sums[t]);
      }
      float *to = out + first * out_stride + c;
      UNROLL for (int t = 0; t < T; t++) {
        if (t < stored) store_first(to + t * out_stride, sums[t], lanes);
      }
    }
  }
}

typedef void Row(const Depthwise *, const Piece *, i64, i64, float *, i64, const View *);

#define DEFINE(form, K, S, T)                                                                                 \
  static void row_##form##_##K##_##S##_##T(const Depthwise *d, const Piece *pieces, i64 count, i64 in_stride, \
                                           float *out, i64 out_stride, const View *residual) {                \
    convolve_row(form, K, S, T, d, pieces, count, in_stride, out, out_stride, residual);                      \
  }
#define ENTRY(form, K, S, T) [form][K][S][T] = row_##form##_##K##_##S##_##T,
#define DEPTHWISE_TILES (1 << 5 | 1 << 7 | 1 << 8 | 1 << 10)  // a bit for each of the next line's
#define TILES(F, form, K, S) F(form, K, S, 5) F(form, K, S, 7) F(form, K, S, 8) F(form, K, S, 10)
#define COMMON(F, form) TILES(F, form, 1, 1) TILES(F, form, 3, 1) TILES(F, form, 3, 2)
#define WIDE(F) TILES(F, CHANNELS, 5, 1) TILES(F, CHANNELS, 5, 2) TILES(F, CHANNELS, 7, 1) TILES(F, CHANNELS, 7, 2)
#define SHAPES(F) COMMON(F, CHANNELS) WIDE(F) COMMON(F, FEW_CHANNELS) COMMON(F, GROUPS) COMMON(F, ONE_GROUP)

SHAPES(DEFINE)
static Row *const by_shape[ONE_GROUP + 1][8][3][MOST_OUTPUTS + 1] = {SHAPES(ENTRY)};

// Where there are few rows, each is cut into shares of whole vectors. The last takes a vector that is not whole too.
static i64 parts_of(const Call *call, const Depthwise *d) {
  i64 rows = call->images * d->out.depth * d->out.height, parts = 1;
  while (rows * parts % call->threads && rows * parts < 4 * call->threads && parts < d->channels / LANES) parts++;
  return parts;
}

// Compute one row of outputs. `in` is the image, and `out` and `residual` are the row.
static void convolve_any_row(const Depthwise *d, i64 row, View in, i64 row_stride, View out, View residual) {
  i64 taps = d->kernel.width, stride = d->stride.width;
  int form = d->channels < LANES ? FEW_CHANNELS : d->members == 1 ? CHANNELS : d->members < LANES ? GROUPS : ONE_GROUP;
  if (taps > 7 || stride > 2 || d->dilation.width > 1 || !by_shape[form][taps][stride][d->tile]) taps = stride = 1;

  Piece pieces[MOST_DEPTHWISE_TAPS];
  i64 count = 0;
  for (i64 kz = 0; kz < d->kernel.depth; kz++) {
    i64 z = row / d->out.height * d->stride.depth - d->padding.depth + kz * d->dilation.depth;
    i64 y = row % d->out.height * d->stride.height - d->padding.height;
    for (i64 ky = 0; ky < d->kernel.height; ky++, y += d->dilation.height) {
      if (z < 0 || z >= d->in.depth || y < 0 || y >= d->in.height || !d->in.width) continue;
      const float *from = in.data + (z * d->in.height + y) * row_stride;
      for (i64 kx = 0; kx < d->kernel.width; kx += taps) {
        i64 tap = (kz * d->kernel.height + ky) * d->kernel.width + kx;
        pieces[count++] = (Piece){from, kx * d->dilation.width - d->padding.width, tap * d->members * LANES};
      }
    }
  }
  by_shape[form][taps][stride][d->tile](d, pieces, count, in.pixel_stride, out.data, out.pixel_stride, &residual);
}

static void convolve(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Depthwise *whole = ((const Job *)context)->arguments;
  Depthwise d = *whole;
  i64 rows = d.out.depth * d.out.height, parts = parts_of(call, whole), part = task % parts;
  i64 image = task / parts / rows, row = task / parts % rows, vectors = d.channels / LANES;
  i64 channel = vectors * part / parts * LANES;
  d.channels = (part + 1 < parts ? vectors * (part + 1) / parts * LANES : d.channels) - channel;
  d.weights += channel * pixels_in(d.kernel) * d.members, d.bias += channel;
  float *in = pixel_at(call->in, image, 0) + channel, *out = pixel_at(call->out, image, row * d.out.width) + channel;
  const i64 phases = d.phases, in_stride = call->in.pixel_stride, out_stride = call->out.pixel_stride;
  for (i64 phase = 0; phase < phases; phase++) {
    i64 first = 0;  // of the inputs that this phase reads
    if (phases > 1) {
      first = ((phase - whole->padding.width) % phases + phases) % phases;
      d.in.width = divide_up(larger(whole->in.width - first, 0), phases);
      d.out.width = divide_up(whole->out.width - phase, phases);
      d.padding.width = (whole->padding.width + first - phase) / phases, d.dilation.width = 1;
    }
    View from = {in + (d.in.width ? first * in_stride : 0), 0, phases * in_stride};
    View to = {out + phase * out_stride, 0, phases * out_stride};
    View residual = {NULL, 0, phases * call->second.pixel_stride};
    if (call->second.data) residual.data = pixel_at(call->second, image, row * whole->out.width + phase) + channel;
    convolve_any_row(&d, row, from, whole->in.width * in_stride, to, residual);
  }
  if (needs_second_pass(&d.activation)) activate_pixels(&d.activation, out, whole->out.width, out_stride, d.channels);
}

EXPORT void al_depthwise(const Call *call, const Depthwise *d) {
  run_tasks(call, d, call->threads, call->images * d->out.depth * d->out.height * parts_of(call, d), convolve);
}

EXPORT_SIZE(Depthwise);
EXPORT_VALUE(MOST_DEPTHWISE_TAPS);
EXPORT_VALUE(DEPTHWISE_TILES);

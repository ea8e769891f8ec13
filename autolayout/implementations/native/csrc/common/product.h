// The matrix product at the heart of the convolutions, and the order in which its weights are packed.
//
// Output channels are cut into vectors (see vector_start), and the vectors into panels. A panel's weights are stored
// together as [tap][input channel][vector][lane], in the order in which the inner loop reads them.
#pragma once

#include "activation.h"
#include "parallel.h"

// The sums of one tile fill the registers: 16 with AVX2 and SSE2, 32 with AVX-512 and NEON.
#if LANES == 16 || defined(__aarch64__) || defined(AS_ON_ARM)
#define PANEL 4
#define WIDEST_PANEL 4
#else
#define PANEL 2
#define WIDEST_PANEL 3
#endif

// Hide how a counter or a pointer advances. GCC 12 otherwise precomputes its final value and keeps several derived
// copies on the stack, which takes as long as a whole tile does when the sum is short.
#define OPAQUE(variable) __asm__("" : "+r"(variable))

// The vectors in the next panel. The last two vectors may overlap, so they are never parted.
INLINE i64 panel_width(i64 vectors_left) {
  if (vectors_left <= WIDEST_PANEL) return vectors_left;
  return vectors_left == PANEL + 1 ? PANEL - 1 : PANEL;
}

// Threads divide the vectors in units of PANEL. The last unit takes what is left over as well.
INLINE i64 units_in(i64 vectors) { return larger(1, vectors / PANEL); }
INLINE i64 unit_start(i64 unit, i64 vectors) { return unit >= units_in(vectors) ? vectors : unit * PANEL; }

typedef struct {
  // The left matrix has `count` rows. Row i is the `depth` floats at `rows[tap * tap_stride + i] + offset`, for each
  // tap.
  const float *const *rows;
  i64 count, taps, tap_stride, depth, offset;
  const float *weights;
  const float *upcoming;  // the weights that will be needed next, to fetch into the cache meanwhile
  // Row i of the result starts at `out[i] + column`. The last vector lies `last` floats after that, and has `lanes`
  // lanes.
  float *const *out;
  i64 column, last, lanes;
  i64 next_column;     // from here the next panel will use the rows of `out` and `residual`, so fetch them; 0 for none
  int resume;          // add to what `out` holds, instead of to the bias
  const float *scale;  // like `bias`, and multiplies the sum before that is added
  const float *bias;   // from `column` on, readable a whole vector at a time; or NULL
  const float *const *residual;  // rows like those of `out`, or NULL
  const Activation *activation;  // or NULL. One that needs a second pass is left to the caller.
} Product;

// Compute one panel of `vectors` vectors.
void multiply_panel(const Product *product, i64 vectors);

// The same for `product->lanes` output channels, too few to fill a vector. See narrow.c.
void multiply_narrow(const Product *product);

// What pack.c is given. Its contract explains the fields.
typedef struct {
  float *packed;
  const float *source;
  i64 groups, outputs, inputs, taps;
  i64 group_stride, output_stride, input_stride;
  const i64 *tap_offsets;
} Pack;

EXPORT void al_pack(const Pack *p, Workspace *workspace);

// The weight gradient of a dense or grouped convolution: dweight[o][i][tap] = sum over pixels of grad[o] * x[i].
//
// It is cut into blocks of output and input channels, and where those are too few to share out, into parts of the
// pixels too. One of two methods finds a block's sums, and training/weight.c puts them in the weight's own order.
#pragma once

#include "weight_product.h"
#include "window.h"

typedef struct {
  i64 depth, height, width;  // added to an output position times the stride, this gives the input position
  i64 index;                 // among all the weight's taps
} Tap;

typedef struct {
  Window window;
  i64 groups, outputs, inputs;  // the channels of one group
  i64 output_block, input_block, parts;
  i64 step;  // how many pixels, or Winograd's tiles, are multiplied at a time
  i64 winograd;
  i64 tap_count;  // those that are left out never meet the input, so their gradient is zero
  const Tap *taps;
  const float *x;
  i64 x_stride;
  const float *grad;
  i64 grad_stride;
  float *dweight;
} WeightGradient;

typedef struct {
  const float *x, *grad;  // at the block's first channels
  i64 outputs, inputs, part;
  float *sums;     // [outputs][tap_count][inputs]
  i64 row_stride;  // of sums, from one output to the next
} Block;

i64 direct_scratch(const WeightGradient *call);
void direct_sums(const WeightGradient *call, const Block *block, float *scratch);
i64 winograd_scratch(const WeightGradient *call);
// Returns 0 if the data does not suit it: it is not finite, or too many taps are swamped by rounding errors.
int winograd_sums(const WeightGradient *call, const Block *block, float *scratch);

// A stride of at least `floats`, and an odd number of cache lines, so that a column spreads over all of the cache's
// sets.
INLINE i64 spread(i64 floats) { return (divide_up(floats, 16) | 1) * 16; }

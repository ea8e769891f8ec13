// What conv.c and live_conv.c share: their arguments, and the tables of row pointers. conv.c states the contract.
#pragma once

#include "call.h"

typedef struct {
  Extent in, out, stride;
  Extent out_step;  // the pixels of the result from one output position to the next, along each axis
  i64 out_origin;   // the pixel of the result that the first position writes
  const Extent *offsets;
  i64 taps, first_tap, end_tap;  // the taps outside this range only ever read padding
  i64 groups, depth, outputs;    // each tap reads `depth` floats for each group, and each group has `outputs` channels
  const float *weights, *bias;
  const float *zeros;           // groups * depth of them
  i64 narrow;                   // the weights are packed for narrow.c
  i64 skips_padding;            // each tap is multiplied only at the positions where it lies inside the image
  i64 block, parts;             // a task takes `block` positions, and one of `parts` shares of the output channels
  i64 chunk_taps, chunk_depth;  // how much of the sum is done at a time, so that its operands stay in the cache
  double half_zero_time;        // see sparse.h
  Activation activation;
} Conv;

EXPORT void al_conv(const Call *call, const Conv *c);

// Output positions that follow each other along one row.
typedef struct {
  i64 image, z, y, x, count;
} Span;

// Cut `count` output positions, from `position` on, into spans. Returns how many there are.
i64 spans_of(const Conv *c, i64 position, i64 count, Span *spans);

// Write, for each position in the spans, where its row of the result lies.
void point_at_result(const Conv *c, View view, const Span *spans, i64 span_count, float **rows);

// The same for the row of the input that one tap reads.
void point_at_input(const Conv *c, View in, Extent offset, const Span *spans, i64 span_count, const float **rows);

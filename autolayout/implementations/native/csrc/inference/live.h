// What the kernels that read a model's own weights share. `third.data` of their Call points to a LiveWeights.
#pragma once

#include "../common/transpose.h"
#include "call.h"

#define ROW_AHEAD 128  // bytes that are fetched early in each row of the weight

// All but the weight may be NULL. Without `variance` there is no norm. `scale` multiplies the channels after that.
typedef struct {
  const float *weight, *bias, *mean, *variance, *gain, *offset, *scale;
  double eps;
} LiveWeights;

// The factor for `count` output channels, at most LANES, and what is then added to them.
INLINE vec fold_norm(const LiveWeights *live, i64 channel, i64 count, vec *shift) {
  vec scale = splat(1.0f);
  *shift = live->bias ? load_first(live->bias + channel, count) : splat(0.0f);
  if (live->variance) {
    vec variance = load_first(live->variance + channel, count) + (float)live->eps;
    if (live->gain) scale = load_first(live->gain + channel, count);
    scale /= square_root(choose(lane_numbers() < (int32_t)count, variance, splat(1.0f)));  // spare lanes stay finite
    *shift = (*shift - load_first(live->mean + channel, count)) * scale;
    if (live->offset) *shift += load_first(live->offset + channel, count);
  }
  if (!live->scale) return scale;
  vec last = load_first(live->scale + channel, count);
  *shift *= last;
  return scale * last;
}

// Transpose `depth` * `taps` floats from each of `lanes` rows into one vector of a panel, in the order [tap][input].
// Returns zeros if they are finite, or if it `checks` nothing.
INLINE vec pack_vector(const float *source, i64 row_stride, i64 lanes, i64 depth, const i64 taps, const int checks,
                       float *to, i64 step) {
  vec sums[4] = {0};
  const i64 length = depth * taps;
  i64 at = 0, input = 0, tap = 0;
  for (; lanes == LANES && at + LANES <= length; at += LANES) {
    vec rows[LANES];
    const float *from = source + at;
    UNROLL for (int i = 0; i < LANES; i++, from += row_stride) {
      __builtin_prefetch((const void *)((uintptr_t)from + ROW_AHEAD));
      rows[i] = in_register(load(from));
    }
    transpose(rows);
    UNROLL for (int i = 0; i < LANES; i++) {
      if (checks) sums[i % 4] += rows[i];
      store(to + (tap * depth + input) * step, rows[i]);
      if (++tap == taps) tap = 0, input++;
    }
  }
  for (; at < length; at += LANES) {
    vec rows[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
      rows[i] = load_first(source + smaller(i, lanes - 1) * row_stride + at, length - at);
    }
    transpose(rows);
    for (i64 i = 0; i < smaller(LANES, length - at); i++) {
      if (checks) sums[0] += rows[i];
      store(to + (tap * depth + input) * step, rows[i]);
      if (++tap == taps) tap = 0, input++;
    }
  }
  return (sums[0] + sums[1] + sums[2] + sums[3]) * 0.0f;
}

// The arguments of BatchNorm, GroupNorm and InstanceNorm with their residual and activation, forward and backward.
//
// An image is `samples * pixels` rows of `channels` floats, with `pixel_stride` floats from one row to the next.
// Results are dense. Each sample has its own statistics for each group of `group_size` channels, so BatchNorm is one
// sample.
#pragma once

#include "common.h"
#include "gradient.h"

typedef struct {
  i64 samples, pixels, channels, group_size;
  i64 frozen;  // use the running statistics instead of updating them
  double eps, momentum;
  Activation activation;
  const float *x;
  i64 x_stride;
  const float *weight, *bias;  // one for each channel, or null
  const float *slope;          // PReLU's, one for each channel, in place of LEAKY_RELU's own; or null
  float *statistics;           // [2][samples][channels]: the mean, and the inverse of the standard deviation
} Norm;

// A sample's numbers for each vector of channels.
typedef struct {
  vec mean, scale, bias, a;
} Column;

#define COLUMN_FLOATS 4  // for each channel

INLINE void fill_column(const Norm *norm, i64 sample, Column *columns, i64 c, i64 count) {
  const float *mean = norm->statistics + sample * norm->channels + c;
  vec inverse = load_first(mean + norm->samples * norm->channels, count);
  columns[c / LANES] =
      (Column){load_first(mean, count), inverse * load_or(norm->weight, c, count, 1.0f),
               load_or(norm->bias, c, count, 0.0f), load_or(norm->slope, c, count, (float)norm->activation.a)};
}

INLINE const Column *column_at(const Column *columns, i64 c) {
  return (const Column *)((const float *)columns + COLUMN_FLOATS * c);
}

// Both passes use this, so that the backward one finds the very number that the activation was given.
INLINE vec normalized(const Column *column, vec centred) { return centred * column->scale + column->bias; }

// Each sample's rows are cut into this many tasks.
INLINE i64 parts_of(const Norm *norm, i64 threads) {
  i64 tasks = task_count(norm->samples * norm->pixels * norm->channels, threads);
  return smaller(divide_up(tasks, norm->samples), norm->pixels);
}

// Where a task's rows start, which is where those of the task before it end.
INLINE i64 first_row(const Norm *norm, i64 parts, i64 task) {
  return task / parts * norm->pixels + share_start(norm->pixels, parts, task % parts);
}

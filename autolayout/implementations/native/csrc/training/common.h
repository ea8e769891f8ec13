// What the training kernels share: loops over any number of channels, and long sums.
#pragma once

#include "../common/parallel.h"

INLINE i64 round_up(i64 a, i64 b) { return divide_up(a, b) * b; }

// Where one of `parts` even shares of `count` items starts.
INLINE i64 share_start(i64 count, i64 parts, i64 part) { return count * part / parts; }

// Into how many tasks to cut a pass over this many floats. Sums are added up task by task, in a fixed order, so they
// do not depend on which thread ran which.
INLINE i64 task_count(i64 floats, i64 threads) {
  return larger(1, smaller(floats / 16384, threads > 1 ? 2 * threads : 1));
}

// load_first for an array that may be absent.
INLINE vec load_or(const float *array, i64 at, i64 count, float absent) {
  return array ? load_first(array + at, count) : splat(absent);
}

// Run `function(..., c, count)` for each vector of `channels`. In all but the last call, count is the constant LANES.
#define EACH_VECTOR(channels, function, ...)                                  \
  do {                                                                        \
    i64 c_ = 0, end_ = (channels);                                            \
    for (; c_ + LANES <= end_; c_ += LANES) function(__VA_ARGS__, c_, LANES); \
    if (c_ < end_) function(__VA_ARGS__, c_, (end_ - c_) & (LANES - 1));      \
  } while (0)

// Images are read in the order of memory, which is the only order that the processor prefetches well. So sums over
// their rows are kept in memory too: in float over a strip of rows, and in double precision over the strips.
#define STRIP 32
#define WIDE_AT(pointer) (*(wide_vec *)(pointer))

INLINE void add_to(float *sum, vec value) { store(sum, load(sum) + value); }

// Move a strip's sums into the long ones. `count` is a multiple of LANES.
INLINE void end_strip(float *strip, double *sums, i64 count) {
  for (i64 i = 0; i < count; i += LANES) {
    WIDE_AT(sums + i) += WIDEN(load(strip + i));
    store(strip + i, splat(0.0f));
  }
}

#define AHEAD 1024  // floats. The processor's own prefetcher stops at the end of each page

// Start to fetch the line that lies some floats after an address. It need not exist.
INLINE void fetch(const float *base, i64 ahead) {
  __builtin_prefetch((const void *)((uintptr_t)base + 4 * (uintptr_t)ahead));
}

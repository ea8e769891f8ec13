// The matrix product that skips zeros. sparse.h states the contract.
//
// Rows have their zeros in different places, so each is multiplied alone, by as many vectors as the registers hold.
// Every multiplication then loads a weight, which must be in the first-level cache. So the sum is cut into slices, and
// all rows pass through one slice before the next.
#include "sparse.h"

#include "tile.h"

#define SLICE (LANES == 16 ? 32 : 64)  // steps of the sum
#define MOST_ROWS 96                   // that pass through the slices together
#define SLICE_COST 10                  // for a row to start and to end a slice, in steps
#define FEWEST_VECTORS 6
#define BUSY_VECTORS 8  // with fewer sums, the multipliers wait for their own results
#define STEP (PANEL * LANES)

// Return a bit for each of 32 floats that is not zero, or is a negative zero.
INLINE uint64_t nonzeros_of_32(const float *x) {
#if defined(X86) && LANES == 8  // narrowing with saturation keeps what is not zero, and takes fewer instructions
  const __m256i low = _mm256_packs_epi32((__m256i)load(x), (__m256i)load(x + 8));
  const __m256i high = _mm256_packs_epi32((__m256i)load(x + 16), (__m256i)load(x + 24));
  const __m256i zeros = _mm256_cmpeq_epi8(_mm256_packs_epi16(low, high), _mm256_setzero_si256());
  return ~(uint32_t)_mm256_movemask_epi8(_mm256_permutevar8x32_epi32(zeros, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  uint64_t found = 0;
  UNROLL for (int at = 0; at < 32; at += LANES) found |= nonzero_lanes(load(x + at)) << at;
  return found;
#endif
}

// The same for `count` <= SLICE floats.
INLINE uint64_t nonzeros(const float *x, i64 count) {
  uint64_t found = 0;
  i64 at = count < 32 ? 0 : 32;
  if (at) found = nonzeros_of_32(x);
  if (SLICE == 64 && count == 64) return found | nonzeros_of_32(x + 32) << 32;
  for (; at < count; at += LANES) found |= nonzero_lanes(load_first(x + at, count - at)) << at;
  return found;
}

float sparse_time(const Product *p, double half_zero_time) {
  i64 steps = 0, cost = 0;
  for (i64 row = smaller(p->count / 2, 11); row < p->count; row += 23) {  // a prime, so as not to follow one column
    for (i64 tap = 0; tap < p->taps; tap++, steps += p->depth) {
      const float *x = p->rows[tap * p->tap_stride + row] + p->offset;
      for (i64 k = 0; k < p->depth; k += SLICE) {
        cost += __builtin_popcountll(nonzeros(x + k, smaller(SLICE, p->depth - k))) + SLICE_COST;
      }
    }
  }
  // One more row without a zero checks the weights.
  const float checking = 1.0f / (float)smaller(p->count, MOST_ROWS);
  const float half_zero_cost = 0.5f + (float)SLICE_COST / SLICE + 1.0f / MOST_ROWS;
  return steps ? (float)half_zero_time * ((float)cost / (float)steps + checking) / half_zero_cost : 1.0f;
}

i64 sparse_width(float time, i64 wanted, i64 vectors_left) {
  if (time >= 1) return 0;
  i64 whole = 0;
  while (whole < smaller(wanted, 4 * MOST_SPARSE_VECTORS) && panel_width(vectors_left - whole) == PANEL) whole += PANEL;
  if (whole < FEWEST_VECTORS) return 0;
  const i64 width = divide_up(whole / PANEL, divide_up(whole, MOST_SPARSE_VECTORS)) * PANEL;
  return time * BUSY_VECTORS < (float)width ? width : 0;
}

// sum + a * the vector at `from`, in one instruction where the processor has it.
INLINE vec multiply_add_from(vec a, const float *from, vec sum) {
#if defined(X86) && defined(__FMA__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "m"(*(const unaligned_vec *)from));
  return sum;
#else
  return multiply_add(a, load(from), sum);
#endif
}

// Add the steps of one slice whose bits are set.
INLINE void add_steps(const int V, vec *sums, const float *x, uint64_t steps, const float *const *panels) {
  for (; steps; steps &= steps - 1) {
    uint64_t k = (uint64_t)__builtin_ctzll(steps);
    const vec left = splat(x[k]);
    k *= 4 * STEP;
    OPAQUE(k);
    UNROLL for (int v = 0; v < V; v++) {
      sums[v] =
          multiply_add_from(left, (const float *)((const char *)panels[v / PANEL] + k) + v % PANEL * LANES, sums[v]);
    }
  }
}

// Walks through an Ahead.
typedef struct {
  Ahead rest;
  i64 at, pairs;  // the floats that are done of its first row, and the pairs of cache lines to fetch at a time
} Fetcher;

// The loop over a row's steps wipes the branch predictor's history, so every other branch must always go the same way.
INLINE void fetch_more(Fetcher *fetcher) {
  const float *first = (const float *)fetcher->rest.first;
  for (i64 pair = 0; pair < fetcher->pairs; pair++, fetcher->at += 32) fetch_soon(first, fetcher->at, 32 / LANES);
  const i64 ends_row = -(i64)(fetcher->at >= fetcher->rest.length);
  fetcher->at &= ~ends_row, fetcher->rest.rows += ends_row;
  fetcher->rest.first += (uintptr_t)(4 * fetcher->rest.row_stride & ends_row & -(i64)(fetcher->rest.rows > 0));
}

typedef struct {
  const float *const *rows;
  i64 first_row, count, offset, depth;
  const float *weights;
  i64 panel_stride;
  int is_first, is_last;
  vec *kept;  // each row's sums, between slices
  Fetcher fetcher;
} Slice;

INLINE void multiply_slice(const int V, const Product *p, Slice *slice) {
  static const float zeros[SLICE];
  const float *panels[MOST_SPARSE_VECTORS / PANEL];
  UNROLL for (int i = 0; i < V / PANEL; i++) {
    panels[i] = slice->weights + i * slice->panel_stride;
    OPAQUE(panels[i]);
  }
  // Zero times a NaN or an infinity is NaN. With such a weight, nothing is skipped.
  const uint64_t all = ~(uint64_t)0 >> (64 - slice->depth);
  vec sums[MOST_SPARSE_VECTORS];
  UNROLL for (int v = 0; v < V; v++) sums[v] = splat(0.0f);
  add_steps(V, sums, zeros, all, panels);
  UNROLL for (int v = 1; v < V; v++) sums[0] += sums[v];
  const uint64_t always = nonzero_lanes(sums[0]) ? all : 0;

  uint64_t next = nonzeros(slice->rows[0] + slice->offset, slice->depth);
  for (i64 i = 0; i < slice->count; i++) {
    const float *x = slice->rows[i] + slice->offset;
    OPAQUE(x);
    // The next row's steps are found first, so that its loop need not wait for them.
    const uint64_t steps = next | always;
    next = nonzeros(slice->rows[smaller(i + 1, slice->count - 1)] + slice->offset, slice->depth);
    const float *later = slice->rows[smaller(i + 3, slice->count - 1)] + slice->offset;
    UNROLL for (int at = 0; at < SLICE; at += 16) __builtin_prefetch((const void *)((uintptr_t)later + 4 * at));
    fetch_more(&slice->fetcher);
    if (slice->is_last) {
      const i64 soon = slice->first_row + smaller(i + 2, slice->count - 1);
      fetch_soon(p->out[soon], p->column, V);
      if (p->residual) fetch_soon(p->residual[soon], p->column, V);
    }
    vec *kept = slice->kept + i * V;
    if (slice->is_first) {
      UNROLL for (int v = 0; v < V; v++) sums[v] = splat(0.0f);
    } else {
      UNROLL for (int v = 0; v < V; v++) sums[v] = kept[v];
    }
    add_steps(V, sums, x, steps, panels);
    if (slice->is_last) {
      finish_tile(1, V, LANES, p, slice->first_row + i, sums);
    } else {
      UNROLL for (int v = 0; v < V; v++) kept[v] = sums[v];
    }
  }
}

#define DEFINE(V) \
  static void slice_##V(const Product *p, Slice *slice) { multiply_slice(V, p, slice); }
#define ENTRY(V) [V] = slice_##V,
#if PANEL == 4
#define WIDTHS(F) F(8) F(12)
#else
#define WIDTHS(F) F(6) F(8) F(10) F(12)
#endif

WIDTHS(DEFINE)
static void (*const by_width[])(const Product *, Slice *) = {WIDTHS(ENTRY)};

void multiply_sparse(const Product *p, i64 vectors, i64 panel_stride, Ahead ahead) {
  vec kept[MOST_ROWS * MOST_SPARSE_VECTORS];
  const i64 turns = larger(1, p->count * p->taps * divide_up(p->depth, SLICE) / ahead.rows);
  Slice slice = {.panel_stride = panel_stride, .kept = kept};
  slice.fetcher = (Fetcher){ahead, 0, divide_up(ahead.length, 32 * turns)};
  for (i64 left = divide_up(p->count, MOST_ROWS); left; left--, slice.first_row += slice.count) {
    slice.count = divide_up(p->count - slice.first_row, left);
    slice.weights = p->weights;
    for (i64 tap = 0; tap < p->taps; tap++) {
      slice.rows = p->rows + tap * p->tap_stride + slice.first_row;
      for (i64 done = 0; done < p->depth; done += slice.depth, slice.weights += slice.depth * STEP) {
        slice.offset = p->offset + done, slice.depth = smaller(SLICE, p->depth - done);
        slice.is_first = !tap && !done, slice.is_last = tap == p->taps - 1 && done + slice.depth == p->depth;
        by_width[vectors](p, &slice);
      }
    }
  }
}

EXPORT_VALUE(MOST_SPARSE_VECTORS);

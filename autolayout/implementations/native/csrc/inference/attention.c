// out = softmax(adjusted(scale * queries @ keys)) @ values, for `count` heads in each image, without storing the
// scores.
//
// A task takes one panel of queries, which lie in the lanes, and goes through the keys a chunk at a time. It keeps each
// query's greatest score so far, and rescales its sums when that grows. So no step sums across lanes, and heads of any
// size fill the vectors.
// Contract: the operands are the queries, the keys (with a column for each), the values, and then one for each
// adjustment. The queries are cut into `blocks` panels of at most PANEL vectors. Each thread's scratch memory holds
// 2 * KEY_CHUNK rows of a panel, and one for each column of the queries and of the values. A result that is not finite
// sets `not_finite`, because torch's kernels differ in where they skip a NaN.
#include <float.h>

#include "panel.h"

#define KEY_CHUNK 96

// What an operand does to the scores. ALLOW adds minus infinity where it is zero, and FILL overwrites where it is not.
enum { ADD, SCALE, ALLOW, FILL };

typedef struct {
  i64 kind;
  double fill;
  Matrices operand;  // with a row for each query
} Adjustment;

typedef struct {
  i64 count, blocks;
  i64 is_causal;       // query i sees the keys up to i
  i64 masked_is_zero;  // a query that sees no key gives zeros, rather than NaN
  double scale;
  Matrices out, queries, keys, values;
  i64 adjustment_count;
  const Adjustment *adjustments;
} Attention;

// e^x for x <= 0. It is exactly zero below -80, so masked keys add nothing.
INLINE vec weight_of(vec x) {
  vec power, fraction = split_exp_quickly(x, &power);
  return choose(x < -80.0f, splat(0.0f), power * fraction);
}

static void adjust(const Adjustment *adjustment, vec *scores, const vec *operand, i64 count) {
  const vec fill = splat((float)adjustment->fill), hidden = splat(-__builtin_inff());
#define EACH_SCORE \
  for (i64 i = 0; i < count; i++) scores[i]
  switch (adjustment->kind) {
    case ADD: EACH_SCORE += operand[i]; break;
    case SCALE: EACH_SCORE *= operand[i]; break;
    case ALLOW: EACH_SCORE += choose(operand[i] == 0.0f, hidden, splat(0.0f)); break;
    default: EACH_SCORE = choose(operand[i] == 0.0f, scores[i], fill);
  }
}

// Hide each key from the queries before it. `lead` is the first key's position less the first query's.
static void hide_later_keys(vec *scores, i64 keys, i64 width, i64 lead) {
  for (i64 key = larger(0, 1 - lead); key < keys; key++) {
    for (i64 v = 0; v < width; v++) {
      mask is_later = lane_numbers() < (int32_t)(lead + key - v * LANES);
      scores[key * width + v] += choose(is_later, splat(-__builtin_inff()), splat(0.0f));
    }
  }
}

// Turn a chunk's scores into weights, and update each query's greatest score and total weight. `keep` gets the factor
// by which the weights of earlier chunks shrink.
INLINE void weigh_rows(const int V, vec *scores, i64 keys, vec *greatest, vec *total, vec *keep) {
  vec top[PANEL], sums[PANEL];
  UNROLL for (int v = 0; v < V; v++) top[v] = greatest[v];
  for (i64 key = 0; key < keys; key++) {
    UNROLL for (int v = 0; v < V; v++) top[v] = at_least(scores[key * V + v], top[v]);
  }
  UNROLL for (int v = 0; v < V; v++) keep[v] = weight_of(greatest[v] - top[v]), sums[v] = splat(0.0f);
  for (i64 key = 0; key < keys; key++) {
    UNROLL for (int v = 0; v < V; v++) sums[v] += scores[key * V + v] = weight_of(scores[key * V + v] - top[v]);
  }
  UNROLL for (int v = 0; v < V; v++) greatest[v] = top[v], total[v] = total[v] * keep[v] + sums[v];
}

static void weigh(vec *scores, i64 keys, i64 width, vec *greatest, vec *total, vec *keep) {
  UNROLL for (int V = 1; V <= PANEL; V++) {
    if (width == V) weigh_rows(V, scores, keys, greatest, total, keep);
  }
}

// Divide each query's sums by its total weight. Returns whether the results are finite.
static int normalize(const Attention *a, vec *sums, const vec *total, i64 queries) {
  const i64 width = divide_up(queries, LANES);
  vec check = splat(0.0f);
  for (i64 v = 0; v < width; v++) {
    vec factor = 1.0f / total[v], own = splat(0.0f);
    if (a->masked_is_zero) factor = choose(total[v] == 0.0f, splat(0.0f), factor);
    for (i64 column = 0; column < a->values.columns.count; column++) own += (sums[column * width + v] *= factor) * 0.0f;
    check += choose(lane_numbers() < (int32_t)(queries - v * LANES), own, splat(0.0f));
  }
  return sum_lanes(check) == 0.0f;
}

static void attend(const void *context, i64 task, i64 worker) {
  const Call *call = ((const Job *)context)->call;
  const Attention *a = ((const Job *)context)->arguments;
  const i64 block = task % a->blocks, head = task / a->blocks % a->count, image = task / a->blocks / a->count;
  const Table lanes = block_of(a->queries.rows, block, a->blocks);
  const i64 width = divide_up(lanes.count, LANES), first_query = lanes.offsets - a->queries.rows.offsets;
  const float *keys = pixel_at(call->second, image, 0) + a->keys.starts[head];
  const float *values = pixel_at(call->third, image, 0) + a->values.starts[head];
  vec *scores = (vec *)(call->scratch + worker * call->scratch_size), *operand = scores + KEY_CHUNK * PANEL;
  vec *queries = operand + KEY_CHUNK * PANEL, *sums = queries + a->queries.columns.count * width;

  load_panel(queries, pixel_at(call->in, image, 0) + a->queries.starts[head], lanes, a->queries.columns);
  for (i64 i = 0; i < a->queries.columns.count * width; i++) queries[i] *= (float)a->scale;
  vec greatest[PANEL], total[PANEL], keep[PANEL];
  UNROLL for (int v = 0; v < PANEL; v++) greatest[v] = splat(-FLT_MAX), total[v] = splat(0.0f);

  const i64 seen = a->is_causal ? smaller(a->keys.columns.count, first_query + lanes.count) : a->keys.columns.count;
  const i64 chunk = divide_up(seen, divide_up(seen, KEY_CHUNK));
  for (i64 done = 0; done < seen; done += chunk) {
    const i64 count = smaller(chunk, seen - done);
    multiply_strided(scores, keys, part_of(a->keys.columns, done, count), a->keys.rows, queries, width, NULL);
    for (i64 i = 0; i < a->adjustment_count; i++) {
      const Matrices *m = &a->adjustments[i].operand;
      load_panel(operand, pixel_at(call->views[4 + i], image, 0) + m->starts[head], block_of(m->rows, block, a->blocks),
                 part_of(m->columns, done, count));
      adjust(a->adjustments + i, scores, operand, count * width);
    }
    if (a->is_causal) hide_later_keys(scores, count, width, done - first_query);
    weigh(scores, count, width, greatest, total, keep);
    multiply_strided(sums, values, a->values.columns, part_of(a->values.rows, done, count), scores, width,
                     done ? keep : NULL);
  }
  if (!normalize(a, sums, total, lanes.count)) __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
  store_panel(sums, pixel_at(call->out, image, 0) + a->out.starts[head], block_of(a->out.rows, block, a->blocks),
              a->out.columns);
}

EXPORT void al_attention(const Call *call, const Attention *a) {
  i64 heads = call->images * a->count, scores = heads * a->queries.rows.count * a->keys.columns.count;
  run_tasks(call, a, threads_for(call, scores * (1 + a->queries.columns.count / 4)), heads * a->blocks, attend);
}

EXPORT_SIZE(Adjustment);
EXPORT_SIZE(Attention);
EXPORT_VALUE(KEY_CHUNK);
EXPORT_VALUE(ADD);
EXPORT_VALUE(SCALE);
EXPORT_VALUE(ALLOW);
EXPORT_VALUE(FILL);

// One layer of an LSTM or a GRU, over `count` sequences in each image.
//
// Contract: `in` holds the input's share of every gate. Its columns are [direction][vector of units][gate][lane], with
// torch's order of gates, and `bias` has the same order. `weights` is [direction][vector of units] and then the gates'
// panels, as product.h describes them. The columns of `in` and `out` are adjacent. `second` and `third` are the first
// hidden state and cells, with a row for each direction; a GRU's cells are its hidden state. Each thread's scratch
// memory holds both for RECURRENT_ROWS sequences, in whole vectors.
#include "panel.h"

#define RECURRENT_ROWS 24
#define LSTM_GATES 4           // a GRU has three
#define FEWEST_TO_SHARE 32768  // weights in a step, for it to repay waiting for the other threads

typedef struct {
  i64 count, directions, gates, units;
  const float *weights, *bias;
  Matrices out, input, hidden, cells;
} Recurrence;

// Some sequences of one image, in one direction, at one step.
typedef struct {
  const Recurrence *layer;
  i64 direction, rows;
  const float *in[RECURRENT_ROWS], *previous[RECURRENT_ROWS];
  float *out[RECURRENT_ROWS];
  vec *cells;
} Sequences;

// Compute one vector of units.
static void advance(const void *context, i64 vector, i64 worker) {
  (void)worker;
  const Sequences *s = context;
  const Recurrence *layer = s->layer;
  const i64 gates = layer->gates, width = panel_width(gates), lanes = smaller(layer->units - vector * LANES, LANES);
  const i64 column = (s->direction * divide_up(layer->units, LANES) + vector) * gates * LANES;
  vec sums[RECURRENT_ROWS][LSTM_GATES];
  float *rows[RECURRENT_ROWS];
  for (i64 r = 0; r < s->rows; r++) rows[r] = (float *)sums[r];
  Product p = {.rows = s->previous, .count = s->rows, .taps = 1, .depth = layer->units, .out = rows, .lanes = LANES};
  p.last = (width - 1) * LANES;
  for (p.column = 0; p.column < gates * LANES; p.column += width * LANES) {
    p.weights = p.upcoming = layer->weights + (column + p.column) * layer->units;
    p.bias = layer->bias + column + p.column;
    multiply_panel(&p, width);
  }
  for (i64 r = 0; r < s->rows; r++) {
    const float *in = s->in[r] + column;
    vec first = vec_sigmoid(load(in) + sums[r][0]), second = vec_sigmoid(load(in + LANES) + sums[r][1]), hidden;
    vec *cell = s->cells + vector * RECURRENT_ROWS + r, before = *cell;
    if (gates == LSTM_GATES) {
      *cell = second * before + first * vec_tanh(load(in + 2 * LANES) + sums[r][2]);
      hidden = vec_sigmoid(load(in + 3 * LANES) + sums[r][3]) * vec_tanh(*cell);
    } else {
      vec fresh = vec_tanh(load(in + 2 * LANES) + first * sums[r][2]);
      hidden = *cell = (before - fresh) * second + fresh;
    }
    store_first(s->out[r] + vector * LANES, hidden, lanes);
  }
}

typedef struct {
  const Call *call;
  const Recurrence *layer;
  i64 blocks, threads;  // of sequences in an image, and for each step
} Sharing;

static float state_at(View view, const Matrices *state, i64 image, i64 sequence, i64 direction, i64 unit) {
  return pixel_at(view, image,
                  0)[state->starts[sequence] + state->rows.offsets[direction] + state->columns.offsets[unit]];
}

static void start(Sequences *s, const Call *call, i64 image, i64 first) {
  const Recurrence *layer = s->layer;
  const i64 padded = divide_up(layer->units, LANES) * LANES;
  float *cells = (float *)s->cells;
  for (i64 r = 0; r < s->rows; r++) {
    s->out[r] = cells + (RECURRENT_ROWS + r) * padded;
    for (i64 unit = 0; unit < padded; unit++) {
      const i64 own = smaller(unit, layer->units - 1),
                place = (unit / LANES * RECURRENT_ROWS + r) * LANES + unit % LANES;
      s->out[r][unit] = state_at(call->second, &layer->hidden, image, first + r, s->direction, own);
      cells[place] = state_at(call->third, &layer->cells, image, first + r, s->direction, own);
    }
  }
}

static void run_sequences(const void *context, i64 task, i64 worker) {
  const Sharing *job = context;
  const Recurrence *layer = job->layer;
  const i64 block = task % job->blocks, image = task / job->blocks / layer->directions, steps = layer->input.rows.count;
  const i64 first = layer->count * block / job->blocks;
  Sequences s = {.layer = layer, .direction = task / job->blocks % layer->directions};
  s.rows = layer->count * (block + 1) / job->blocks - first;
  s.cells = (vec *)(job->call->scratch + worker * job->call->scratch_size);
  start(&s, job->call, image, first);
  const float *in = pixel_at(job->call->in, image, 0);
  float *out = pixel_at(job->call->out, image, 0) + s.direction * layer->units;
  for (i64 step = 0; step < steps; step++) {
    const i64 time = s.direction ? steps - 1 - step : step;
    for (i64 r = 0; r < s.rows; r++) {
      s.previous[r] = s.out[r];
      s.in[r] = in + layer->input.starts[first + r] + layer->input.rows.offsets[time];
      s.out[r] = out + layer->out.starts[first + r] + layer->out.rows.offsets[time];
    }
    parallel(job->threads, divide_up(layer->units, LANES), advance, &s);
  }
}

// Threads take whole sequences. Where those are few and the layer is wide, they share each step instead.
EXPORT void al_recurrence(const Call *call, const Recurrence *layer) {
  const i64 apart = call->images * layer->directions, weights = layer->gates * layer->units * layer->units;
  Sharing job = {call, layer, divide_up(layer->count, RECURRENT_ROWS),
                 smaller(call->threads, weights / FEWEST_TO_SHARE)};
  if (job.threads > apart * job.blocks) {
    for (i64 task = 0; task < apart * job.blocks; task++) run_sequences(&job, task, 0);
    return;
  }
  job.blocks = larger(job.blocks, smaller(layer->count, divide_up(call->threads, apart)));
  job.threads = 1;
  parallel(call->threads, apart * job.blocks, run_sequences, &job);
}

EXPORT_SIZE(Recurrence);
EXPORT_VALUE(RECURRENT_ROWS);

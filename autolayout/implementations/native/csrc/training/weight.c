// Share out the blocks of a weight gradient, and write their sums in the weight's own order.
//
// Contract: see weight_sums.h; no size is zero. x has the window's input extent and groups * inputs channels, and grad
// its output extent and groups * outputs channels, each with its own pixel stride. dweight is
// [groups * outputs][inputs][taps].
#include "weight_sums.h"

typedef struct {
  const WeightGradient *call;
  i64 output_blocks, input_blocks;
  i64 row_stride;  // of a block's sums
  i64 scratch_size;
  float *scratch;  // for each worker
  float *sums;     // a block's for each worker, or for each task if the pixels are cut into parts
  int *gave_up;    // set if Winograd's algorithm did
} WeightGradientJob;

// Return a task's block, and where its part of the weight starts.
static Block block_of(const WeightGradientJob *job, i64 task, i64 slot, float **dweight) {
  const WeightGradient *call = job->call;
  i64 index = task / call->parts, group = index / job->input_blocks / job->output_blocks;
  i64 output = index / job->input_blocks % job->output_blocks * call->output_block;
  i64 input = index % job->input_blocks * call->input_block;
  *dweight = call->dweight + ((group * call->outputs + output) * call->inputs + input) * taps_of(&call->window);
  return (Block){call->x + group * call->inputs + input,
                 call->grad + group * call->outputs + output,
                 smaller(call->output_block, call->outputs - output),
                 smaller(call->input_block, call->inputs - input),
                 task % call->parts,
                 job->sums + slot * call->output_block * job->row_stride,
                 job->row_stride};
}

INLINE void reorder_row(const WeightGradient *call, const float *sums, i64 inputs, i64 taps, float *row) {
  if (call->tap_count == taps) {
    for (i64 input = 0; input < inputs; input++) {
      _Pragma("GCC unroll 9") for (i64 tap = 0; tap < taps; tap++) row[input * taps + tap] = sums[tap * inputs + input];
    }
    return;
  }
  memset(row, 0, sizeof(float) * (size_t)(inputs * taps));
  for (i64 tap = 0; tap < call->tap_count; tap++) {
    float *to = row + call->taps[tap].index;
    _Pragma("GCC unroll 4") for (i64 input = 0; input < inputs; input++) to[input * taps] = sums[tap * inputs + input];
  }
}

static void write_rows(const WeightGradientJob *job, const Block *block, i64 first, i64 end, float *dweight) {
  const WeightGradient *call = job->call;
  i64 taps = taps_of(&call->window), length = call->tap_count * block->inputs;
  for (i64 output = first; output < end; output++) {
    float *sums = block->sums + output * block->row_stride, *row = dweight + output * call->inputs * taps;
    for (i64 part = 1; part < call->parts; part++) {
      const float *more = sums + part * call->output_block * block->row_stride;
      for (i64 i = 0; i < length; i += LANES) store(sums + i, load(sums + i) + load_first(more + i, length - i));
    }
    if (taps == 1 && length) {
      memcpy(row, sums, sizeof(float) * (size_t)length);
    } else if (taps == 9) {
      reorder_row(call, sums, block->inputs, 9, row);
    } else {
      reorder_row(call, sums, block->inputs, taps, row);
    }
  }
}

static void sum_block(const void *arguments, i64 task, i64 worker) {
  const WeightGradientJob *job = arguments;
  const WeightGradient *call = job->call;
  float *dweight;
  Block block = block_of(job, task, call->parts > 1 ? task : worker, &dweight);
  int in_place = call->parts == 1 && taps_of(&call->window) == 1 && call->tap_count == 1;
  if (in_place) {
    block.sums = dweight;
    block.row_stride = call->inputs;
  }
  float *scratch = job->scratch + worker * job->scratch_size;
  if (!call->winograd) {
    direct_sums(call, &block, scratch);
  } else if (__atomic_load_n(job->gave_up, __ATOMIC_RELAXED) || !winograd_sums(call, &block, scratch)) {
    __atomic_store_n(job->gave_up, 1, __ATOMIC_RELAXED);
    return;
  }
  if (call->parts == 1 && !in_place) write_rows(job, &block, 0, block.outputs, dweight);
}

static void add_parts(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const WeightGradientJob *job = arguments;
  i64 parts = job->call->parts, part = task % parts;
  float *dweight;
  Block block = block_of(job, task, task - part, &dweight);
  write_rows(job, &block, share_start(block.outputs, parts, part), share_start(block.outputs, parts, part + 1),
             dweight);
}

EXPORT void al_train_weight_gradient(const WeightGradient *call, Workspace *workspace) {
  int gave_up = 0;
  WeightGradientJob job = {
      .gave_up = &gave_up,
      .call = call,
      .output_blocks = divide_up(call->outputs, call->output_block),
      .input_blocks = divide_up(call->inputs, call->input_block),
      .row_stride = spread(call->tap_count * call->input_block),
      .scratch_size = round_up(larger(call->winograd ? winograd_scratch(call) : 0, direct_scratch(call)), 16)};
  i64 tasks = call->groups * job.output_blocks * job.input_blocks * call->parts;
  i64 workers = smaller(tasks, workspace->threads), slots = call->parts > 1 ? tasks : workers;
  if (!reserve(workspace, workers * job.scratch_size + slots * call->output_block * job.row_stride)) return;
  job.scratch = workspace->memory;
  job.sums = job.scratch + workers * job.scratch_size;
  parallel(workers, tasks, sum_block, &job);
  WeightGradient direct = *call;
  if (gave_up) {  // for every block, because the two methods cut the pixels into different parts
    direct.winograd = 0;
    job.call = &direct;
    parallel(workers, tasks, sum_block, &job);
  }
  if (call->parts > 1) parallel(workers, tasks, add_parts, &job);
}

EXPORT_SIZE(Tap);
EXPORT_SIZE(WeightGradient);

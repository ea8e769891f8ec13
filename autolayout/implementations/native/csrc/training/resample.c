// A linear map that acts on each axis of an image by itself: average pooling, resizing, padding, and their gradients.
//
// Contract: each axis has a sparse matrix of `outputs` rows, whose entries for row i are those from starts[i] to
// starts[i + 1]; every source is below `inputs`. x has `pixel_stride` floats from one pixel to the next, and y is
// dense.
#include "common.h"

typedef struct {
  i64 inputs, outputs;
  const i64 *starts, *sources;
  const float *weights;
} Matrix;

typedef struct {
  i64 batch, channels;
  Matrix depth, height, width;
  const float *x;
  i64 pixel_stride;
  float *y;
} Resample;

typedef struct {
  const Resample *call;
  i64 rows, tasks;
} ResampleJob;

#define VECTORS 4

INLINE void find_pixel(const Resample *call, i64 image, i64 d, i64 h, i64 w, float *y, int vectors, i64 c, i64 count) {
  const Matrix *depth = &call->depth, *height = &call->height, *width = &call->width;
  vec sums[VECTORS] = {0};
  for (i64 i = depth->starts[d]; i < depth->starts[d + 1]; i++) {
    for (i64 j = height->starts[h]; j < height->starts[h + 1]; j++) {
      i64 row = (image * depth->inputs + depth->sources[i]) * height->inputs + height->sources[j];
      float row_weight = depth->weights[i] * height->weights[j];
      for (i64 k = width->starts[w]; k < width->starts[w + 1]; k++) {
        const float *x = call->x + (row * width->inputs + width->sources[k]) * call->pixel_stride + c;
        float weight = row_weight * width->weights[k];
        UNROLL for (int v = 0; v < vectors; v++) sums[v] += weight * load_first(x + v * LANES, count);
      }
    }
  }
  UNROLL for (int v = 0; v < vectors; v++) store_first(y + c + v * LANES, sums[v], count);
}

static void find_rows(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const ResampleJob *job = arguments;
  const Resample call = *job->call;
  i64 end = share_start(job->rows, job->tasks, task + 1);
  for (i64 row = share_start(job->rows, job->tasks, task); row < end; row++) {
    i64 plane = row / call.height.outputs, h = row % call.height.outputs;
    i64 image = plane / call.depth.outputs, d = plane % call.depth.outputs;
    for (i64 w = 0; w < call.width.outputs; w++) {
      float *y = call.y + (row * call.width.outputs + w) * call.channels;
      i64 c = 0;
      for (; c + VECTORS * LANES <= call.channels; c += VECTORS * LANES)
        find_pixel(&call, image, d, h, w, y, VECTORS, c, LANES);
      for (; c < call.channels; c += LANES) find_pixel(&call, image, d, h, w, y, 1, c, call.channels - c);
    }
  }
}

EXPORT void al_train_resample(const Resample *call, Workspace *workspace) {
  i64 rows = call->batch * call->depth.outputs * call->height.outputs;
  i64 pixels =
      larger(rows * call->width.outputs, call->batch * call->depth.inputs * call->height.inputs * call->width.inputs);
  ResampleJob job = {call, rows, task_count(pixels * call->channels, workspace->threads)};
  parallel(workspace->threads, job.tasks, find_rows, &job);
}

EXPORT_SIZE(Matrix);
EXPORT_SIZE(Resample);

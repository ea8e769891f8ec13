// What every inference kernel is given: its tensors, and the threads that it may use.
//
// A kernel is `void al_name(const Call *, const Arguments *)`. abi.py declares each kernel's Arguments too.
// Kernels check nothing: Python has checked every size and pointer.
#pragma once

#include "../common/activation.h"
#include "../common/parallel.h"

// A batch of channels_last images. Channel c of pixel p of image n is `data[n * image_stride + p * pixel_stride + c]`.
// A pixel stride above the channel count makes it a slice of a wider tensor, and a stride of zero repeats one image or
// one pixel.
typedef struct {
  float *data;  // NULL for an operand that is left out
  i64 image_stride, pixel_stride;
} View;

#define MOST_OPERANDS 7

typedef struct {
  union {
    struct {
      View out, in, second, third;  // `out` overlaps none of the others
    };
    View views[1 + MOST_OPERANDS];
  };
  i64 images, threads;
  float *scratch;  // `scratch_size` floats for each thread
  i64 scratch_size;
  i64 *not_finite;  // a kernel that is only right for finite numbers sets this when it meets another
} Call;

typedef struct {
  i64 depth, height, width;
} Extent;

INLINE float *pixel_at(View view, i64 image, i64 pixel) {
  return view.data + image * view.image_stride + pixel * view.pixel_stride;
}
INLINE i64 pixels_in(Extent extent) { return extent.depth * extent.height * extent.width; }

// How many threads are worth waking for a pass over this many floats.
INLINE i64 threads_for(const Call *call, i64 floats) { return smaller(call->threads, 1 + floats / 8192); }

// Run `body(job, task, worker)` for each task, where `job` points to a Job.
typedef struct {
  const Call *call;
  const void *arguments;
} Job;

INLINE void run_tasks(const Call *call, const void *arguments, i64 threads, i64 count, Task *body) {
  Job job = {call, arguments};
  parallel(threads, count, body, &job);
}

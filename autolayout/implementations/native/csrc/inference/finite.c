// Look for a NaN or an infinity, in the input of a kernel that is right for finite numbers only.
//
// Contract: it reads `in`, and sets `not_finite` if it finds one. `out` is that other kernel's result, and is not
// touched.
#include "call.h"

typedef struct {
  i64 pixels, channels;
} Finite;

static void check_share(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Job *job = context;
  const Call *call = job->call;
  const Finite *size = job->arguments;
  const i64 shares = threads_for(call, call->images * size->pixels * size->channels);
  const i64 begin = size->pixels * task / shares, end = size->pixels * (task + 1) / shares;
  const int is_dense = call->in.pixel_stride == size->channels;
  const i64 runs = is_dense ? 1 : end - begin, length = (is_dense ? end - begin : 1) * size->channels;
  vec sums[4] = {0};  // each stays zero while it meets only finite numbers
  float rest = 0.0f;
  for (i64 image = 0; image < call->images; image++) {
    for (i64 run = 0; run < runs; run++) {
      const float *numbers = pixel_at(call->in, image, begin + run);
      i64 at = 0;
      for (; at + 4 * LANES <= length; at += 4 * LANES) {
        for (int v = 0; v < 4; v++) sums[v] += load(numbers + at + v * LANES) * 0.0f;
      }
      for (; at + LANES <= length; at += LANES) sums[0] += load(numbers + at) * 0.0f;
      for (; at < length; at++) rest += numbers[at] * 0.0f;
    }
  }
  if (sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]) + rest != 0.0f) {
    __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
  }
}

EXPORT void al_check_finite(const Call *call, const Finite *size) {
  const i64 shares = threads_for(call, call->images * size->pixels * size->channels);
  run_tasks(call, size, shares, shares, check_share);
}

EXPORT_SIZE(Finite);

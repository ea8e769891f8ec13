// Bilinear and trilinear resizing. Python lists, for each output position along each axis, the two inputs to blend.
//
// Contract: every listed input lies inside the image. A weight of zero times an infinity is NaN, and torch's kernels
// differ in when they skip such a product, so a result that is not finite sets `not_finite`.
#include "call.h"

typedef struct {
  i64 low, high;
  double weight;  // of `high`
} Blend;

typedef struct {
  Extent in, out;
  i64 channels;
  const Blend *blends;  // those of the depth, then the height, then the width
} Resize;

INLINE vec resize_row(const int count, const i64 lanes, const Resize *r, const float *const rows[4],
                      const float shares[4], i64 pixel_stride, float *out, i64 out_stride) {
  const Blend *x = r->blends + r->out.depth + r->out.height;
  vec check = splat(0.0f);
  for (i64 column = 0; column < r->out.width; column++, x++, out += out_stride) {
    vec high = splat((float)x->weight), low = 1.0f - high, total = splat(0.0f);
    for (i64 v = 0; v * LANES < r->channels; v++) {
      i64 c = vector_start(v, r->channels);
      vec sum = splat(0.0f);
      UNROLL for (int i = 0; i < count; i++) {
        vec left = load_first(rows[i] + x->low * pixel_stride + c, lanes),
            right = load_first(rows[i] + x->high * pixel_stride + c, lanes);
        sum += shares[i] * (low * left + high * right);
      }
      store_first(out + c, sum, lanes);
      total += sum;
    }
    check += total * 0.0f;
  }
  return check;
}

static void resize(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Resize *r = ((const Job *)context)->arguments;
  i64 image = task / (r->out.depth * r->out.height), row = task % (r->out.depth * r->out.height);
  Blend z = r->blends[row / r->out.height], y = r->blends[r->out.depth + row % r->out.height];
  const float *rows[4];
  float shares[4];
  for (int i = 0; i < 4; i++) {
    rows[i] =
        pixel_at(call->in, image, ((i / 2 ? z.high : z.low) * r->in.height + (i % 2 ? y.high : y.low)) * r->in.width);
    shares[i] = (float)((i / 2 ? z.weight : 1 - z.weight) * (i % 2 ? y.weight : 1 - y.weight));
  }
  float *out = pixel_at(call->out, image, row * r->out.width);
  vec check;
  if (r->channels < LANES) {
    check = resize_row(z.weight == 0 ? 2 : 4, r->channels, r, rows, shares, call->in.pixel_stride, out,
                       call->out.pixel_stride);
  } else if (z.weight == 0) {
    check = resize_row(2, LANES, r, rows, shares, call->in.pixel_stride, out, call->out.pixel_stride);
  } else {
    check = resize_row(4, LANES, r, rows, shares, call->in.pixel_stride, out, call->out.pixel_stride);
  }
  if (sum_lanes(check) != 0.0f) __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
}

EXPORT void al_resize(const Call *call, const Resize *r) {
  i64 threads = threads_for(call, call->images * pixels_in(r->out) * r->channels);
  run_tasks(call, r, threads, call->images * r->out.depth * r->out.height, resize);
}

EXPORT_SIZE(Resize);

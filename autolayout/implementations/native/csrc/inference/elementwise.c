// out = activation(in * second + third), where either operand may be left out, or repeat one pixel or one image.
//
// That is an add, a multiply, a scale and shift, an activation or a copy. With `slopes` it is PReLU instead: `second`
// multiplies the negative inputs only.
#include "call.h"

#define TASK_FLOATS 4096

typedef struct {
  i64 pixels, channels, slopes;
  Activation activation;
} Elementwise;

INLINE i64 pixels_per_task(const Elementwise *e) { return divide_up(TASK_FLOATS, e->channels); }

INLINE int is_dense(View view, i64 channels) { return !view.data || view.pixel_stride == channels; }

INLINE void compute(const int kind, const Call *call, const Elementwise *e, i64 image, i64 first, i64 count) {
  vec a = splat((float)e->activation.a), b = splat((float)e->activation.b);
  i64 channels = e->channels;
  const i64 slopes = e->slopes;
  if (is_dense(call->out, channels) && is_dense(call->in, channels) && is_dense(call->second, channels) &&
      is_dense(call->third, channels)) {
    channels *= count, count = 1;
  }
  for (i64 pixel = first; pixel < first + count; pixel++) {
    float *out = pixel_at(call->out, image, pixel);
    const float *in = pixel_at(call->in, image, pixel);
    const float *factor = call->second.data ? pixel_at(call->second, image, pixel) : NULL;
    const float *term = call->third.data ? pixel_at(call->third, image, pixel) : NULL;
#define VECTOR(c, lanes)                                                   \
  vec x = load_first(in + c, lanes);                                       \
  if (factor) {                                                            \
    vec scaled = x * load_first(factor + c, lanes);                        \
    x = kind == IDENTITY && slopes ? choose(x > 0.0f, x, scaled) : scaled; \
  }                                                                        \
  if (term) x += load_first(term + c, lanes);                              \
  store_first(out + c, activate(kind, x, a, b), lanes)
    if (channels < LANES) {
      VECTOR(0, channels);
      continue;
    }
    for (i64 done = 0; done < channels; done += LANES) {
      i64 c = smaller(done, channels - LANES);
      VECTOR(c, LANES);
    }
  }
}

static void compute_pixels(const Call *call, const Elementwise *e, i64 image, i64 first, i64 count){
#define RUN(kind) compute(kind, call, e, image, first, count)
    WITH_ACTIVATION(e -> activation.kind, RUN)}

INLINE int can_join(View view, i64 channels) {
  return is_dense(view, channels) || !view.pixel_stride;
}

// Return a view from pixel `first` on, in which LANES pixels count as one. A repeated pixel is copied to `spare`.
static View joined(View view, i64 image, i64 first, i64 channels, float *spare) {
  if (!view.data) return view;
  float *start = pixel_at(view, image, first);
  if (view.pixel_stride) return (View){start, 0, view.pixel_stride * LANES};
  vec pixel = load_first(start, channels);
  for (i64 i = 0; i < LANES; i++) store(spare + i * channels, pixel);
  return (View){spare, 0, 0};
}

static void compute_task(const void *context, i64 task, i64 worker) {
  (void)worker;
  const Call *call = ((const Job *)context)->call;
  const Elementwise *e = ((const Job *)context)->arguments;
  i64 size = pixels_per_task(e), tasks = divide_up(e->pixels, size), channels = e->channels;
  i64 image = task / tasks, first = task % tasks * size, count = smaller(size, e->pixels - first);
  // Pixels with few channels are joined, so that they fill the vectors.
  if (channels < LANES && count >= LANES && is_dense(call->out, channels) && can_join(call->in, channels) &&
      can_join(call->second, channels) && can_join(call->third, channels)) {
    float spare[4][LANES * LANES];
    Call wide = {
        .out = joined(call->out, image, first, channels, spare[0]),
        .in = joined(call->in, image, first, channels, spare[1]),
        .second = joined(call->second, image, first, channels, spare[2]),
        .third = joined(call->third, image, first, channels, spare[3]),
    };
    Elementwise settings = *e;
    settings.channels *= LANES;
    compute_pixels(&wide, &settings, 0, 0, count / LANES);
    first += count / LANES * LANES;
    count %= LANES;
  }
  if (count) compute_pixels(call, e, image, first, count);
}

EXPORT void al_elementwise(const Call *call, const Elementwise *e) {
  i64 threads = threads_for(call, call->images * e->pixels * e->channels);
  run_tasks(call, e, threads, call->images * divide_up(e->pixels, pixels_per_task(e)), compute_task);
}

EXPORT_SIZE(Elementwise);

// The convolution of depthwise.c, on the model's own weights. They are small, so each call folds and packs them all.
//
// Contract: that of depthwise.c, except as follows.
// - `third.data` points to a LiveWeights whose weight is [output][member][tap]. `weights` and `bias` are not used.
// - One thread's scratch memory holds the packed weight and the bias, in whole vectors.
// - A NaN or an infinity among the folded weights sets `not_finite`, because the padding would move it.
#include "depthwise.h"
#include "live.h"

EXPORT void al_live_depthwise(const Call *call, const Depthwise *planned) {
  const LiveWeights *live = (const LiveWeights *)call->third.data;
  Depthwise d = *planned;
  const i64 taps = pixels_in(d.kernel), steps = taps * d.members;
  const i64 vectors = divide_up(d.channels, LANES), lanes = smaller(d.channels, LANES);
  float *packed = call->scratch, *bias = packed + vectors * steps * LANES;
  d.weights = packed, d.bias = bias;
  vec check = splat(0.0f);
  for (i64 v = 0; v < vectors; v++) {
    const i64 channel = vector_start(v, d.channels);
    vec shift, scale = fold_norm(live, channel, lanes, &shift);
    store(bias + channel, shift);
    check += shift * 0.0f;
    pack_vector(live->weight + channel * steps, steps, lanes, d.members, taps, 0, packed, LANES);
    for (i64 step = 0; step < steps; step++, packed += LANES) {
      vec folded = load(packed) * scale;
      store(packed, folded);
      check += folded * 0.0f;
    }
  }
  if (sum_lanes(check) != 0.0f) __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
  al_depthwise(call, &d);
}

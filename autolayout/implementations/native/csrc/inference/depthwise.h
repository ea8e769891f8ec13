// The arguments of depthwise.c, which states the contract.
#pragma once

#include "call.h"

typedef struct {
  Extent in, out, kernel, stride, padding, dilation;
  i64 channels, members;
  const float *weights, *bias, *zeros;
  i64 phases;
  i64 tile;  // outputs in a tile: 5, 7, 8 or 10
  Activation activation;
} Depthwise;

EXPORT void al_depthwise(const Call *call, const Depthwise *d);

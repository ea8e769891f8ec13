// What winograd.c and winograd_weights.c must agree on. winograd.c explains tiles, pieces and planes.
#pragma once

#include "../common/product.h"
#include "call.h"

// The 4x4 tile interpolates at 0, P, -P, Q, -Q and infinity. These points round less than the usual 1 and 2.
#define P 0.625f
#define Q 1.5f

INLINE int span_of(const int size) { return size == 1 ? 1 : size + 2; }  // the inputs of a tile along one axis
INLINE int planes_in(const int tile_height, const int tile_width) { return span_of(tile_height) * span_of(tile_width); }

// How many pieces the kernel has along each axis.
INLINE Extent pieces_of(i64 tile_height, Extent kernel) {
  return (Extent){kernel.depth, tile_height == 1 ? kernel.height : 1, divide_up(kernel.width, 3)};
}

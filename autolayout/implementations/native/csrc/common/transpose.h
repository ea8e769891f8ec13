// Transpose a square of floats in registers.
#pragma once

#include "vector.h"

// Lane numbers for a shuffle of two vectors, by a rule for lane i.
#define LANES_4(RULE, i) RULE(i), RULE((i) + 1), RULE((i) + 2), RULE((i) + 3)
#if LANES == 4
#define EACH_LANE(RULE) LANES_4(RULE, 0)
#elif LANES == 8
#define EACH_LANE(RULE) LANES_4(RULE, 0), LANES_4(RULE, 4)
#else
#define EACH_LANE(RULE) LANES_4(RULE, 0), LANES_4(RULE, 4), LANES_4(RULE, 8), LANES_4(RULE, 12)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, RULE) __builtin_shufflevector(a, b, EACH_LANE(RULE))
#else
#define SHUFFLE(a, b, RULE) __builtin_shuffle(a, b, (mask){EACH_LANE(RULE)})
#endif

// Within each group of four lanes, the two vectors' lanes in turns. These are the cheapest shuffles on every processor.
#define LOW_OF_FOUR(i) ((i) / 4 * 4 + (i) % 4 / 2 + (i) % 2 * LANES)
#define HIGH_OF_FOUR(i) (LOW_OF_FOUR(i) + 2)
// Every other group of four lanes, of the first vector and then of the second.
#define EVEN_FOURS(i) ((i) / 4 * 8 + (i) % 4)
#define ODD_FOURS(i) (EVEN_FOURS(i) + 4)

INLINE void transpose(vec rows[LANES]) {
  UNROLL for (int first = 0; first < LANES; first += 4) {
    vec *four = rows + first;
    UNROLL for (int round = 0; round < 2; round++) {
      vec a = four[0], b = four[1], c = four[2], d = four[3];
      four[0] = SHUFFLE(a, c, LOW_OF_FOUR), four[1] = SHUFFLE(a, c, HIGH_OF_FOUR);
      four[2] = SHUFFLE(b, d, LOW_OF_FOUR), four[3] = SHUFFLE(b, d, HIGH_OF_FOUR);
    }
  }
#if LANES > 4  // each 4x4 square is now transposed, and they still have to change places
  UNROLL for (int round = 4; round < LANES; round *= 2) {
    vec mixed[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      vec a = rows[i / 4 * 8 + i % 4], b = rows[i / 4 * 8 + i % 4 + 4];
      mixed[i] = SHUFFLE(a, b, EVEN_FOURS), mixed[i + LANES / 2] = SHUFFLE(a, b, ODD_FOURS);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
#endif
}

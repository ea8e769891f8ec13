// A vector of LANES floats, through the vector extensions of GCC and Clang.
//
// Every kernel is written once against this header, and setup.py compiles it for each width: 4 lanes for NEON and
// SSE2, 8 for AVX2 and 16 for AVX-512. Any width compiles for any processor, which is how the tests cover them all.
#pragma once

#include <stdint.h>
#include <string.h>

#ifndef LANES
#error "compile with -DLANES=4, 8 or 16"
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

// What Python must agree on. abi.py declares each of these, and library.py compares them when it loads the library.
#define EXPORT_SIZE(type) EXPORT const i64 al_size_of_##type = sizeof(type)
#define EXPORT_VALUE(name) EXPORT const i64 al_value_of_##name = name

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));  // what a comparison gives: all ones or all zeros a lane
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef double wide_vec __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
#define WIDEN(x) __builtin_convertvector(x, wide_vec)

#if defined(AS_ON_ARM)  // for tests: take the branches that NEON does, on any processor
#elif LANES == 16 && defined(__AVX512F__)
#define X86(operation) _mm512_##operation##_ps
#elif LANES == 8 && defined(__AVX2__)
#define X86(operation) _mm256_##operation##_ps
#elif LANES == 4 && defined(__SSE2__)
#define X86(operation) _mm_##operation##_ps
#endif
#ifdef X86
#include <immintrin.h>
#endif

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec value) { *(unaligned_vec *)to = value; }

INLINE mask lane_numbers(void) {
  mask numbers = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

// Copy fewer than LANES floats, in pieces of fixed sizes so that no library call is made.
INLINE void copy_few(float *to, const float *from, i64 count) {
  UNROLL for (int piece = LANES / 2; piece; piece /= 2) {
    if (count & piece) {
      memcpy(to, from, 4 * (size_t)piece);
      to += piece;
      from += piece;
    }
  }
}

// AddressSanitizer does not check masked loads and stores, so its build does without them.
#if defined(X86) && !defined(__SANITIZE_ADDRESS__)
#define MASKED_LANES LANES
#else
#define MASKED_LANES 0
#endif

// Load `count` floats, at most LANES. The other lanes are zero, and the memory after them is not touched.
INLINE vec load_first(const float *from, i64 count) {
  if (count >= LANES) return load(from);
#if MASKED_LANES == 16
  return _mm512_maskz_loadu_ps((__mmask16)((1 << count) - 1), from);
#elif MASKED_LANES == 8
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
#else
  float lanes[LANES] = {0};
  copy_few(lanes, from, count);
  return load(lanes);
#endif
}

// Store the first `count` lanes, at most LANES.
INLINE void store_first(float *to, vec value, i64 count) {
  if (count >= LANES) {
    store(to, value);
    return;
  }
#if MASKED_LANES == 16
  _mm512_mask_storeu_ps(to, (__mmask16)((1 << count) - 1), value);
#else  // AVX2 has a masked store too, but it is slow on AMD's processors
  float lanes[LANES];
  store(lanes, value);
  copy_few(to, lanes, count);
#endif
}

INLINE vec choose(mask condition, vec yes, vec no) { return (vec)((condition & (mask)yes) | (~condition & (mask)no)); }

// max(bound, x) and min(bound, x). A NaN in x stays NaN, because x86 returns the second operand when they are
// unordered.
#ifdef X86
INLINE vec at_least(vec bound, vec x) { return X86(max)(bound, x); }
INLINE vec at_most(vec bound, vec x) { return X86(min)(bound, x); }
#else
INLINE vec at_least(vec bound, vec x) { return choose(bound > x, bound, x); }
INLINE vec at_most(vec bound, vec x) { return choose(bound < x, bound, x); }
#endif

// Stop the compiler from loading a value again for each of its uses, which would make the loads the bottleneck.
INLINE vec in_register(vec x) {
#ifdef X86
  __asm__("" : "+v"(x));
#endif
  return x;
}

// a * b + sum. Left to itself, GCC 12 lets a loop's sums wander between registers, and pays for it in moves.
INLINE vec multiply_add(vec a, vec b, vec sum) {
#if defined(X86) && defined(__FMA__) && !defined(__clang__)
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return a * b + sum;
#endif
}

INLINE vec absolute(vec x) { return (vec)((mask)x & 0x7fffffff); }

INLINE vec square_root(vec x) {
#ifdef X86
  return X86(sqrt)(x);
#else
  UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

#define PAIRS_2(i) a[i], b[i], a[i + 1], b[i + 1]
#define PAIRS_4(i) PAIRS_2(i), PAIRS_2(i + 2)
#if LANES == 4
#define ZIPPED(i) PAIRS_2(i)
#elif LANES == 8
#define ZIPPED(i) PAIRS_4(i)
#else
#define ZIPPED(i) PAIRS_4(i), PAIRS_4(i + 4)
#endif

// The lanes of a and b in turns: from their lower halves, and from their upper halves.
INLINE vec zip_low(vec a, vec b) { return (vec){ZIPPED(0)}; }
INLINE vec zip_high(vec a, vec b) { return (vec){ZIPPED(LANES / 2)}; }

// Lane i of the result is x[from[i]]. It must come from the same half of the vector as i.
INLINE vec shuffle_in_halves(vec x, mask from) {
#if defined(X86) && LANES == 16
  return _mm512_permutexvar_ps((__m512i)from, x);
#elif defined(X86) && LANES == 8
  return _mm256_permutevar_ps(x, (__m256i)from);
#else
  vec result = x;
  UNROLL for (int lane = 0; lane < LANES; lane++) result[lane] = x[from[lane]];
  return result;
#endif
}

INLINE float sum_lanes(vec x) {
  typedef float four __attribute__((vector_size(16)));
  union {
    vec whole;
    four parts[LANES / 4];
  } lanes = {x};
  four sum = lanes.parts[0];
  UNROLL for (int part = 1; part < LANES / 4; part++) sum += lanes.parts[part];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Return a bit for each lane that is not zero. NaN is not zero.
INLINE uint64_t nonzero_lanes(vec x) {
#if defined(X86) && LANES == 16
  return _mm512_cmp_ps_mask(x, splat(0.0f), _CMP_NEQ_UQ);
#elif defined(X86)
  return (uint32_t)X86(movemask)((vec)(x != 0.0f));
#else
  const vec powers = __builtin_convertvector(1 << lane_numbers(), vec);
  return (uint32_t)sum_lanes(choose(x != 0.0f, powers, splat(0.0f)));
#endif
}

// Where the vector with this index starts among `channels` channels. The last one is moved back so that it ends at the
// last channel. It then repeats some of its neighbour's work, and no partial load or store is needed.
INLINE i64 vector_start(i64 index, i64 channels) { return larger(0, smaller(index * LANES, channels - LANES)); }

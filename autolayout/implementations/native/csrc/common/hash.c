// Hash pieces of memory as fast as they can be read, so that the weight cache can tell whether a weight has changed.
//
// Each lane of several vectors is a chain: a word is mixed into the state by steps that can all be undone. So the hash
// depends on the order of the words, and one changed word always changes its chain. A sum over all the states keeps
// the trace of a change that a later one happens to cancel. This does not withstand a deliberate search for collisions.
// Contract: a piece may have any alignment and length, but its length is not hashed. Hashes differ between builds.
#include "parallel.h"

#define CHAINS 8  // independent ones, to hide the latency of a multiplication
#define VECTOR_BYTES (4 * LANES)
#define FETCH_AHEAD 4096          // bytes
#define BYTES_PER_THREAD 0x20000  // with less, waking another thread takes longer than it saves

typedef struct {
  const char *start;
  i64 bytes;
} HashedPiece;

typedef struct {
  const HashedPiece *pieces;
  i64 count;
  uint64_t *hashes;  // one for each piece
} Hashing;

INLINE bits mix_in(bits state, bits words) {
  state = (state ^ words) * 0x9e3779b1u;
  return state ^ (state >> 15);
}

INLINE bits load_words(const char *from, i64 bytes) {
  bits words = {0};
  memcpy(&words, from, (size_t)bytes);
  return words;
}

static void hash_piece(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const Hashing *hashing = arguments;
  const char *at = hashing->pieces[task].start, *end = at + hashing->pieces[task].bytes;
  if (task + 1 < hashing->count) {  // most pieces are small vectors, which lie far apart
    const HashedPiece *next = &hashing->pieces[task + 1];
    for (i64 line = 0; line < smaller(next->bytes, FETCH_AHEAD); line += 64) __builtin_prefetch(next->start + line);
  }
  bits chains[CHAINS], sum = {0};
  UNROLL for (uint32_t c = 0; c < CHAINS; c++) chains[c] = (bits){0} + (c + 1) * 0x85ebca6bu;
  for (; end - at >= CHAINS * VECTOR_BYTES; at += CHAINS * VECTOR_BYTES) {
    if (end - at >= FETCH_AHEAD + CHAINS * VECTOR_BYTES) {
      UNROLL for (int line = 0; line < CHAINS * VECTOR_BYTES; line += 64) __builtin_prefetch(at + FETCH_AHEAD + line);
    }
    UNROLL for (int c = 0; c < CHAINS; c++) {
      chains[c] = mix_in(chains[c], load_words(at + c * VECTOR_BYTES, VECTOR_BYTES));
      sum += chains[c];
    }
  }
  // A second round for each of the last words spreads a change over all bits before the next word can cancel it.
  bits state = {0};
  UNROLL for (int c = 0; c < CHAINS; c++) state = mix_in(mix_in(state, chains[c]), (bits){0});
  for (; at < end; at += smaller(end - at, VECTOR_BYTES)) {
    bits words = end - at >= VECTOR_BYTES ? load_words(at, VECTOR_BYTES) : load_words(at, end - at);
    state = mix_in(mix_in(state, words), (bits){0});
    sum += state;
  }
  uint64_t hash = 0;
  for (int lane = 0; lane < LANES; lane++) {
    hash = (hash ^ ((uint64_t)sum[lane] << 32 | state[lane])) * 0x9e3779b97f4a7c15u;
    hash ^= hash >> 29;
  }
  hashing->hashes[task] = hash;
}

EXPORT void al_hash(const Hashing *hashing, const Workspace *workspace) {
  i64 bytes = 0;
  for (i64 index = 0; index < hashing->count; index++) bytes += hashing->pieces[index].bytes;
  parallel(smaller(workspace->threads, 1 + bytes / BYTES_PER_THREAD), hashing->count, hash_piece, hashing);
}

// Start fetching a cache line at each address from `first` up to `end`. The addresses need not be valid.
EXPORT void al_prefetch(const void *const *first, const void *const *end) {
  for (; first != end; first++) __builtin_prefetch(*first, 0, 2);
}

EXPORT_SIZE(Hashing);

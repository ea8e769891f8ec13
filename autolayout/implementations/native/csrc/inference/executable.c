// Run a list of kernels over a batch of images.
//
// Contract: every kernel treats its images independently. The arena has one slot for each image in flight: `wave`
// slots, or `threads` if no step is shared. A shared step runs once for a whole wave of images, on all threads. A
// stretch of other steps runs image by image, each on one thread, so its data stays in that core's cache and no
// thread waits for another between layers.
#include "call.h"

// setup.py passes a checksum of the sources. library.py compares it, to refuse a build that is out of date.
#ifndef SOURCE_CHECKSUM
#define SOURCE_CHECKSUM 0
#endif
EXPORT uint32_t al_source_checksum(void) { return SOURCE_CHECKSUM; }

enum { ABSOLUTE, ARENA, LIVE_WEIGHTS, FIRST_TENSOR };  // the bases. The call's other tensors follow its first

typedef struct {
  i64 base, offset;                // an index into the bases, and bytes from there
  i64 image_stride, pixel_stride;  // floats
} Place;

typedef struct {
  void (*kernel)(const Call *, const void *);
  i64 shared;
  i64 bytes;                        // of this record and the kernel's arguments, which follow it
  Place places[1 + MOST_OPERANDS];  // of the result, and then the operands
} PackedCall;

typedef struct {
  i64 images, wave, threads;
  i64 scratch_offset, scratch_size;  // in floats; the scratch memory follows the slots in the arena
  i64 bytes;                         // of the steps, which follow
} Header;

typedef struct {
  const Header *header;
  const uintptr_t *bases;
  const PackedCall *begin, *end;
  i64 first_image;
  int slot_by_worker;
  i64 *not_finite;
} Execution;

static const PackedCall *after(const PackedCall *step) {
  return (const PackedCall *)((const char *)step + step->bytes);
}

static View view_of(const Execution *run, const Place *place, i64 image, i64 slot) {
  i64 index = place->base == ARENA ? slot : image;
  uintptr_t address = run->bases[place->base] + (uintptr_t)(place->offset + 4 * index * place->image_stride);
  return (View){(float *)address, place->image_stride, place->pixel_stride};
}

static void run_step(const Execution *run, const PackedCall *step, i64 image, i64 images, i64 slot, i64 worker,
                     i64 threads) {
  const Header *header = run->header;
  float *scratch = (float *)run->bases[ARENA] + header->scratch_offset + worker * header->scratch_size;
  Call call = {
      .images = images,
      .threads = threads,
      .scratch = scratch,
      .scratch_size = header->scratch_size,
      .not_finite = run->not_finite,
  };
  for (int i = 0; i <= MOST_OPERANDS; i++) call.views[i] = view_of(run, &step->places[i], image, slot);
  step->kernel(&call, step + 1);
}

static void run_image(const void *context, i64 index, i64 worker) {
  const Execution *run = context;
  for (const PackedCall *step = run->begin; step != run->end; step = after(step)) {
    run_step(run, step, run->first_image + index, 1, run->slot_by_worker ? worker : index, worker, 1);
  }
}

static const PackedCall *next_shared(const PackedCall *step, const PackedCall *end) {
  while (step != end && !step->shared) step = after(step);
  return step;
}

// Returns 1 if a kernel met a NaN or an infinity that it cannot place rightly; the results must then not be used.
EXPORT i64 al_run(const Header *header, const uintptr_t *bases) {
  const PackedCall *begin = (const PackedCall *)(header + 1),
                   *end = (const PackedCall *)((const char *)begin + header->bytes);
  i64 not_finite = 0;
  Execution run = {header, bases, begin, end, 0, next_shared(begin, end) == end, &not_finite};
  if (run.slot_by_worker) {
    parallel(header->threads, header->images, run_image, &run);
    return not_finite;
  }
  for (; run.first_image < header->images; run.first_image += header->wave) {
    i64 images = smaller(header->wave, header->images - run.first_image);
    for (run.begin = begin; run.begin != end; run.begin = run.end) {
      if (run.begin->shared) {
        run_step(&run, run.begin, run.first_image, images, 0, 0, header->threads);
        run.end = after(run.begin);
      } else {
        run.end = next_shared(run.begin, end);
        parallel(header->threads, images, run_image, &run);
      }
    }
  }
  return not_finite;
}

// al_run for training/launches.c. The words are the number of bases, the bases, and then the Header.
EXPORT void al_run_launch(const uintptr_t *words, Workspace *workspace) {
  (void)workspace;
  al_run((const Header *)(words + 1 + words[0]), words + 1);
}

EXPORT_SIZE(Header);
EXPORT_SIZE(Place);
EXPORT_SIZE(PackedCall);
EXPORT_SIZE(View);
EXPORT_SIZE(Call);
EXPORT_SIZE(Extent);
EXPORT_VALUE(MOST_OPERANDS);
EXPORT_VALUE(ABSOLUTE);
EXPORT_VALUE(ARENA);
EXPORT_VALUE(LIVE_WEIGHTS);
EXPORT_VALUE(FIRST_TENSOR);

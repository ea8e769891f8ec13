// Call a list of kernels, so that Python runs once for all of them.
//
// Contract: each LaunchHeader is followed by its Pointers and then its kernel's arguments, which get their addresses
// here. If a kernel needs more scratch memory, this returns with `next` at that kernel, to be called again.
#include "../common/parallel.h"

enum { OWN_WORDS = -2 };  // as a base: the arguments themselves

typedef struct {
  i64 word, base, offset;  // the arguments' word with this index becomes a base's address plus so many bytes
} Pointer;

typedef struct {
  void (*kernel)(const void *, Workspace *);
  i64 pointers, words;
} LaunchHeader;

typedef struct {
  LaunchHeader *next, *end;
  const uintptr_t *bases;  // the arena's address is at index -1
} Launches;

EXPORT void al_launch_all(Launches *list, Workspace *workspace) {
  while (list->next != list->end) {
    const Pointer *pointers = (const Pointer *)(list->next + 1);
    uintptr_t *words = (uintptr_t *)(pointers + list->next->pointers);
    for (const Pointer *p = pointers; p < pointers + list->next->pointers; p++) {
      words[p->word] = (p->base == OWN_WORDS ? (uintptr_t)words : list->bases[p->base]) + (uintptr_t)p->offset;
    }
    workspace->needed = 0;
    list->next->kernel(words, workspace);
    if (workspace->needed > workspace->size) return;
    list->next = (LaunchHeader *)(words + list->next->words);
  }
}

EXPORT_SIZE(Pointer);
EXPORT_SIZE(LaunchHeader);
EXPORT_SIZE(Launches);
EXPORT_VALUE(OWN_WORDS);

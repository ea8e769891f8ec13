// Pack a contiguous weight in the order of its memory. In training that happens twice a step, from main memory.
//
// Contract: that of pack.c, which takes over for other strides, and for fewer than LANES output channels.
// There is at least one Pack. They are the phases of one weight, which is so read only once, and differ in their taps.
#include "../common/product.h"
#include "../common/transpose.h"
#include "common.h"

#define MOST_PACKED_TAPS 343
#define INPUTS_AT_ONCE 8

// Where one vector of output channels goes: its first float, and the floats from one input channel to the next.
typedef struct {
  float *first;
  i64 step;
} Destination;

INLINE Destination place_in_panel(const Pack *p, i64 group, i64 panel, i64 width, i64 v) {
  return (Destination){p->packed + ((group * divide_up(p->outputs, LANES) + panel) * p->taps * p->inputs + v) * LANES,
                       width * LANES};
}

// The source is [output][input][tap]. Transpose squares of it, for one unit of output channels.
static void pack_by_outputs(const Pack own, i64 task) {
  const Pack *p = &own;
  i64 vectors = divide_up(p->outputs, LANES), group = task / units_in(vectors), unit = task % units_in(vectors);
  i64 all_taps = p->input_stride, length = p->inputs * all_taps, slots[MOST_PACKED_TAPS];
  for (i64 tap = 0; tap < all_taps; tap++) slots[tap] = -1;
  for (i64 tap = 0; tap < p->taps; tap++) slots[p->tap_offsets[tap]] = tap * p->inputs;
  i64 last = 0;  // the source may be a view that ends at its last listed tap
  for (i64 tap = 0; tap < p->taps; tap++) last = larger(last, p->tap_offsets[tap]);
  length -= all_taps - 1 - last;
  for (i64 panel = unit_start(unit, vectors), width; panel < unit_start(unit + 1, vectors); panel += width) {
    width = panel_width(vectors - panel);
    for (i64 v = 0; v < width; v++) {
      const float *source =
          p->source + group * p->group_stride + vector_start(panel + v, p->outputs) * p->output_stride;
      Destination to = place_in_panel(p, group, panel, width, v);
      for (i64 at = 0, input = 0, tap = 0; at < length; at += LANES) {
        vec rows[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
          fetch(source, (i + LANES) * p->output_stride + at);
          rows[i] = load_first(source + i * p->output_stride + at, length - at);
        }
        transpose(rows);
        UNROLL for (int i = 0; i < LANES; i++) {
          if (slots[tap] >= 0 && at + i < length) store(to.first + (slots[tap] + input) * to.step, rows[i]);
          if (++tap == all_taps) tap = 0, input++;
        }
      }
    }
  }
}

// The source is [input][output][tap]. Gather from a few of its rows.
static void pack_by_inputs(const Pack own, i64 task, int fetches) {
  const Pack *p = &own;
  i64 vectors = divide_up(p->outputs, LANES), blocks = divide_up(p->inputs, INPUTS_AT_ONCE), group = task / blocks;
  i64 first = task % blocks * INPUTS_AT_ONCE, end = smaller(p->inputs, first + INPUTS_AT_ONCE),
      stride = p->output_stride;
  for (i64 panel = 0, width; panel < vectors; panel += width) {
    width = panel_width(vectors - panel);
    for (i64 input = first; input < end; input++) {
      for (i64 v = 0; v < width; v++) {
        const float *source = p->source + group * p->group_stride + input * p->input_stride +
                              vector_start(panel + v, p->outputs) * stride;
        Destination to = place_in_panel(p, group, panel, width, v);
        for (i64 i = 0; fetches && i < LANES * stride; i += 16) fetch(source, INPUTS_AT_ONCE * p->input_stride + i);
        for (i64 tap = 0; tap < p->taps; tap++) {
          const float *column = source + p->tap_offsets[tap];
          float *vector = to.first + (tap * p->inputs + input) * to.step;
          if (stride == 1) {
            store(vector, load(column));
          } else {
            UNROLL for (int lane = 0; lane < LANES; lane++) vector[lane] = column[lane * stride];
          }
        }
      }
    }
  }
}

typedef struct {
  i64 count;
  const Pack *packs;
} Phases;

static void pack_part(const void *arguments, i64 task, i64 worker) {
  (void)worker;
  const Phases *phases = arguments;
  for (const Pack *p = phases->packs; p < phases->packs + phases->count; p++) {
    if (p->input_stride < p->output_stride) {
      pack_by_outputs(*p, task);
    } else {
      pack_by_inputs(*p, task, p == phases->packs);
    }
  }
}

EXPORT void al_train_pack(const Phases *phases, Workspace *workspace) {
  const Pack *first = phases->packs, *end = first + phases->count;
  i64 all_taps = smaller(first->input_stride, first->output_stride);
  int is_regular = first->outputs >= LANES && all_taps <= MOST_PACKED_TAPS;
  for (const Pack *p = first; p < end; p++) {
    char seen[MOST_PACKED_TAPS] = {0};  // the taps of an expanded weight share their offsets
    for (i64 tap = 0; is_regular && tap < p->taps; tap++)
      is_regular = p->tap_offsets[tap] < all_taps && !seen[p->tap_offsets[tap]]++;
  }
  if (!is_regular) {
    for (const Pack *p = first; p < end; p++) al_pack(p, workspace);
    return;
  }
  i64 floats = first->groups * first->outputs * first->inputs * all_taps;
  i64 tasks = first->input_stride < first->output_stride ? units_in(divide_up(first->outputs, LANES))
                                                         : divide_up(first->inputs, INPUTS_AT_ONCE);
  parallel(smaller(workspace->threads, 1 + floats / 16384), first->groups * tasks, pack_part, phases);
}

// For small weights in any other order: out[i] = source[offsets[i]].
typedef struct {
  float *out;
  const float *source;
  const i64 *offsets;
  i64 count;
} Picking;

EXPORT void al_train_pick(const Picking *p, Workspace *workspace) {
  (void)workspace;
  for (i64 i = 0; i < p->count; i++) p->out[i] = p->source[p->offsets[i]];
}

EXPORT_SIZE(Phases);
EXPORT_SIZE(Picking);

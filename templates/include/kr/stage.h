/* How the walker (templates/cpu/walker.c.j2) calls a stage of an array formula on the CPU.
 *
 * A stage's kernel takes a kr_tile for its arguments, and returns its number of lanes. Kernel packs
 * hold stages, so this never changes. */
#ifndef KR_STAGE_H
#define KR_STAGE_H

#include "kr/abi.h"

/* The status of a launch in which an index was out of range. */
enum { KR_OUT_OF_BOUNDS = -2 };

/* `operands` has the inputs, and then the outputs, which overlap no input. If `width` is below the
 * number of lanes, each row that is not one repeated value has room for a whole vector.
 *
 * A reduced output is combined with what is already there: element by element if its mask is -1, and
 * the whole row into one element if it is 0. */
typedef struct {
    const kr_rows *operands;
    kr_i64 height, width;
    const kr_scalar *scalars;
    /* Memory that a later tile will read. The stage prefetches `ahead_step` bytes of it an element, in
     * rows that are `ahead_stride` bytes apart. */
    const char *ahead;
    kr_i64 ahead_step, ahead_stride;
    /* The operands of each of the stage's sets of channels interleave, and only the first of a set is given.
     * The width is then at least the number of lanes. */
    int interleaves;
    /* The stage may write its stored outputs past the cache. The caller fences. */
    int past_cache;
} kr_tile;

static inline __attribute__((unused)) const char *kr_prefetch(const char *from, kr_i64 bytes) {
    kr_i64 done = 0;
    do __builtin_prefetch(from + done, 0, 2);
    while ((done += 64) < bytes);
    return from + bytes;
}

#endif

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
} kr_tile;

#endif

/* Cuts a space into two-dimensional tiles and hands each to a kernel's vector loop.
 *
 * The loop reads rows that are contiguous or constant. Any other operand is staged: copied, one
 * tile at a time, through a buffer that stays in the first-level cache. */
#ifndef KR_TILING_H
#define KR_TILING_H

#include "kr/abi.h"

#define KR_STAGED_ELEMENTS 4096 /* the most that a staged tile holds */
#define KR_STAGED_BYTES 49152   /* for all operands together */
#define KR_SLACK 128            /* bytes after each operand's buffer */

typedef struct {
    const kr_loop *loop;
    const kr_space *space;
    const kr_operand *const *operands;
    const void *arguments;
    int count;    /* operands */
    int summing;  /* the last output is summed, so its terms stay in their buffer */
    int folds;    /* the loop adds up those terms as it goes, so a tile may outgrow the buffer */
    int threads;
    int past_cache; /* the output is too large to be worth caching */
    int row_axis; /* columns are axis 0 */
    int flat;     /* a tile's rows are joined into one, because they are too short to run well */
    kr_i64 capacity, height, width;
    kr_i64 tiles[KR_MAX_RANK]; /* along each axis */
} kr_tiling;

/* One thread's buffers. A broadcast input is often the same in the next tile, and is kept. */
typedef struct {
    _Alignas(64) char memory[KR_STAGED_BYTES + KR_MAX_OPERANDS * KR_SLACK];
    char *buffer[KR_MAX_OPERANDS];
    struct {
        const char *data;
        kr_i64 height, width;
    } held[KR_MAX_OPERANDS];
} kr_stage;

typedef struct {
    kr_i64 start[KR_MAX_RANK], height, width;
} kr_tile;

#define KR_ALL_AXES (~(kr_u64)0)

/* Both take a set of axes as bits. kr_locate moves the tile along those axes alone. */
kr_i64 kr_count_tiles(const kr_tiling *tiling, kr_u64 axes);
void kr_locate(const kr_tiling *tiling, kr_u64 axes, kr_i64 index, kr_tile *tile);

static inline int kr_folds(const kr_tiling *t, const kr_tile *tile) { return t->folds && tile->width >= t->loop->lanes; }

char *kr_address(const kr_tiling *tiling, int operand, const kr_tile *tile);
void kr_open_stage(const kr_tiling *tiling, kr_stage *stage);
void kr_run_tile(const kr_tiling *tiling, kr_stage *stage, const kr_tile *tile);

int kr_run_sum(const kr_tiling *tiling);
int kr_run(const kr_loop *loop, const kr_space *space, const kr_operand *const *operands, const void *arguments,
           const kr_context *context);

#endif

/* Runs a kernel whose last output is summed over the axes where its stride is 0.
 *
 * A cell is the block of that output under one tile. Its terms come from all the tiles along the
 * summed axes, taken in order. When cells are too few to share among threads, each one's tiles are
 * dealt into parts. The parts follow from the shape alone, so any thread count gives the same bits.
 *
 * A task is one part of a bundle of cells. Where cells take turns in memory, as a batch's channels do,
 * a bundle has several, so that the task reads and writes straight ahead. */
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "tiling.h"

#define ENOUGH_TASKS 64
#define TILES_PER_PART 8
#define MOST_PARTIALS (1 << 18) /* for the sake of bundles */
#define TILES_PER_CHECK 64 /* a part can be too long to wait for */

typedef struct {
    const kr_tiling *tiling;
    const kr_operand *output;
    int keeps_rows, keeps_columns;
    kr_u64 kept_axes;
    kr_i64 cells, tiles_per_cell, parts, bundle;
    kr_i64 turn;      /* how many of a cell's tiles lie together in memory */
    kr_i64 room;      /* totals in a cell, with slack */
    double *partials; /* [cell][part][room], when there is more than one part */
} sum;

static kr_i64 least(kr_i64 a, kr_i64 b) { return a < b ? a : b; }

static void add_terms(const sum *s, const kr_tile *tile, const void *terms, double *totals) {
    const kr_loop *loop = s->tiling->loop;
    const int alike = s->keeps_rows == s->keeps_columns;
    kr_i64 height = tile->height, width = tile->width;
    if (kr_folds(s->tiling, tile) && s->keeps_columns) height = 1;
    else if (kr_folds(s->tiling, tile)) width = loop->lanes;
    (s->keeps_columns ? loop->sum_columns : loop->sum_rows)(terms, alike ? 1 : height, alike ? height * width : width, totals);
}

static void store_cell(const sum *s, const kr_tile *tile, const double *totals) {
    const kr_tiling *t = s->tiling;
    const kr_i64 row_stride = s->output->stride[t->row_axis], height = s->keeps_rows ? tile->height : 1;
    char *to = kr_address(t, t->count - 1, tile);
    if (!s->keeps_columns) t->loop->store_totals(totals, height, to, row_stride);
    for (kr_i64 row = 0; s->keeps_columns && row < height; row++)
        t->loop->store_totals(totals + row * tile->width, tile->width, to + row * row_stride, s->output->stride[0]);
}

static void sum_parts(const void *state, kr_i64 begin, kr_i64 end) {
    const sum *s = state;
    const kr_tiling *t = s->tiling;
    _Alignas(64) double own[KR_STAGED_ELEMENTS + KR_MAX_LANES];
    kr_stage stage;
    kr_tile tile;
    kr_open_stage(t, &stage);
    /* The slack is read, and leftovers there could be slow subnormals. */
    memset(stage.buffer[t->count - 1], 0, t->capacity * t->loop->size[t->count - 1] + KR_SLACK);
    for (kr_i64 task = begin, done = 0; task < end; task++) {
        const kr_i64 part = task % s->parts, stop = s->tiles_per_cell * (part + 1) / s->parts;
        const kr_i64 start = s->tiles_per_cell * part / s->parts, first_cell = task / s->parts * s->bundle;
        for (kr_i64 first = start, next; first < stop; first = next) {
            next = least(stop, (first / s->turn + 1) * s->turn);
            for (kr_i64 cell = first_cell; cell < least(s->cells, first_cell + s->bundle); cell++) {
                double *totals = s->partials ? s->partials + (part * s->cells + cell) * s->room : own;
                if (first == start) memset(totals, 0, s->room * sizeof *totals);
                kr_locate(t, s->kept_axes, cell, &tile);
                for (kr_i64 index = first; index < next; index++) {
                    if (++done % TILES_PER_CHECK == 0 && kr_should_stop()) return;
                    kr_locate(t, ~s->kept_axes, index, &tile);
                    kr_run_tile(t, &stage, &tile);
                    add_terms(s, &tile, stage.buffer[t->count - 1], totals);
                }
            }
        }
        if (!s->partials) store_cell(s, &tile, own);
    }
}

static void join_parts(const sum *s, kr_i64 cell) {
    double *totals = s->partials + cell * s->room;
    for (kr_i64 part = 1; part < s->parts; part++)
        for (kr_i64 i = 0; i < s->room; i++) totals[i] += totals[part * s->cells * s->room + i];
    kr_tile tile;
    kr_locate(s->tiling, s->kept_axes, cell, &tile);
    kr_locate(s->tiling, ~s->kept_axes, 0, &tile);
    store_cell(s, &tile, totals);
}

static void deal(sum *s) {
    const kr_tiling *t = s->tiling;
    s->turn = 1;
    for (int axis = 0; axis < t->space->rank && !(s->kept_axes >> axis & 1 && t->tiles[axis] > 1); axis++) s->turn *= t->tiles[axis];
    const int take_turns = s->turn < s->tiles_per_cell && !t->flat; /* a flat cell keeps its staged inputs */
    /* Folded tiles are large, so one is enough unless it has many totals. */
    const kr_i64 per_part = t->folds && 32 * s->room <= t->height * t->width ? 1 : TILES_PER_PART;
    for (s->parts = 1; 2 * s->parts * per_part <= s->tiles_per_cell; s->parts *= 2) {
        const int bundles = take_turns && s->parts < ENOUGH_TASKS && 2 * s->parts * s->cells * s->room <= MOST_PARTIALS;
        if (!bundles && s->cells * s->parts >= ENOUGH_TASKS) break;
    }
    s->bundle = take_turns && s->parts > 1 ? (s->cells * s->parts - 1) / ENOUGH_TASKS + 1 : 1;
}

int kr_run_sum(const kr_tiling *t) {
    sum s = {.tiling = t, .output = t->operands[t->count - 1]};
    for (int axis = 0; axis < t->space->rank; axis++) s.kept_axes |= (kr_u64)(s.output->stride[axis] != 0) << axis;
    s.keeps_columns = s.kept_axes & 1;
    s.keeps_rows = s.kept_axes >> t->row_axis & 1;
    s.room = (s.keeps_rows ? t->height : 1) * (s.keeps_columns ? t->width : 1) + t->loop->lanes;
    s.tiles_per_cell = kr_count_tiles(t, ~s.kept_axes);
    s.cells = kr_count_tiles(t, s.kept_axes);
    deal(&s);
    if (s.parts > 1 && !(s.partials = malloc(s.cells * s.parts * s.room * sizeof(double)))) return KR_NO_MEMORY;

    kr_parallel(sum_parts, &s, ((s.cells - 1) / s.bundle + 1) * s.parts, t->threads);
    for (kr_i64 cell = 0; s.partials && cell < s.cells; cell++) join_parts(&s, cell);
    free(s.partials);
    return KR_OK;
}

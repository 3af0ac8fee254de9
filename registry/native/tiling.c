#include "tiling.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "copy.h"
#include "pool.h"

/* Vector instructions that repay a thread's share of the hand-over: a few microseconds. */
#define WORK_PER_THREAD 16384
/* The most that a tile holds when nothing is staged. A rare lane slows the rest of its row. */
#define DIRECT_ELEMENTS 16384
/* The most terms of a column that are added one after another in their own type. */
#define FOLDED_ROWS 64
/* The most that a tile holds for a cheap loop on one thread, which cannot be interrupted within its tile. */
#define CHEAP_ELEMENTS (1 << 25)

static kr_i64 least(kr_i64 a, kr_i64 b) { return a < b ? a : b; }
static kr_i64 most(kr_i64 a, kr_i64 b) { return a > b ? a : b; }

static int is_input(const kr_tiling *t, int k) { return k < t->loop->inputs; }

/* Whether the operand's values go no further than the stage. */
static int stays_staged(const kr_tiling *t, int k) { return !t->operands[k]->data || (t->summing && k == t->count - 1); }

static int is_direct(const kr_tiling *t, int k) {
    const kr_i64 stride = t->operands[k]->stride[0];
    return !stays_staged(t, k) && (stride == t->loop->size[k] || (!stride && is_input(t, k)));
}

static int rows_join(const kr_tiling *t, int k, kr_i64 width) {
    return t->operands[k]->stride[t->row_axis] == t->operands[k]->stride[0] * width;
}

kr_i64 kr_count_tiles(const kr_tiling *t, kr_u64 axes) {
    kr_i64 count = 1;
    for (int axis = 0; axis < t->space->rank; axis++)
        if (axes >> axis & 1) count *= t->tiles[axis];
    return count;
}

void kr_locate(const kr_tiling *t, kr_u64 axes, kr_i64 index, kr_tile *tile) {
    for (int axis = 0; axis < t->space->rank; axis++) {
        if (!(axes >> axis & 1)) continue;
        kr_i64 position = 0;
        if (t->tiles[axis] > 1) position = index % t->tiles[axis], index /= t->tiles[axis];
        if (axis == 0) tile->width = least(t->width, t->space->shape[0] - (position *= t->width));
        if (axis == t->row_axis) tile->height = least(t->height, t->space->shape[axis] - (position *= t->height));
        tile->start[axis] = position;
    }
}

char *kr_address(const kr_tiling *t, int k, const kr_tile *tile) {
    char *data = t->operands[k]->data;
    for (int axis = 0; data && axis < t->space->rank; axis++) data += tile->start[axis] * t->operands[k]->stride[axis];
    return data;
}

void kr_open_stage(const kr_tiling *t, kr_stage *stage) {
    char *next = stage->memory;
    for (int k = 0; k < t->count; k++) {
        stage->buffer[k] = next;
        stage->held[k].data = NULL;
        next += t->capacity * t->loop->size[k] + KR_SLACK;
    }
}

/* Runs a long row in two parts, so that the second stores whole cache lines. */
static void run_rows(const kr_tiling *t, kr_rows *rows, kr_i64 height, kr_i64 width) {
    const kr_loop *loop = t->loop;
    int past_cache = 0;
    if (height == 1 && !t->folds && width >= 64 * loop->lanes) {
        const int size = loop->size[loop->inputs];
        const kr_i64 offset = (-(uintptr_t)rows[loop->inputs].data & (loop->lanes * size - 1)) >> __builtin_ctz(size);
        if (offset) {
            const kr_i64 head = offset + loop->lanes;
            loop->tile(rows, 1, head, t->arguments, 0);
            for (int k = 0; k < t->count; k++) rows[k].data += head * loop->size[k] & rows[k].mask;
            width -= head;
        }
        past_cache = t->past_cache;
    }
    if (height > 1 && t->past_cache)
        past_cache = !(((uintptr_t)rows[loop->inputs].data | rows[loop->inputs].row_stride) & 63);
    loop->tile(rows, height, width, t->arguments, past_cache);
}

void kr_run_tile(const kr_tiling *t, kr_stage *stage, const kr_tile *tile) {
    const kr_loop *loop = t->loop;
    const kr_i64 height = tile->height, width = tile->width, elements = height * width;
    const kr_i64 padding = most(loop->lanes - elements, 0);
    const int flat = t->flat || width < loop->lanes;
    kr_rows rows[KR_MAX_OPERANDS];
    kr_view views[KR_MAX_OPERANDS];
    kr_u64 to_scatter = 0;

    for (int k = 0; k < t->count; k++) {
        const kr_i64 *stride = t->operands[k]->stride;
        const int size = loop->size[k];
        views[k] = (kr_view){kr_address(t, k, tile), stride[t->row_axis], stride[0]};
        if (is_direct(t, k) && (!flat || height == 1 || rows_join(t, k, width)) && !(padding && stride[0])) {
            rows[k] = (kr_rows){views[k].data, views[k].row_stride, stride[0] ? -1 : 0};
            continue;
        }
        rows[k] = (kr_rows){stage->buffer[k], width * size, -1};
        if (kr_folds(t, tile)) {
            rows[k] = (kr_rows){stage->buffer[k], stride[0] ? 0 : loop->lanes * size, 0};
        } else if (!is_input(t, k)) {
            to_scatter |= (kr_u64)!stays_staged(t, k) << k;
        } else if (stage->held[k].data != views[k].data || stage->held[k].width != width ||
                   stage->held[k].height < height) {
            kr_gather(stage->buffer[k], views[k], height, width, size);
            /* Spare lanes repeat a real element, since a formula may loop or raise on any other. */
            if (padding) kr_gather(stage->buffer[k] + elements * size, (kr_view){views[k].data, 0, 0}, 1, padding, size);
            stage->held[k].data = views[k].data;
            stage->held[k].height = height;
            stage->held[k].width = width;
        }
    }
    run_rows(t, rows, flat ? 1 : height, flat ? elements + padding : width);
    for (int k = loop->inputs; to_scatter >> k; k++)
        if (to_scatter >> k & 1) kr_scatter(views[k], stage->buffer[k], height, width, loop->size[k]);
}

/* The axis along which a transposed operand is closest together, or 0 if there is none. */
static int transposed_axis(const kr_tiling *t) {
    for (int k = 0; k < t->count; k++) {
        if (stays_staged(t, k)) continue;
        const kr_i64 *stride = t->operands[k]->stride;
        int closest = 0;
        for (int axis = 1; axis < t->space->rank; axis++)
            if (stride[axis] && llabs(stride[axis]) < llabs(stride[closest])) closest = axis;
        if (closest) return closest;
    }
    return 0;
}

/* The first axis that makes a tile worth its overhead, else the longest. */
static int roomy_axis(const kr_space *space) {
    int longest = 1;
    for (int axis = 1; axis < space->rank; axis++) {
        if (space->shape[0] * space->shape[axis] >= 128) return axis;
        if (space->shape[axis] > space->shape[longest]) longest = axis;
    }
    return longest;
}

/* Short rows pay for a tail each. Joining them pays for staging, unless the staged tile is kept. */
static int should_flatten(const kr_tiling *t) {
    const kr_i64 width = t->space->shape[0], height = t->space->shape[t->row_axis];
    if (width < t->loop->lanes) return 1;
    if (width >= 16 * t->loop->lanes || width > t->capacity || height == 1) return 0;
    if (t->loop->cost >= 20) return 1;
    for (int k = 0; k < t->count; k++)
        if (is_direct(t, k) && !rows_join(t, k, width) &&
            (t->operands[k]->stride[t->row_axis] || height * width < 4 * t->capacity))
            return 0;
    return 1;
}

/* Whether the loop can add up its terms along the rows, or down columns that are enough to keep it busy. */
static int can_fold(const kr_tiling *t) {
    const kr_i64 *stride = t->operands[t->count - 1]->stride, width = t->space->shape[0];
    for (int k = 0; k < t->count - 1; k++)
        if (!is_direct(t, k)) return 0;
    return stride[0] ? !stride[t->row_axis] && width >= 2 * t->loop->lanes : width >= t->loop->lanes;
}

/* A sum's tiles must depend on the shape alone, or its rounding would follow the thread count. */
static void choose_tiles(kr_tiling *t, kr_i64 elements) {
    const kr_i64 *shape = t->space->shape;
    const int transposed = transposed_axis(t), lanes = t->loop->lanes;
    int bytes = 0, staged = 0;
    for (int k = 0; k < t->count; k++) bytes += t->loop->size[k], staged |= !is_direct(t, k);
    t->capacity = KR_STAGED_ELEMENTS;
    while (t->capacity * bytes > KR_STAGED_BYTES) t->capacity /= 2;
    t->row_axis = transposed ? transposed : roomy_axis(t->space);
    t->folds = t->summing && t->loop->folds && !transposed && can_fold(t);
    t->flat = !t->folds && should_flatten(t);
    if (t->flat && !rows_join(t, t->loop->inputs, shape[0])) t->past_cache = 0; /* it will be staged */

    kr_i64 room = t->capacity, min_height = 1;
    if (!staged && !t->flat) room = least(DIRECT_ELEMENTS, most(1024, elements / (2 * t->threads) & ~255));
    if (t->folds) room = DIRECT_ELEMENTS;
    if (transposed) min_height = 32;
    else if (t->summing && t->operands[t->count - 1]->stride[0] && !t->operands[t->count - 1]->stride[t->row_axis])
        min_height = 4; /* a column's terms are widened to double once a tile */
    min_height = least(min_height, shape[t->row_axis]);
    t->width = least(shape[0], most(room / min_height & -lanes, lanes));
    const int folds_columns = t->folds && t->operands[t->count - 1]->stride[0];
    if (folds_columns) t->width = least(t->width, t->capacity);
    t->height = least(shape[t->row_axis], room / t->width);
    if (t->folds) t->height = least(least(t->height, t->capacity / lanes), folds_columns ? FOLDED_ROWS : t->height);
    if (t->height > lanes && t->height < shape[t->row_axis]) t->height &= -lanes;

    for (int axis = 1; axis < t->space->rank; axis++) t->tiles[axis] = shape[axis];
    t->tiles[0] = (shape[0] - 1) / t->width + 1;
    t->tiles[t->row_axis] = (shape[t->row_axis] - 1) / t->height + 1;
}

static void map_tiles(const void *state, kr_i64 begin, kr_i64 end) {
    kr_stage stage;
    kr_tile tile;
    kr_open_stage(state, &stage);
    for (kr_i64 index = begin; index < end; index++) {
        kr_locate(state, KR_ALL_AXES, index, &tile);
        kr_run_tile(state, &stage, &tile);
    }
}

/* Whether the one output goes straight to aligned elements that no input has brought into the cache. */
static int only_overwrites(const kr_tiling *t) {
    const int k = t->loop->inputs;
    const kr_operand *output = t->operands[k];
    if (t->loop->outputs != 1 || !is_direct(t, k)) return 0;
    uintptr_t offsets = (uintptr_t)output->data;
    for (int axis = 0; axis < t->space->rank; axis++) offsets |= output->stride[axis];
    for (int j = 0; j < k; j++)
        if (t->operands[j]->data == output->data) return 0;
    return offsets % t->loop->size[k] == 0;
}

/* A plain call on one thread needs no plan. */
static int ran_as_one_tile(const kr_tiling *t) {
    const kr_i64 *shape = t->space->shape;
    if (t->space->rank > 2 || shape[0] < (shape[1] > 64 ? 16 : 1) * t->loop->lanes) return 0;
    kr_rows rows[KR_MAX_OPERANDS];
    for (int k = 0; k < t->count; k++) {
        const kr_operand *operand = t->operands[k];
        if (!is_direct(t, k)) return 0;
        rows[k] = (kr_rows){operand->data, operand->stride[1], operand->stride[0] ? -1 : 0};
    }
    run_rows(t, rows, shape[1], shape[0]);
    return 1;
}

int kr_run(const kr_loop *loop, const kr_space *space, const kr_operand *const *operands, const void *arguments,
           const kr_context *context) {
    kr_tiling t;
    t.loop = loop, t.space = space, t.operands = operands, t.arguments = arguments;
    t.count = loop->inputs + loop->outputs;
    t.past_cache = t.folds = 0;
    t.summing = loop->sum_rows && loop->total_size != loop->size[t.count - 1];
    kr_i64 elements = 1;
    for (int axis = 0; axis < space->rank; axis++) {
        elements *= space->shape[axis];
        t.summing |= loop->sum_rows && space->shape[axis] > 1 && !operands[t.count - 1]->stride[axis];
    }
    const kr_i64 work = (elements >> __builtin_ctz(loop->lanes)) * (loop->cost + 2 * t.count);
    t.threads = (int)least(kr_threads(), most(work / WORK_PER_THREAD, 1));
    t.past_cache = context->uncached_bytes && elements * loop->size[loop->inputs] >= context->uncached_bytes &&
                   only_overwrites(&t);
    if (t.threads == 1 && elements <= (loop->cost < 16 ? CHEAP_ELEMENTS : DIRECT_ELEMENTS) && ran_as_one_tile(&t)) return KR_OK;
    choose_tiles(&t, elements);
    if (t.summing) return kr_run_sum(&t);
    kr_parallel(map_tiles, &t, kr_count_tiles(&t, KR_ALL_AXES), t.threads);
    return KR_OK;
}

/* From a transform's arguments to the launches of templates/cuda/{map,sum,copy}.cu.j2.
 *
 * Each writes its template's `job` a word at a time. Kernel packs hold those templates compiled, so
 * a job's layout must never change: a new layout is a schedule with a new name. */
#include "kernel.h"

#include <string.h>

#define LARGE (1 << 16) /* a flat array of this many elements is worth a second launch for its tail */
#define TILE_SIDE 32
#define AXES_WORDS(operands) (1 + 2 * (operands) + KR_MAX_RANK * (2 + (operands)))
#define MOST_WORDS (AXES_WORDS(KR_MAX_OPERANDS) + KR_MAX_OPERANDS + KR_MAX_SCALARS + 16)

static kr_i64 pieces(kr_i64 count, kr_i64 piece) { return (count + piece - 1) / piece; }

/* The second word of a kr_divisor: its multiplier and its shift. */
static kr_i64 reciprocal(kr_i64 divisor) {
    kr_u64 shift = 0;
    while (shift < 31 && (kr_i64)1 << shift < divisor) shift++;
    const kr_u32 multiplier = divisor >> 31 || divisor < 1 ? 0 : (kr_u32)(((((kr_u64)1 << shift) - divisor) << 32) / divisor + 1);
    return (kr_i64)(shift << 32 | multiplier);
}

/* The smallest power of two that covers `count`, up to `limit`. */
static kr_i64 covering(kr_i64 count, kr_i64 limit) {
    kr_i64 size = 1;
    while (size < count && size < limit) size *= 2;
    return size;
}

/* A kr_teams, and into how many parts to deal each result's terms so that the GPU fills. */
typedef struct {
    kr_i64 across, along, side_by_side, parts;
} teams;

/* The scratch memory needs 8 bytes for each part of `totals` values. */
static teams form_teams(kr_i64 results, kr_i64 terms, int adjacent, kr_i64 totals) {
    enum { ENOUGH_BLOCKS = 1024, TERMS_PER_THREAD = 4 };
    const kr_i64 along = covering(terms, KR_BLOCK / (adjacent ? covering(results, KR_WARP) : 1));
    teams made = {KR_BLOCK / along, along, adjacent, 1};
    while (pieces(results, made.across) * made.parts < ENOUGH_BLOCKS && 2 * made.parts * along * TERMS_PER_THREAD <= terms &&
           2 * made.parts * totals * 8 <= KR_SCRATCH_BYTES)
        made.parts *= 2;
    return made;
}

/* A job that starts with a kr_axes<count>. */
typedef struct {
    const kr_space *space;
    const kr_operand *operands;
    int count;
    kr_i64 *rank, *data, *end;
    kr_i64 words[MOST_WORDS];
} job;

static void start(job *work, const kr_kernel *kernel, const void *arguments) {
    const int count = work->count = kernel->operands;
    work->space = arguments, work->operands = (const kr_operand *)(work->space + 1);
    work->rank = work->words, work->data = work->words + 1, work->end = work->words + AXES_WORDS(count);
    *work->rank = 0;
    for (int k = 0; k < count; k++) {
        const kr_operand *each = &work->operands[k];
        work->data[k] = each->data == (const char *)&each->number ? 0 : (kr_i64)each->data;
        work->data[count + k] = each->number.i64;
    }
}

/* Adds an axis of `extent` positions, each `step` along axis `from` of the space. */
static kr_i64 add_axis(job *work, int from, kr_i64 extent, kr_i64 step) {
    kr_i64 *axis = work->data + 2 * work->count + (*work->rank)++ * (2 + work->count);
    axis[0] = extent, axis[1] = reciprocal(extent);
    for (int k = 0; k < work->count; k++) axis[2 + k] = work->operands[k].stride[from] * step;
    return extent;
}

static void put(job *work, kr_i64 word) { *work->end++ = word; }

/* An array may not be empty, so there is one spare. */
static void put_scalars(job *work, const kr_kernel *kernel) {
    memcpy(work->end, work->operands + work->count, kernel->scalars * sizeof(kr_scalar));
    work->end += kernel->scalars;
    put(work, 0);
}

static void launch(kr_call *call, int function, kr_i64 blocks, const kr_i64 *first, const job *work) {
    kr_launch_function(call, function, blocks, KR_BLOCK, first, (work->end - first) * sizeof(kr_i64));
}

static int is_flat(const job *work, const kr_kernel *kernel) {
    const kr_i64 width = work->space->shape[0];
    int flat = work->space->rank == 2 && work->space->shape[1] == 1 && (width >= LARGE || width % kernel->pack == 0);
    for (int k = 0; k < work->count; k++)
        flat &= !work->data[k] || (work->operands[k].stride[0] == kernel->size[k] && work->data[k] % (kernel->pack * kernel->size[k]) == 0);
    return flat;
}

void kr_schedule_map(kr_call *call, const void *arguments) {
    enum { MAP, FLAT };
    const kr_kernel *kernel = call->kernel;
    job work;
    start(&work, kernel, arguments);
    kr_i64 width = work.space->shape[0];
    if (is_flat(&work, kernel)) { /* what is left over, less than a pack, falls to the general function */
        const kr_i64 packs = width / kernel->pack;
        work.end = work.data + 2 * work.count;
        put(&work, packs), put_scalars(&work, kernel);
        launch(call, FLAT, pieces(packs, kernel->in_flight * KR_BLOCK), work.data, &work);
        if (!(width %= kernel->pack)) return;
        for (int k = 0; k < work.count; k++)
            if (work.data[k]) work.data[k] += packs * kernel->pack * kernel->size[k];
        work.end = work.words + AXES_WORDS(work.count);
    }
    kr_i64 packs = add_axis(&work, 0, pieces(width, kernel->pack), 1);
    for (int axis = 1; axis < work.space->rank; axis++)
        if (work.space->shape[axis] > 1) packs *= add_axis(&work, axis, work.space->shape[axis], 1);
    put(&work, width), put(&work, packs), put_scalars(&work, kernel);
    launch(call, MAP, pieces(packs, KR_BLOCK), work.words, &work);
}

void kr_schedule_sum(kr_call *call, const void *arguments) {
    enum { SUM, JOIN };
    const kr_kernel *kernel = call->kernel;
    job work;
    start(&work, kernel, arguments);
    const kr_i64 *shape = work.space->shape, *kept = work.operands[work.count - 1].stride;
    const int keeps_columns = kept[0] != 0;
    kr_i64 cells = 1, terms = 1, kept_axes = 0;
    for (int summed = 0; summed < 2; summed++) {
        kept_axes = *work.rank;
        for (int axis = 0; axis < work.space->rank; axis++) {
            if ((kept[axis] == 0) != summed || (axis && shape[axis] == 1)) continue;
            const kr_i64 step = axis ? 1 : kernel->pack;
            *(summed ? &terms : &cells) *= add_axis(&work, axis, pieces(shape[axis], step), step);
        }
    }
    const kr_i64 totals = cells * (keeps_columns ? kernel->pack : 1);
    const teams formed = form_teams(cells, terms, keeps_columns, totals);
    for (int k = 0; k < work.count; k++) put(&work, work.operands[k].stride[0]);
    put(&work, formed.across), put(&work, formed.along), put(&work, formed.side_by_side), put(&work, formed.parts);
    put(&work, kept_axes), put(&work, keeps_columns), put(&work, shape[0]), put(&work, cells), put(&work, terms);
    put_scalars(&work, kernel);
    launch(call, SUM, pieces(cells, formed.across) * formed.parts, work.words, &work);
    if (formed.parts > 1) launch(call, JOIN, pieces(totals * KR_WARP, KR_BLOCK), work.words, &work);
}

void kr_schedule_copy(kr_call *call, const void *arguments) {
    enum { ROWS, TILES };
    job work;
    start(&work, call->kernel, arguments);
    const kr_i64 *shape = work.space->shape;
    int crossing = 0; /* the axis along which the source is contiguous, if the copy is a transpose */
    for (int axis = 1; axis < work.space->rank; axis++)
        if (work.operands[0].stride[axis] == call->kernel->size[0] && shape[axis] >= 8 && shape[0] >= 8) crossing = axis;
    const kr_i64 step = crossing ? TILE_SIDE : call->kernel->pack;
    kr_i64 items = add_axis(&work, 0, pieces(shape[0], step), step);
    if (crossing) items *= add_axis(&work, crossing, pieces(shape[crossing], TILE_SIDE), TILE_SIDE);
    for (int axis = 1; axis < work.space->rank; axis++)
        if (axis != crossing && shape[axis] > 1) items *= add_axis(&work, axis, shape[axis], 1);
    put(&work, shape[0]), put(&work, shape[crossing]), put(&work, items);
    for (int k = 0; k < 2; k++) put(&work, work.operands[k].stride[0]);
    for (int k = 0; k < 2; k++) put(&work, work.operands[k].stride[crossing]);
    launch(call, crossing ? TILES : ROWS, crossing ? items : pieces(items, KR_BLOCK), work.words, &work);
}

/* cuda_divisor(n) -> the words of a kr_divisor */
static PyObject *cuda_divisor(PyObject *module, PyObject *number) {
    const long long divisor = PyLong_AsLongLong(number);
    return PyErr_Occurred() ? NULL : Py_BuildValue("LL", divisor, (long long)reciprocal(divisor));
}

/* cuda_teams(results, terms, adjacent, totals) -> the words of a kr_teams */
static PyObject *cuda_teams(PyObject *module, PyObject *args) {
    long long results, terms, totals;
    int adjacent;
    if (!PyArg_ParseTuple(args, "LLpL", &results, &terms, &adjacent, &totals)) return NULL;
    const teams formed = form_teams(results, terms, adjacent, totals);
    return Py_BuildValue("llll", formed.across, formed.along, formed.side_by_side, formed.parts);
}

PyMethodDef kr_grid_functions[] = {
    {"cuda_divisor", cuda_divisor, METH_O, NULL},
    {"cuda_teams", cuda_teams, METH_VARARGS, NULL},
    {NULL},
};

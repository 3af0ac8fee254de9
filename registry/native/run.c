/* Runs a formula's frame or a launch plan, with the GIL released and signals watched as its length needs. */
#include "plan.h"

#include <string.h>

#include "interrupt.h"
#include "pool.h"
#include "tiling.h"

#define TINY_ELEMENTS 512
#define BRIEF_ELEMENTS 65536
#define BRIEF_NANOSECONDS 50000
#define BRIEF_STEPS_PER_CHECK 32
/* With its input, such an output fills the most cache that a core can count on. The system's own figure
 * is of no use: it may be that of a whole socket, which others share. */
#define UNCACHED_BYTES (16 << 20)

static int loop_should_stop(void) {
    kr_watch *const watch = kr_current_watch;
    if (watch && !watch->has_looped) watch->has_looped = 1;
    return kr_should_stop();
}

static int was_brief(const kr_watch *watch, kr_i64 start) {
    return !watch->stopped && !watch->has_looped && kr_now() - start < BRIEF_NANOSECONDS;
}

static kr_context cpu_context(int watched) {
    return (kr_context){.run = kr_run,
                        .uncached_bytes = UNCACHED_BYTES,
                        .parallel = watched ? kr_parallel_or_leave : kr_parallel,
                        .parallel_with_scratch = watched ? kr_parallel_with_scratch_or_leave : kr_parallel_with_scratch,
                        .threads = kr_threads(),
                        .should_stop = loop_should_stop};
}

int kr_check_status(int status, PyObject *symbol) {
    if (status == KR_OK || status == KR_DECLINED) return status;
    PyObject *error = PyObject_CallFunction(kr_status_error, "Oi", symbol, status);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return -1;
}

/* `*symbol` is read after the run, for the error's message. */
static inline int run_on_cpu(kr_entry entry, PyObject *const *symbol, const void *arguments, enum kr_length length) {
    const kr_context context = cpu_context(length == KR_LONG);
    int status, raised = 0;
    if (length == KR_LONG) {
        status = kr_run_watched(entry, arguments, &context, &raised);
    } else {
        PyThreadState *thread = length == KR_TINY ? NULL : PyEval_SaveThread();
        status = entry(arguments, &context);
        if (thread) PyEval_RestoreThread(thread);
    }
    return raised ? -1 : kr_check_status(status, *symbol);
}

static int launch_on(PyObject *device, kr_entry entry, const void *arguments, PyObject *symbol) {
    return ((kr_device *)device)->place->launch((kr_device *)device, entry, arguments, symbol);
}

enum kr_length kr_length_of(const kr_launcher *launcher, const kr_frame *frame) {
    if (launcher->loops) return KR_LONG;
    return frame->elements < TINY_ELEMENTS ? KR_TINY : frame->elements < BRIEF_ELEMENTS ? KR_BRIEF : KR_LONG;
}

int kr_launch(const kr_launcher *launcher, const kr_frame *frame, PyObject *device) {
    if (!frame->elements) return 0;
    if (device) return launch_on(device, launcher->entry, &frame->space, launcher->symbol);
    return run_on_cpu(launcher->entry, &launcher->symbol, &frame->space, kr_length_of(launcher, frame));
}

/* One run of a plan, and the symbol of the step that it has reached. */
typedef struct {
    kr_plan *plan;
    const kr_i64 *slots;
    PyObject *symbol;
} progress;

/* A copy of the step's struct for this run, because other threads may be running the same plan. */
static const kr_i64 *relocated(const kr_step *step, const kr_i64 *slots, kr_i64 *words) {
    memcpy(words, step->arguments, step->words * sizeof *words);
    for (const kr_patch *each = step->patches; each < step->patches + step->patch_count; each++)
        words[each->word] = slots[each->slot] + each->offset;
    kr_keep_numbers_inside(step, words);
    return words;
}

static int run_step(progress *run, const kr_step *step, const kr_context *context) {
    run->symbol = step->symbol;
    if (!step->patch_count) return step->entry(step->arguments, context);
    kr_i64 words[step->words];
    return step->entry(relocated(step, run->slots, words), context);
}

static int enter_unwatched(const void *state, const kr_context *context) {
    progress *run = (progress *)state;
    int status = KR_OK;
    for (Py_ssize_t k = 0; k < run->plan->count && !status; k++) status = run_step(run, &run->plan->steps[k], context);
    return status;
}

/* Also times the plan and each of its steps, to find those that need no watching. */
static int enter_watched(const void *state, const kr_context *context) {
    progress *run = (progress *)state;
    kr_watch *const watch = kr_current_watch;
    const kr_context plain = cpu_context(0);
    const kr_i64 start = kr_now();
    int status = KR_OK;
    for (Py_ssize_t k = 0; k < run->plan->count && !status && !watch->stopped; k++) {
        kr_step *step = &run->plan->steps[k];
        const int is_long = step->length == KR_LONG;
        if (is_long) {
            const kr_i64 step_start = k ? kr_now() : start;
            status = run_step(run, step, context);
            if (!status && was_brief(watch, step_start)) step->length = KR_BRIEF;
        } else {
            kr_current_watch = NULL;
            status = run_step(run, step, &plain);
            kr_current_watch = watch;
        }
        if (k + 1 < run->plan->count && (is_long || k % BRIEF_STEPS_PER_CHECK == 0)) kr_should_stop();
    }
    if (!status && was_brief(watch, start)) run->plan->length = KR_BRIEF;
    return status;
}

static int run_on_device(const kr_plan *plan, const kr_i64 *slots, kr_device *device) {
    for (Py_ssize_t k = 0; plan->claims && k < PyTuple_Size(plan->claims); k++) {
        PyObject *claim = PyTuple_GetItem(plan->claims, k);
        if (device->place->claim(device, PyTuple_GetItem(claim, 0), PyTuple_GetItem(claim, 1) == Py_True) < 0) return -1;
    }
    for (const kr_step *step = plan->steps; step < plan->steps + plan->count; step++) {
        kr_i64 words[step->patch_count ? step->words : 1];
        const kr_i64 *arguments = step->patch_count ? relocated(step, slots, words) : step->arguments;
        if (launch_on((PyObject *)device, step->entry, arguments, step->symbol) < 0) return -1;
    }
    return 0;
}

int kr_run_plan(kr_plan *plan, const kr_i64 *slots, PyObject *device) {
    const kr_step *first = plan->steps;
    if (plan->device) return run_on_device(plan, slots, (kr_device *)(device ? device : plan->device));
    if (!plan->count) return 0;
    const enum kr_length length = plan->length;
    if (length != KR_LONG && plan->count == 1 && !slots)
        return run_on_cpu(first->entry, &first->symbol, first->arguments, length);
    progress run = {plan, slots, plan->symbol};
    return run_on_cpu(length == KR_LONG ? enter_watched : enter_unwatched, &run.symbol, &run, length);
}

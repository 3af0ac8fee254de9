#include "stable_abi.h"

#include "interrupt.h"

#include <setjmp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "float_mode.h"
#include "pool.h"

typedef struct {
    kr_watch watch;
    PyThreadState *thread;
    sigjmp_buf way_out;
    int in_job;
    int has_polled;
    kr_float_mode pythons_mode; /* once it has polled: a handler may change it, though not for this run */
} run;

static int run_handlers(kr_watch *watch) {
    /* Only the main thread has handlers, and another may be ended for asking for the GIL at exit. */
    if (syscall(SYS_gettid) != getpid()) return 0;
    run *own = (run *)watch;
    kr_float_mode kernels_mode;
    kr_get_float_mode(&kernels_mode);
    if (own->has_polled) kr_set_float_mode(&own->pythons_mode);
    kr_current_watch = NULL; /* a handler's kernels are runs of their own */
    PyEval_RestoreThread(own->thread);
    const int raised = PyErr_CheckSignals() < 0;
    PyEval_SaveThread();
    kr_current_watch = watch;
    own->has_polled = 1;
    kr_get_float_mode(&own->pythons_mode);
    kr_set_float_mode(&kernels_mode);
    return raised;
}

static int run_until_left(run *own, kr_entry body, const void *arguments, const kr_context *context) {
    if (sigsetjmp(own->way_out, 0)) return KR_OK;
    return body(arguments, context);
}

int kr_run_watched(kr_entry body, const void *arguments, const kr_context *context, int *raised) {
    run own;
    own.watch = (kr_watch){.poll = run_handlers, .owner = pthread_self()};
    own.in_job = own.has_polled = 0;
    own.thread = PyEval_SaveThread();
    kr_current_watch = &own.watch;
    const int status = run_until_left(&own, body, arguments, context);
    kr_current_watch = NULL;
    if (own.has_polled) kr_set_float_mode(&own.pythons_mode);
    PyEval_RestoreThread(own.thread);
    *raised = own.watch.stopped;
    return status;
}

/* A job that a task starts runs unwatched, since nothing may jump out of a task. */
static run *begin_job(int *nested) {
    run *own = (run *)kr_current_watch;
    if ((*nested = !own || own->in_job)) kr_current_watch = NULL;
    else own->in_job = 1;
    return own;
}

static void end_job(run *own, int nested) {
    if (nested) {
        kr_current_watch = (kr_watch *)own;
        return;
    }
    own->in_job = 0;
    if (own->watch.stopped) siglongjmp(own->way_out, 1);
}

void kr_parallel_or_leave(kr_task task, const void *state, kr_i64 count, int threads) {
    int nested;
    run *own = begin_job(&nested);
    kr_parallel(task, state, count, threads);
    end_job(own, nested);
}

int kr_parallel_with_scratch_or_leave(kr_scratch_task task, const void *state, kr_i64 count, int threads, kr_i64 bytes) {
    int nested;
    run *own = begin_job(&nested);
    const int status = kr_parallel_with_scratch(task, state, count, threads, bytes);
    end_job(own, nested);
    return status;
}

/* Runs kernels without the GIL, and lets Python's signal handlers run during the long ones. */
#ifndef KR_INTERRUPT_H
#define KR_INTERRUPT_H

#include "kr/abi.h"

/* Returns what `body` returns. If a handler raises, the work is left unfinished, the exception is set,
 * and `*raised` is 1. */
int kr_run_watched(kr_entry body, const void *arguments, const kr_context *context, int *raised);

/* The pool as watched kernels get it. These return only when the whole range is covered: after an exception
 * they jump out of the kernel, whose later steps might take unwritten memory for indices. */
void kr_parallel_or_leave(kr_task task, const void *state, kr_i64 count, int threads);
int kr_parallel_with_scratch_or_leave(kr_scratch_task task, const void *state, kr_i64 count, int threads, kr_i64 bytes);

#endif

/* The thread pool. */
#ifndef KR_POOL_H
#define KR_POOL_H

#include "kr/abi.h"

#define KR_MAX_THREADS 1024

void kr_set_threads(int count);
int kr_threads(void);

/* Covers [0, count) with calls of `task`, on at most `threads` threads including the caller's.
 * A caller that finds the pool busy does all the work itself. */
void kr_parallel(kr_task task, const void *state, kr_i64 count, int threads);
int kr_parallel_with_scratch(kr_scratch_task task, const void *state, kr_i64 count, int threads, kr_i64 bytes);

#endif

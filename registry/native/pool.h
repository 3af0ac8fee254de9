/* The thread pool. */
#ifndef KR_POOL_H
#define KR_POOL_H

#include <pthread.h>

#include "kr/abi.h"

#define KR_MAX_THREADS 1024

void kr_set_threads(int count);
int kr_threads(void);
kr_i64 kr_now(void); /* in nanoseconds */

/* A way to stop long work early. Its owner's thread calls `poll` about ten times a second. */
typedef struct kr_watch {
    int (*poll)(struct kr_watch *); /* returns whether to stop */
    pthread_t owner;
    kr_i64 due; /* the time of the next poll; 0 until the clock is first read */
    _Atomic int stopped;
    _Atomic int has_looped; /* a kernel has asked whether to stop, so its time depends on its data */
} kr_watch;

/* The watch over this thread's work, or null. Workers take their caller's. */
extern _Thread_local kr_watch *kr_current_watch;

/* Whether that work should stop. It costs a few nanoseconds unless a poll is due. */
int kr_should_stop(void);

/* The entry points of an OpenMP runtime, whose threads would otherwise spin on the cores that ours need. */
typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*max_threads)(void), (*thread_number)(void);
} kr_team;

/* While this is set, this thread's work runs on that runtime's threads, and on no more than it allows. */
extern _Thread_local const kr_team *kr_current_team;

/* Covers [0, count) with calls of `task`, on at most `threads` threads including the caller's, all in
 * the caller's floating-point mode. A caller that finds the pool busy does all the work itself.
 * If the current watch stops, so does this, and a part of the range is left out. */
void kr_parallel(kr_task task, const void *state, kr_i64 count, int threads);
int kr_parallel_with_scratch(kr_scratch_task task, const void *state, kr_i64 count, int threads, kr_i64 bytes);

#endif

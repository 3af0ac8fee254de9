/* Workers start on first need, spin briefly between jobs and then sleep. A forked child has none
 * of its parent's threads, so it starts its own. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define SPIN_NANOSECONDS 200000 /* long enough to span the Python between two calls */
#define PIECES_PER_THREAD 8

enum { IDLE, ASLEEP, CALLED, BUSY };

/* A thread takes pieces from its own share first, so that repeated calls find their data in its
 * cache, and then from the others' shares. Seat 0 is the caller's. */
typedef struct {
    _Alignas(64) atomic_int state;
    sem_t bell;
    _Alignas(64) _Atomic kr_i64 next;
    kr_i64 end;
} seat;

static seat seats[KR_MAX_THREADS];
static atomic_int limit = 1;
static atomic_flag taken = ATOMIC_FLAG_INIT;
static atomic_int callers_core = -1;
static int seated = 1;
static struct {
    kr_task task;
    const void *state;
    kr_i64 piece;
    int threads;
} job;

void kr_set_threads(int count) { limit = count; }
int kr_threads(void) { return limit; }

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static kr_i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void work(int own) {
    for (int k = 0; k < job.threads; k++) {
        seat *share = &seats[(own + k) % job.threads];
        while (share->next < share->end) {
            const kr_i64 begin = atomic_fetch_add(&share->next, job.piece), end = begin + job.piece;
            if (begin < share->end) job.task(job.state, begin, end < share->end ? end : share->end);
        }
    }
}

static int change(seat *worker, int from, int to) { return atomic_compare_exchange_strong(&worker->state, &from, to); }

/* Linux often wakes a thread on its waker's core, and takes milliseconds to part them. */
static void leave_callers_core(void) {
    const int core = sched_getcpu();
    cpu_set_t allowed, elsewhere;
    if (core != callers_core || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < limit) return;
    elsewhere = allowed;
    CPU_CLR(core, &elsewhere);
    if (!sched_setaffinity(0, sizeof elsewhere, &elsewhere)) sched_setaffinity(0, sizeof allowed, &allowed);
}

static void *serve(void *argument) {
    seat *own = argument;
    for (;;) {
        const kr_i64 bedtime = now() + SPIN_NANOSECONDS;
        for (unsigned spins = 1; own->state != CALLED; spins++) {
            relax();
            if (spins % 64) continue;
            sched_yield(); /* in case the caller shares this core */
            if (now() > bedtime && change(own, IDLE, ASLEEP)) {
                while (sem_wait(&own->bell)) continue;
                break;
            }
        }
        leave_callers_core();
        if (change(own, CALLED, BUSY)) {
            work((int)(own - seats));
            own->state = IDLE;
        }
    }
    return NULL;
}

/* Returns how many threads there are, which is fewer than `wanted` if the system refuses more. */
static int seat_workers(int wanted) {
    if (seated >= wanted) return wanted;
    sigset_t all, before; /* workers inherit a full mask, so signals go to Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; seated < wanted; seated++) {
        seats[seated].state = IDLE;
        sem_init(&seats[seated].bell, 0, 0);
        if (pthread_create(&thread, NULL, serve, &seats[seated])) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return seated;
}

static void forget_workers(void) {
    seated = 1;
    atomic_flag_clear(&taken);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

void kr_parallel(kr_task task, const void *state, kr_i64 count, int threads) {
    if (threads > count) threads = (int)count;
    if (threads <= 1 || atomic_flag_test_and_set(&taken)) {
        task(state, 0, count);
        return;
    }
    callers_core = sched_getcpu();
    job.task = task;
    job.state = state;
    job.threads = threads = seat_workers(threads);
    job.piece = (count - 1) / (threads * PIECES_PER_THREAD) + 1;
    for (int k = 0; k < threads; k++) {
        seats[k].next = count * k / threads;
        seats[k].end = count * (k + 1) / threads;
    }
    for (int k = 1; k < threads; k++)
        if (atomic_exchange(&seats[k].state, CALLED) == ASLEEP) sem_post(&seats[k].bell);
    work(0);
    for (int k = 1; k < threads; k++) {
        if (change(&seats[k], CALLED, IDLE)) continue; /* it never came, so there is no wait */
        for (unsigned spins = 1; seats[k].state == BUSY; spins++) spins % 1024 ? relax() : (void)sched_yield();
    }
    atomic_flag_clear(&taken);
}

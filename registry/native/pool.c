/* Workers start on first need, spin briefly between jobs and then sleep. A forked child has none
 * of its parent's threads, so it starts its own. */
#define _GNU_SOURCE 1
#include "pool.h"

#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "float_mode.h"
#include "openmp.h"

#define SPIN_NANOSECONDS 200000 /* long enough to span the Python between two calls */
#define PIECES_PER_THREAD 8
#define POLL_NANOSECONDS 100000000 /* a poll may wait 5 ms for the GIL */
#define PIECE_NANOSECONDS 20000000 /* a piece that takes longer is too large to be stopped promptly */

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
    kr_float_mode mode;
    kr_watch *watch;
} job;
static _Thread_local int has_taken_pool;
static int is_forked;
_Thread_local kr_watch *kr_current_watch;
_Thread_local const kr_team *kr_current_team;

void kr_set_threads(int count) { limit = count; }
int kr_threads(void) { return limit; }

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static kr_i64 read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

kr_i64 kr_now(void) { return read_clock(CLOCK_MONOTONIC); }

/* It moves only every few milliseconds, and is several times cheaper to read. */
static kr_i64 last_tick(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

static int has_stopped(kr_watch *watch, kr_i64 time) {
    if (!pthread_equal(watch->owner, pthread_self())) return watch->stopped;
    if (!watch->due) watch->due = time + POLL_NANOSECONDS;
    if (time >= watch->due && !watch->stopped) {
        watch->stopped = watch->poll(watch);
        watch->due = last_tick() + POLL_NANOSECONDS;
    }
    return watch->stopped;
}

int kr_should_stop(void) { return kr_current_watch && has_stopped(kr_current_watch, last_tick()); }

/* How many items a thread takes at a time. Nobody says what an item costs, so under a watch a thread
 * starts with one, and takes more for as long as they are done within a tick. */
typedef struct {
    kr_watch *watch;
    kr_i64 items, most, time;
} pace;

static pace first_pace(kr_watch *watch, kr_i64 most) { return (pace){watch, watch ? 1 : most, most}; }

/* Comes before each piece. Returns 0 if the work should stop instead. */
static int keep_pace(pace *own) {
    if (!own->watch) return 1;
    const kr_i64 time = last_tick(), elapsed = time - own->time;
    if (!elapsed) {
        own->items = own->items > own->most / 16 ? own->most : own->items * 16;
        return 1;
    }
    if (elapsed > PIECE_NANOSECONDS) own->items = (own->items + 3) / 4;
    own->time = time;
    return !has_stopped(own->watch, time);
}

__attribute__((noinline)) static void work_alone(kr_task task, const void *state, kr_i64 count) {
    pace own = first_pace(kr_current_watch, count);
    for (kr_i64 begin = 0; begin < count && keep_pace(&own); begin += own.items)
        task(state, begin, own.items < count - begin ? begin + own.items : count);
}

static void work(int own) {
    pace speed = first_pace(job.watch, job.piece);
    for (int k = 0; k < job.threads; k++) {
        seat *share = &seats[(own + k) % job.threads];
        while (share->next < share->end) {
            if (!keep_pace(&speed)) return;
            const kr_i64 begin = atomic_fetch_add(&share->next, speed.items), end = begin + speed.items;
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
        const kr_i64 bedtime = kr_now() + SPIN_NANOSECONDS;
        for (unsigned spins = 1; own->state != CALLED; spins++) {
            relax();
            if (spins % 64) continue;
            sched_yield(); /* in case the caller shares this core */
            if (kr_now() > bedtime && change(own, IDLE, ASLEEP)) {
                while (sem_wait(&own->bell)) continue;
                break;
            }
        }
        leave_callers_core();
        if (change(own, CALLED, BUSY)) {
            kr_set_float_mode(&job.mode);
            kr_current_watch = job.watch;
            work((int)(own - seats));
            own->state = IDLE;
        }
    }
    return NULL;
}

/* Returns how many threads there are, which is fewer than `wanted` if the system refuses more. */
static int seat_workers(int wanted) {
    if (seated >= wanted) return wanted;
    cpu_set_t cores;
    const int pinned = kr_cores_before_openmp(&cores);
    sigset_t all, before; /* workers inherit a full mask, so signals go to Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; seated < wanted; seated++) {
        seats[seated].state = IDLE;
        sem_init(&seats[seated].bell, 0, 0);
        if (pthread_create(&thread, NULL, serve, &seats[seated])) break;
        if (pinned) pthread_setaffinity_np(thread, sizeof cores, &cores);
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return seated;
}

/* What each thread of an OpenMP team runs. It leaves the thread as it was. */
static void work_in_team(void *team) {
    const int own = ((const kr_team *)team)->thread_number();
    if (own >= job.threads) return;
    kr_watch *const watch = kr_current_watch;
    kr_float_mode mode;
    kr_get_float_mode(&mode);
    kr_set_float_mode(&job.mode);
    kr_current_watch = job.watch;
    work(own);
    kr_current_watch = watch;
    kr_set_float_mode(&mode);
}

static void wait_for_workers(int polls) {
    for (int k = 1; k < job.threads; k++) {
        if (change(&seats[k], CALLED, IDLE)) continue; /* it never came, so there is no wait */
        for (unsigned spins = 1; seats[k].state == BUSY; spins++) {
            relax();
            if (spins % 1024) continue;
            sched_yield();
            if (polls) kr_should_stop();
        }
    }
}

/* A poll may fork in the middle of a job. The child goes on with it, and needs the workers' pieces. */
static void before_fork(void) {
    if (has_taken_pool) wait_for_workers(0);
}

static void forget_workers(void) {
    seated = is_forked = 1;
    if (!has_taken_pool) atomic_flag_clear(&taken);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, NULL, forget_workers); }

__attribute__((noinline)) static void work_together(kr_task task, const void *state, kr_i64 count, int threads) {
    const kr_team *team = kr_current_team;
    if (team && team->max_threads() < threads) threads = team->max_threads();
    if (is_forked) team = NULL; /* OpenMP would wait for the parent's threads */
    if (threads == 1 || atomic_flag_test_and_set(&taken)) return work_alone(task, state, count);
    has_taken_pool = 1;
    callers_core = sched_getcpu();
    job.task = task;
    job.state = state;
    job.watch = kr_current_watch;
    kr_get_float_mode(&job.mode);
    job.threads = threads = team ? threads : seat_workers(threads);
    job.piece = (count - 1) / (threads * PIECES_PER_THREAD) + 1;
    for (int k = 0; k < threads; k++) {
        seats[k].next = count * k / threads;
        seats[k].end = count * (k + 1) / threads;
    }
    if (team) {
        team->parallel(work_in_team, (void *)team, 0, 0); /* a smaller team would end the other threads */
    } else {
        for (int k = 1; k < threads; k++)
            if (atomic_exchange(&seats[k].state, CALLED) == ASLEEP) sem_post(&seats[k].bell);
        work(0);
        wait_for_workers(1);
    }
    has_taken_pool = 0;
    atomic_flag_clear(&taken);
}

void kr_parallel(kr_task task, const void *state, kr_i64 count, int threads) {
    if (count > 1 && threads > 1) work_together(task, state, count, threads < count ? threads : (int)count);
    else if (count > 1 && kr_current_watch) work_alone(task, state, count);
    else task(state, 0, count);
}

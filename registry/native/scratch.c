/* Each thread's scratch memory, which only grows, and is freed when the thread ends. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"

typedef struct {
    kr_scratch_task task;
    const void *state;
    kr_i64 bytes, number;
    atomic_int *failed;
} job;

static pthread_key_t key;
static _Thread_local struct {
    char *memory;
    kr_i64 bytes, last_job;
} own;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&key, free); }

static void run_piece(const void *state, kr_i64 begin, kr_i64 end) {
    const job *each = state;
    if (own.bytes < each->bytes) {
        free(own.memory);
        own.memory = aligned_alloc(4096, each->bytes);
        own.bytes = own.memory ? each->bytes : 0;
        pthread_setspecific(key, own.memory);
    }
    if (!own.memory) {
        *each->failed = 1;
        return;
    }
    if (own.last_job != each->number) memset(own.memory, 0, KR_SCRATCH_HEADER);
    own.last_job = each->number;
    each->task(each->state, own.memory, begin, end);
}

int kr_parallel_with_scratch(kr_scratch_task task, const void *state, kr_i64 count, int threads, kr_i64 bytes) {
    static _Atomic kr_i64 jobs;
    atomic_int failed = 0;
    const job whole = {task, state, (bytes + KR_SCRATCH_HEADER + 4095) / 4096 * 4096, ++jobs, &failed};
    if (count) kr_parallel(run_piece, &whole, count, threads);
    return failed ? KR_NO_MEMORY : KR_OK;
}

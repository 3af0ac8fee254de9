/* Runs a grid, block by block. Threads are coroutines that switch at barriers and shuffles.
 * Each warp runs as far ahead as it can, in an order that alternates, so a missing barrier shows. */
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "emulation.h"

dim3 threadIdx, blockIdx, gridDim;
char *emulated_shared_memory;

enum state { READY, IN_SHUFFLE, AT_BARRIER, DONE };
constexpr unsigned WARP = 32, MAX_THREADS = 1024;

/* swapcontext makes a system call, so it only starts a coroutine; _longjmp does the switching. */
static struct {
    jmp_buf place;
    bool started;
    state now;
    kr_u64 offered, received;
    int mask;
    char stack[65536];
} fibers[MAX_THREADS];
static jmp_buf scheduler;
static const std::function<void()> *body;

static void yield(state why) {
    fibers[threadIdx.x].now = why;
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume(unsigned thread) {
    auto &fiber = fibers[threadIdx.x = thread];
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.place, 1);
    fiber.started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&context, [] { for (;;) (*body)(), yield(DONE); }, 0);
    setcontext(&context);
}

void __syncthreads() { yield(AT_BARRIER); }

kr_u64 emulated_shuffle_xor(kr_u64 value, int mask) {
    auto &fiber = fibers[threadIdx.x];
    fiber.offered = value, fiber.mask = mask;
    yield(IN_SHUFFLE);
    return fiber.received;
}

/* Returns false if only some lanes reach a shuffle. */
static bool run_warp(unsigned first, bool backwards) {
    for (;;) {
        unsigned shuffling = 0;
        for (unsigned lane = 0; lane < WARP; lane++) {
            const unsigned thread = first + (backwards ? WARP - 1 - lane : lane);
            resume(thread);
            shuffling += fibers[thread].now == IN_SHUFFLE;
        }
        if (shuffling != WARP) return !shuffling;
        for (unsigned t = first; t < first + WARP; t++) fibers[t].received = fibers[t ^ fibers[t].mask].offered;
    }
}

/* The end of the shared memory that a launch asks for. The page after it faults. */
static char *shared_end() {
    constexpr size_t BYTES = 48 << 10;
    char *start = (char *)mmap(nullptr, BYTES + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, BYTES, PROT_READ | PROT_WRITE);
    return start + BYTES;
}

CUresult run_grid(unsigned blocks, unsigned threads, unsigned shared_bytes, const std::function<void()> &thread) {
    static char *const end = shared_end();
    emulated_shared_memory = end - shared_bytes;
    static bool backwards;
    body = &thread;
    gridDim = blocks;
    for (unsigned t = 0; t < threads; t++) fibers[t].started &= fibers[t].now == DONE; /* after a fault */
    for (unsigned block = 0; block < gridDim.x; block++) {
        blockIdx = gridDim.x - 1 - block;
        backwards = !backwards;
        memset(emulated_shared_memory, 0xff, shared_bytes);
        for (unsigned done = 0; !done;) {
            for (unsigned t = 0; t < threads; t++) fibers[t].now = READY;
            for (unsigned first = 0; first < threads; first += WARP)
                if (!run_warp(backwards ? threads - WARP - first : first, backwards)) return CUDA_ERROR_LAUNCH_FAILED;
            for (unsigned t = 0; t < threads; t++) done += fibers[t].now == DONE;
            if (done && done != threads) return CUDA_ERROR_LAUNCH_FAILED; /* a barrier that some skipped */
        }
    }
    return CUDA_SUCCESS;
}

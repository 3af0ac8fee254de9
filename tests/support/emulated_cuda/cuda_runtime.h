/* A stand-in for CUDA on the host, for tests. It runs a launch at once, block by block, with a
 * block's threads as coroutines that switch at __syncthreads. It says nothing about a real GPU's
 * speed or memory model. */
#pragma once

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <functional>

#include "kr/abi.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
    unsigned x;
    dim3(unsigned count = 1) : x(count) {}
};
typedef void *cudaStream_t;
static dim3 threadIdx, blockIdx, gridDim;

template <typename To, typename From> static To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
#define __uint_as_float same_bits<float, unsigned>
#define __float_as_uint same_bits<unsigned, float>
static inline unsigned __umulhi(unsigned a, unsigned b) { return (kr_u64)a * b >> 32; }
static inline double normcdf(double x) { return erfcl(-x * sqrtl(0.5)) / 2; }
static inline float normcdff(float x) { return normcdf(x); }
static inline float kr_widen_f16(kr_f16 half) { return same_bits<_Float16>(half); }
static inline kr_f16 kr_stored_f16(float x) { return same_bits<kr_f16>((_Float16)x); }

static struct {
    ucontext_t context;
    bool done;
    char stack[32768];
} fibers[1024];
static ucontext_t scheduler;
static std::function<void()> thread_body;

static inline void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

static void run_block(unsigned threads) {
    for (unsigned t = 0; t < threads; t++) {
        getcontext(&fibers[t].context);
        fibers[t].context.uc_stack = {fibers[t].stack, 0, sizeof fibers[t].stack};
        fibers[t].context.uc_link = &scheduler;
        fibers[t].done = false;
        makecontext(&fibers[t].context, [] { thread_body(), fibers[threadIdx.x].done = true; }, 0);
    }
    for (unsigned left = threads; left;)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            if (!fibers[threadIdx.x].done) {
                swapcontext(&scheduler, &fibers[threadIdx.x].context);
                left -= fibers[threadIdx.x].done;
            }
}

/* Large grids are cut to three blocks, which a grid-stride loop must not notice. */
template <typename Job>
static int cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void **parameters, size_t, cudaStream_t) {
    if (!grid.x || block.x > 1024) return 9; /* cudaErrorInvalidConfiguration */
    gridDim = grid.x < 3 ? grid.x : 3;
    thread_body = [&] { kernel(*(Job *)parameters[0]); };
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(block.x);
    return 0;
}

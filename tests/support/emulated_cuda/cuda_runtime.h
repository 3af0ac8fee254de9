/* A stand-in for the part of CUDA that the templates use, so that a host compiler takes the very
 * same .cu files. It says nothing about a real GPU's speed, memory model or math library. */
#pragma once

#include <stddef.h>
#include <string.h>

#include "kr/abi.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __popc __builtin_popcount
#define __trap __builtin_trap
#define KR_CHIP emulated_shared_memory

typedef int cudaError_t;
typedef struct CUstream_st *cudaStream_t;

/* A `__global__` function, as the stand-in driver calls it. */
struct emulated_kernel {
    void (*call)(void *function, const void *job, void *const *pointers);
    void *function;
    size_t job_bytes;
    int pointers; /* the parameters after the job */
};

template <typename Job, typename... Targets> static emulated_kernel emulated(void (*kernel)(Job, Targets *...)) {
    const auto call = [](void *function, const void *job, void *const *pointers) {
        ((void (*)(Job, void *, void *))function)(*(const Job *)job, pointers[0], pointers[1]);
    };
    return {call, (void *)kernel, sizeof(Job), sizeof...(Targets)};
}

struct dim3 {
    unsigned x;
    dim3(unsigned count = 1) : x(count) {}
};

#pragma GCC visibility push(default)
extern "C" {
extern dim3 threadIdx, blockIdx, gridDim;
extern char *emulated_shared_memory;
void __syncthreads();
kr_u64 emulated_shuffle_xor(kr_u64 value, int mask);
cudaError_t emulated_launch(emulated_kernel, unsigned blocks, unsigned threads, void **parameters, cudaStream_t);

/* The C library's, since C++'s <math.h> takes longer to parse than a kernel to compile. */
#define UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
#define BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
UNARY(fabs) UNARY(sqrt) UNARY(cbrt) UNARY(rint) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(exp) UNARY(exp2)
UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin)
UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf)
BINARY(copysign) BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod)
#undef UNARY
#undef BINARY
}
#pragma GCC visibility pop

static inline float floor(float x) { return floorf(x); }
static inline float fmod(float x, float y) { return fmodf(x, y); }
static inline float copysign(float x, float y) { return copysignf(x, y); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double normcdf(double x) { return __builtin_erfcl(-x * __builtin_sqrtl(0.5)) / 2; }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float rsqrtf(float x) { return rsqrt(x); }
static inline float normcdff(float x) { return normcdf(x); }

template <typename To, typename From> static To same_bits(From from) {
    To to = 0;
    memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}
#define __uint_as_float same_bits<float, unsigned>
#define __float_as_uint same_bits<unsigned, float>
#define __longlong_as_double same_bits<double, long long>
#define __double_as_longlong same_bits<long long, double>
static inline unsigned __umulhi(unsigned a, unsigned b) { return (kr_u64)a * b >> 32; }
static inline float kr_widen_f16(kr_f16 half) { return same_bits<_Float16>(half); }
static inline kr_f16 kr_stored_f16(float x) { return same_bits<kr_f16>((_Float16)x); }

template <typename T> static T __shfl_xor_sync(unsigned, T value, int mask) {
    return same_bits<T>(emulated_shuffle_xor(same_bits<kr_u64>(value), mask));
}

static inline unsigned __ballot_sync(unsigned lanes, bool vote) {
    unsigned votes = (unsigned)vote << threadIdx.x % 32;
    for (int bit = 1; bit < 32; bit *= 2) votes |= __shfl_xor_sync(lanes, votes, bit);
    return votes;
}

template <typename Job>
static cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void **parameters, size_t, cudaStream_t stream) {
    return emulated_launch(emulated(kernel), grid.x, block.x, parameters, stream);
}

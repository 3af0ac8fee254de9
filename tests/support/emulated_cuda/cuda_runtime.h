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

typedef int cudaError_t;
enum {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInvalidDevice = 101,
    cudaErrorInvalidResourceHandle = 400,
    cudaErrorNotReady = 600,
    cudaErrorIllegalAddress = 700,
    cudaErrorMisalignedAddress = 716,
    cudaErrorLaunchFailure = 719,
};
enum { cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2, cudaHostAllocDefault = 0 };
enum { cudaMemAllocationTypePinned = 1, cudaMemLocationTypeDevice = 1, cudaMemPoolAttrReleaseThreshold = 4 };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
typedef struct emulated_stream *cudaStream_t;
typedef struct emulated_event *cudaEvent_t;
typedef struct emulated_pool *cudaMemPool_t;
struct cudaMemPoolProps {
    int allocType;
    struct {
        int type, id;
    } location;
};

struct dim3 {
    unsigned x;
    dim3(unsigned count = 1) : x(count) {}
};

#pragma GCC visibility push(default)
extern "C" {
extern dim3 threadIdx, blockIdx, gridDim;
void __syncthreads();
kr_u64 emulated_shuffle_xor(kr_u64 value, int mask);
cudaError_t emulated_launch(void (*call)(void *kernel, void *job), void *kernel, unsigned blocks, unsigned threads,
                            const void *job, size_t size, cudaStream_t);

const char *cudaGetErrorName(cudaError_t);
const char *cudaGetErrorString(cudaError_t);
cudaError_t cudaGetDeviceCount(int *);
cudaError_t cudaGetDevice(int *);
cudaError_t cudaSetDevice(int);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *, unsigned);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *, unsigned);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventQuery(cudaEvent_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);
cudaError_t cudaMemPoolCreate(cudaMemPool_t *, const cudaMemPoolProps *);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void *);
cudaError_t cudaMallocFromPoolAsync(void **, size_t, cudaMemPool_t, cudaStream_t);
cudaError_t cudaFreeAsync(void *, cudaStream_t);
cudaError_t cudaMemGetInfo(size_t *, size_t *);
cudaError_t cudaHostAlloc(void **, size_t, unsigned);
cudaError_t cudaMemcpyAsync(void *, const void *, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaMemcpyPeerAsync(void *, int, const void *, int, size_t, cudaStream_t);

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
static inline float normcdff(float x) { return normcdf(x); }

template <typename To, typename From> static To same_bits(From from) {
    To to = 0;
    memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}
#define __uint_as_float same_bits<float, unsigned>
#define __float_as_uint same_bits<unsigned, float>
static inline unsigned __umulhi(unsigned a, unsigned b) { return (kr_u64)a * b >> 32; }
static inline float kr_widen_f16(kr_f16 half) { return same_bits<_Float16>(half); }
static inline kr_f16 kr_stored_f16(float x) { return same_bits<kr_f16>((_Float16)x); }

template <typename T> static T __shfl_xor_sync(unsigned, T value, int mask) {
    return same_bits<T>(emulated_shuffle_xor(same_bits<kr_u64>(value), mask));
}

template <typename Job>
static cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void **parameters, size_t, cudaStream_t stream) {
    const auto call = [](void *function, void *job) { ((void (*)(Job))function)(*(Job *)job); };
    return emulated_launch(call, (void *)kernel, grid.x, block.x, parameters[0], sizeof(Job), stream);
}

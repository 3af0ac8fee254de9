/* Reductions across the threads of a block, in an order that never varies. */
#ifndef KR_CUDA_REDUCE_CUH
#define KR_CUDA_REDUCE_CUH

#include "kr/cuda/walk.cuh"

struct kr_plus {
    template <typename T> __device__ __forceinline__ T operator()(T a, T b) const { return a + b; }
};

/* Combines the values of threads whose indices differ only in the bits from `low` up to, but not
 * including, `high`; each of them gets the result. Whole warps must call it, and whole blocks if
 * `high` is above KR_WARP. */
template <typename T, typename Combine> KR_INLINE T kr_reduce_threads(T value, int low, int high, Combine combine) {
    __shared__ T exchange[KR_BLOCK];
    int bit = low;
    for (; bit < high && bit < KR_WARP; bit *= 2) value = combine(value, __shfl_xor_sync(0xffffffff, value, bit));
    if (bit >= high) return value;
    exchange[threadIdx.x] = value;
    __syncthreads();
    const int first = threadIdx.x & ~(high - bit);
    value = exchange[first];
    for (int other = bit; other < high; other += bit) value = combine(value, exchange[first + other]);
    __syncthreads();
    return value;
}

/* The smallest power of two that covers `count`, up to `limit`. */
static inline int kr_covering(kr_i64 count, int limit) {
    int size = 1;
    while (size < count && size < limit) size *= 2;
    return size;
}

#endif

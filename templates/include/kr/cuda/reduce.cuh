/* Reductions across the threads of a block, in an order that never varies. */
#ifndef KR_CUDA_REDUCE_CUH
#define KR_CUDA_REDUCE_CUH

#include "kr/cuda/walk.cuh"

struct kr_plus {
    template <typename T> __device__ __forceinline__ T operator()(T a, T b) const { return a + b; }
};

/* Shared memory for a value of each thread, which a kernel's reductions take turns to use. */
template <int BYTES> KR_INLINE void *kr_exchange() {
    __shared__ kr_i64 words[KR_BLOCK * BYTES / 8];
    return words;
}

/* Combines the values of threads whose indices differ only in the bits from `low` up to, but not
 * including, `high`; each of them gets the result. Whole warps must call it, and whole blocks if
 * `high` is above KR_WARP. */
template <typename T, typename Combine> KR_INLINE T kr_reduce_threads(T value, int low, int high, Combine combine) {
    T *exchange = (T *)kr_exchange<(sizeof(T) + 3) / 4 * 4>();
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

/* A warp's total of `count` partial results. */
template <typename T, typename Combine> KR_INLINE T kr_join(const T *partials, kr_i64 count, T nothing, Combine combine) {
    T value = nothing;
    for (kr_i64 k = threadIdx.x % KR_WARP; k < count; k += KR_WARP) value = combine(value, partials[k]);
    return kr_reduce_threads(value, 1, KR_WARP, combine);
}

/* A block as `across` teams of `along` threads, each team making one result. Neighbouring threads
 * read neighbouring memory, so they are in different teams if the results are `side_by_side`.
 * When results are few, each one's terms are dealt into `parts`, for as many blocks. */
struct kr_teams {
    alignas(8) int across, along, side_by_side;
    kr_i64 parts;

    /* Both counts are powers of two. */
    __device__ __forceinline__ int team() const { return side_by_side ? threadIdx.x & (across - 1) : threadIdx.x >> __popc(along - 1); }
    __device__ __forceinline__ int rank() const { return side_by_side ? threadIdx.x >> __popc(across - 1) : threadIdx.x & (along - 1); }
    /* A team's threads differ in the bits of their indices from the low one up to, but not including, the high one. */
    __device__ __forceinline__ int low_bit() const { return side_by_side ? across : 1; }
    __device__ __forceinline__ int high_bit() const { return side_by_side ? KR_BLOCK : along; }

    template <typename T, typename Combine> __device__ __forceinline__ T reduce(T value, Combine combine) const {
        return kr_reduce_threads(value, low_bit(), high_bit(), combine);
    }
};

#endif

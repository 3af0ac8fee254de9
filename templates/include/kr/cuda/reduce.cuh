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

/* A warp's total of `count` partial results. */
template <typename T, typename Combine> KR_INLINE T kr_join(const T *partials, kr_i64 count, T nothing, Combine combine) {
    T value = nothing;
    for (kr_i64 k = threadIdx.x % KR_WARP; k < count; k += KR_WARP) value = combine(value, partials[k]);
    return kr_reduce_threads(value, 1, KR_WARP, combine);
}

/* The smallest power of two that covers `count`, up to `limit`. */
static inline int kr_covering(kr_i64 count, int limit) {
    int size = 1;
    while (size < count && size < limit) size *= 2;
    return size;
}

/* A block as `across` teams of `along` threads, each team making one result. Neighbouring threads
 * read neighbouring memory, so they are in different teams if the results are `side_by_side`. */
struct kr_teams {
    int across, along, side_by_side;

    __forceinline__ void set(kr_i64 results, kr_i64 terms, bool adjacent) {
        side_by_side = adjacent;
        along = kr_covering(terms, KR_BLOCK / (adjacent ? kr_covering(results, KR_WARP) : 1));
        across = KR_BLOCK / along;
    }

    /* Into how many parts to deal each result's terms so that the GPU fills, with room for 8 bytes
     * of each part of `totals` values in the scratch memory. */
    __forceinline__ kr_i64 count_parts(kr_i64 results, kr_i64 terms, kr_i64 totals, const kr_context *context) const {
        constexpr kr_i64 ENOUGH_BLOCKS = 1024, TERMS_PER_THREAD = 4;
        kr_i64 parts = 1;
        while (kr_pieces(results, across) * parts < ENOUGH_BLOCKS && 2 * parts * along * TERMS_PER_THREAD <= terms &&
               2 * parts * totals * 8 <= context->scratch_bytes)
            parts *= 2;
        return parts;
    }

    __device__ __forceinline__ int team() const { return side_by_side ? threadIdx.x % across : threadIdx.x / along; }
    __device__ __forceinline__ int rank() const { return side_by_side ? threadIdx.x / across : threadIdx.x % along; }

    template <typename T, typename Combine> __device__ __forceinline__ T reduce(T value, Combine combine) const {
        return kr_reduce_threads(value, side_by_side ? across : 1, side_by_side ? KR_BLOCK : along, combine);
    }
};

#endif

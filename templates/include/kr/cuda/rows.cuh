/* For a team of threads that holds a row in registers through several stages of an array formula. */
#ifndef KR_CUDA_ROWS_CUH
#define KR_CUDA_ROWS_CUH

#include "kr/cuda/sweep.cuh"

/* The shared memory that the launch asked for. */
#ifndef KR_CHIP
extern __shared__ kr_pack<kr_u32, 4> kr_chip[];
#define KR_CHIP kr_chip
#endif

/* The share of a row of `width` for the thread of this rank, among `along`. */
template <int PACK> KR_INLINE kr_share kr_share_of_row(bool is_whole, int width, int rank, int along) {
    const int items = (is_whole ? (unsigned)width / PACK : width) - rank + along - 1 >> __popc(along - 1);
    return {is_whole, is_whole ? items * PACK : items, (kr_u32)(along * PACK), (kr_u32)(is_whole ? 1 : along)};
}

/* As kr_domain::locate, for the start of a row, in a stage that has one line and fewer than 2^31 rows. */
template <int N> KR_INLINE void kr_locate_row(const kr_domain &domain, const kr_access (&operands)[N], unsigned row, kr_i64 (&address)[N]) {
#pragma unroll
    for (int k = 0; k < N; k++) address[k] = operands[k].data + row * operands[k].stride;
#pragma unroll 1
    for (int a = 0; a < domain.axes; a++) {
        const kr_further_axis &axis = domain.axis(a);
#pragma unroll
        for (int k = 0; k < N; k++) address[k] += axis.period.into_small(row) * axis.jump(k);
    }
}

/* Loads a share of an operand that has one element for each `line` of columns, as a group norm's weight has.
 * Those elements are `step` apart. */
template <typename T, int PACK, int PACKS>
KR_INLINE void kr_load_by_line(kr_held<T, PACK> (&packs)[PACKS], kr_i64 address, kr_i64 step, const kr_divisor &line, unsigned first, kr_share share) {
    KR_EACH_PACK(j, PACKS, PACK, share) {
        unsigned column = first + j * share.leap;
        const auto element = [&](int i) { return *(const T *)(address + line.into_small(column += share.move<PACK>(j, i, share.gap)) * step); };
        if (share.is_whole) {
            packs[j].fill(element(0));
        } else {
#pragma unroll
            for (int i = 0; i < PACK; i++) packs[j].set(i, element(i));
        }
    }
}

/* A thread's running result of one of a stage's reductions. */
template <typename Fold> struct kr_running {
    typedef decltype(Fold::nothing()) type;
    kr_i64 *by_warp; /* shared memory of its own, with a word for each warp of the block */
    type value = Fold::nothing();

    __device__ __forceinline__ void take(type x) { value = Fold()(value, x); }
    __device__ __forceinline__ void exchange(int bit) { take(__shfl_xor_sync(0xffffffff, value, bit)); }
    __device__ __forceinline__ type &of_warp(unsigned warp) const { return *(type *)(by_warp + warp); }
};

/* Gives each thread its team's results. The whole block must call it, and pass a barrier before it does so
 * again with the same shared memory. */
template <typename... Running> KR_INLINE void kr_reduce_team(unsigned along, Running &...each) {
    if (along >= KR_WARP) {
#pragma unroll
        for (int bit = 1; bit < KR_WARP; bit *= 2) (each.exchange(bit), ...);
        if (along == KR_WARP) return;
        along /= KR_WARP;
        const unsigned warp = threadIdx.x / KR_WARP;
        if (threadIdx.x % KR_WARP == 0) ((each.of_warp(warp) = each.value), ...);
        __syncthreads();
        ((each.value = each.of_warp(warp ^ (threadIdx.x & (along - 1)))), ...);
    }
#pragma unroll 1
    while (along /= 2) (each.exchange(along), ...);
}

/* Combines the rows of results that a block's `teams` have left in shared memory. */
template <typename Fold, typename T> KR_OUT_OF_LINE void kr_combine_teams(T *to, int width, int teams) {
    const T *const left = (const T *)KR_CHIP;
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < width; column += KR_BLOCK) {
        T value = left[column];
#pragma unroll 1
        for (int team = 1; team < teams; team++) value = Fold()(value, left[team * width + column]);
        to[column] = value;
    }
    __syncthreads();
}

/* A block joins the partial results of this many columns, which fill a sector of memory. */
constexpr int KR_JOINED_COLUMNS = 8;

/* Joins the rows of partial results that `count` blocks have left. */
template <typename Fold, typename T>
KR_OUT_OF_LINE void kr_join_columns(kr_i64 to, kr_i64 step, const T *partials, int width, int count) {
    const int column = blockIdx.x * KR_JOINED_COLUMNS + threadIdx.x % KR_JOINED_COLUMNS;
    typename Fold::total value = Fold::nothing();
#pragma unroll 4
    for (int k = threadIdx.x / KR_JOINED_COLUMNS; k < (column < width ? count : 0); k += KR_BLOCK / KR_JOINED_COLUMNS)
        value = Fold()(value, (typename Fold::total)partials[(kr_i64)k * width + column]);
    value = kr_team_total<Fold>(value, KR_JOINED_COLUMNS, KR_BLOCK);
    if (threadIdx.x < KR_JOINED_COLUMNS && column < width) *(T *)(to + column * step) = (T)value;
}

#endif

/* How a CUDA thread finds its elements and moves them: axes and packs.
 * The host fills these structs a word of 8 bytes at a time; see registry/backends/cuda/native/schedules.c. */
#ifndef KR_CUDA_WALK_CUH
#define KR_CUDA_WALK_CUH

#include "kr/cuda/scalar.cuh"

/* Every function is static or forced inline. An unnamed namespace would not do: nvcc gives its
 * members external linkage on the host. */

constexpr int KR_BLOCK = 256, KR_WARP = 32;
constexpr kr_i64 KR_MAX_BLOCKS = 1 << 20; /* larger jobs stride over the grid */

#define KR_EACH_ITEM(item, count) \
    for (kr_i64 item = (kr_i64)blockIdx.x * KR_BLOCK + threadIdx.x; item < (count); item += (kr_i64)gridDim.x * KR_BLOCK)

static __host__ __device__ constexpr kr_i64 kr_least(kr_i64 a, kr_i64 b) { return a < b ? a : b; }
static __host__ __device__ constexpr kr_i64 kr_pieces(kr_i64 count, kr_i64 piece) { return (count + piece - 1) / piece; }

/* For code that is long and rarely run. One copy of it keeps a kernel quick to compile. */
#define KR_OUT_OF_LINE static __device__ __attribute__((noinline, unused))

KR_OUT_OF_LINE kr_i64 kr_long_division(kr_i64 n, kr_i64 divisor) { return n / divisor; }

/* Division by a constant, as a multiplication while both numbers fit in 31 bits. */
struct kr_divisor {
    kr_i64 value;
    kr_u32 multiplier, shift;

    __device__ __forceinline__ kr_u32 into_small(kr_u32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }
    __device__ __forceinline__ kr_i64 into(kr_i64 n) const { return (n | value) >> 31 ? kr_long_division(n, value) : into_small(n); }

    /* The remainder; `n` becomes the quotient. */
    __device__ __forceinline__ kr_i64 take(kr_i64 &n) const {
        const kr_i64 whole = n;
        return whole - (n = into(whole)) * value;
    }
};

/* The axes of a space, innermost first, with the strides of N operands. */
template <int N> struct kr_axes {
    alignas(8) int rank;
    char *data[N]; /* null for an input that is a number, or an output that is dropped */
    kr_scalar number[N];
    struct {
        kr_divisor extent;
        kr_i64 stride[N];
    } axis[KR_MAX_RANK];

    /* Adds the offsets of position `index`, counted over the axes in [first, end). */
    __device__ __forceinline__ void move(kr_i64 index, int first, int end, kr_i64 (&offset)[N]) const {
#pragma unroll 1
        for (int a = first; a < end; a++) {
            const kr_i64 rest = a + 1 < end ? axis[a].extent.into(index) : 0;
            const kr_i64 position = index - rest * axis[a].extent.value;
#pragma unroll
            for (int k = 0; k < N; k++) offset[k] += position * axis[a].stride[k];
            index = rest;
        }
    }
};

/* COUNT neighbouring elements. They move in one access when contiguous, whole and aligned. */
template <typename T, int COUNT> struct alignas(kr_least(sizeof(T) * COUNT, 16)) kr_pack {
    T value[COUNT];

    static __device__ __forceinline__ bool fits(const char *at, kr_i64 stride, int count) {
        return stride == sizeof(T) && count == COUNT && (kr_u64)at % alignof(kr_pack) == 0;
    }

    __device__ __forceinline__ void load(const char *from, kr_i64 stride, int count) {
        if (fits(from, stride, count)) {
            *this = *(const kr_pack *)from;
            return;
        }
        value[0] = *(const T *)from;
#pragma unroll
        for (int i = 1; i < COUNT; i++) value[i] = stride && i < count ? *(const T *)(from + i * stride) : value[0];
    }

    __device__ __forceinline__ void fill(const kr_scalar &number) {
        T one = {}; /* a complex128 does not fit, and is only ever filled with zero */
        memcpy(&one, &number.u64, kr_least(sizeof one, sizeof number));
#pragma unroll
        for (int i = 0; i < COUNT; i++) value[i] = one;
    }

    __device__ __forceinline__ void load_whole(const char *aligned, kr_i64 index, const kr_scalar &otherwise) {
        if (aligned) *this = ((const kr_pack *)aligned)[index];
        else fill(otherwise);
    }

    __device__ __forceinline__ void store_whole(char *aligned, kr_i64 index) const { ((kr_pack *)aligned)[index] = *this; }

    __device__ __forceinline__ void store(char *to, kr_i64 stride, int count) const {
        if (fits(to, stride, count)) {
            *(kr_pack *)to = *this;
            return;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (i < count) *(T *)(to + i * stride) = value[i];
    }
};

#endif

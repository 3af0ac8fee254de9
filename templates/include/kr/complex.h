/* Complex elements in memory, for the CPU and CUDA, after the place's vocabulary.
 * A formula takes them apart as it loads them, and computes with their real parts. */
#ifndef KR_COMPLEX_H
#define KR_COMPLEX_H

#define kr_real_c64(z) (z).re
#define kr_real_c128(z) (z).re
#define kr_imag_c64(z) (z).im
#define kr_imag_c128(z) (z).im

#define KR_COMPLEX(C, T)                               \
    typedef struct { v##T re, im; } v##C;              \
    KR_INLINE v##C kr_complex_##T(v##T re, v##T im) {  \
        const v##C z = {re, im};                       \
        return z;                                      \
    }

#ifdef KR_LANES
#define KR_2(F, first) F(first), F(first + 1)
#define KR_4(F, first) KR_2(F, first), KR_2(F, first + 2)
#define KR_8(F, first) KR_4(F, first), KR_4(F, first + 4)
#define KR_16(F, first) KR_8(F, first), KR_8(F, first + 8)
#if KR_LANES == 2
#define KR_SHUFFLED(a, b, F, first) __builtin_shufflevector(a, b, KR_2(F, first))
#elif KR_LANES == 4
#define KR_SHUFFLED(a, b, F, first) __builtin_shufflevector(a, b, KR_4(F, first))
#elif KR_LANES == 8
#define KR_SHUFFLED(a, b, F, first) __builtin_shufflevector(a, b, KR_8(F, first))
#else
#define KR_SHUFFLED(a, b, F, first) __builtin_shufflevector(a, b, KR_16(F, first))
#endif
#define KR_EVEN(k) (2 * (k))
#define KR_ODD(k) (2 * (k) + 1)
#define KR_IN_TURNS(k) ((k) / 2 + (k) % 2 * KR_LANES)

#define KR_COMPLEX_VECTOR(C, T)                                                                     \
    KR_COMPLEX(C, T)                                                                                \
    KR_INLINE v##C kr_load_##C(const void *from) {                                                  \
        const v##T a = kr_load_##T(from), b = kr_load_##T((const char *)from + sizeof a);           \
        return kr_complex_##T(KR_SHUFFLED(a, b, KR_EVEN, 0), KR_SHUFFLED(a, b, KR_ODD, 0));         \
    }                                                                                               \
    KR_INLINE void kr_store_##C(void *to, v##C z) {                                                 \
        kr_store_##T(to, KR_SHUFFLED(z.re, z.im, KR_IN_TURNS, 0));                                  \
        KR_IN_ORDER();                                                                              \
        kr_store_##T((char *)to + sizeof z.re, KR_SHUFFLED(z.re, z.im, KR_IN_TURNS, KR_LANES));     \
    }

/* What KR_REPEAT needs for an element that is twice as wide as a lane. */
#define KR_DOUBLE_WIDTH(U, HALF)                                                        \
    typedef struct __attribute__((packed, may_alias)) { kr_##HALF low, high; } kr_loose_##U; \
    typedef struct __attribute__((may_alias)) { kr_packed_##HALF first, second; } v##U, kr_packed_##U; \
    KR_INLINE v##U kr_splat_##U(kr_loose_##U x) {                                       \
        const v##HALF both = KR_SHUFFLED(kr_splat_##HALF(x.low), kr_splat_##HALF(x.high), KR_IN_TURNS, 0); \
        return (v##U){both, both};                                                      \
    }

KR_COMPLEX_VECTOR(c64, f32)
#if KR_LANE_BYTES == 8
KR_COMPLEX_VECTOR(c128, f64)
KR_DOUBLE_WIDTH(u128, u64)
#else
KR_DOUBLE_WIDTH(u64, u32)
#endif

#else
#define KR_COMPLEX_SCALAR(C, T)                              \
    KR_COMPLEX(C, T)                                         \
    typedef v##C kr_##C;                                     \
    KR_INLINE v##C kr_widen_##C(kr_##C z) { return z; }      \
    KR_INLINE kr_##C kr_stored_##C(v##C z) { return z; }
KR_COMPLEX_SCALAR(c64, f32)
KR_COMPLEX_SCALAR(c128, f64)
#endif

#endif

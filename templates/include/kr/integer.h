/* Integer operations, with NumPy's answers where C has none. Arithmetic wraps.
 * The same text serves the CPU's vectors and CUDA's scalars: kr/vector.h or kr/cuda/scalar.cuh
 * comes first. */
#ifndef KR_INTEGER_H
#define KR_INTEGER_H

/* T is the type, U its unsigned twin and M its mask. */
#define KR_INTEGER(T, U, M)                                                                 \
    KR_INLINE v##T kr_add_##T(v##T a, v##T b) { return (v##T)((v##U)a + (v##U)b); }         \
    KR_INLINE v##T kr_subtract_##T(v##T a, v##T b) { return (v##T)((v##U)a - (v##U)b); }    \
    KR_INLINE v##T kr_multiply_##T(v##T a, v##T b) { return (v##T)((v##U)a * (v##U)b); }    \
    KR_INLINE v##T kr_minimum_##T(v##T a, v##T b) { return kr_select_##T((v##M)(a < b), a, b); } \
    KR_INLINE v##T kr_maximum_##T(v##T a, v##T b) { return kr_select_##T((v##M)(a > b), a, b); }

/* A count that is negative or too large shifts every bit out. */
#define KR_WIDE_INTEGER(T, U, M, BITS)                                                      \
    KR_INTEGER(T, U, M)                                                                     \
    KR_INLINE v##T kr_left_shift_##T(v##T a, v##T count) {                                  \
        v##T shifted = (v##T)((v##U)a << ((v##U)count & (BITS - 1)));                       \
        return kr_select_##T((v##M)((v##U)count < BITS), shifted, kr_splat_##T(0));         \
    }                                                                                       \
    KR_INLINE v##T kr_right_shift_##T(v##T a, v##T count) {                                 \
        return kr_select_##T((v##M)((v##U)count < BITS), a >> (count & (BITS - 1)),         \
                             a >> (BITS - 1) >> 1);                                         \
    }                                                                                       \
    /* The exponent is read as unsigned. */                                                 \
    KR_INLINE v##T kr_power_##T(v##T base, v##T exponent) {                                 \
        v##T result = kr_splat_##T(1);                                                      \
        for (v##U left = (v##U)exponent; KR_ANY(M, left != 0); left >>= 1) {                \
            result = kr_select_##T((v##M)((left & 1) != 0), kr_multiply_##T(result, base), result); \
            base = kr_multiply_##T(base, base);                                             \
        }                                                                                   \
        return result;                                                                      \
    }

#if KR_LANE_BYTES == 1
KR_INTEGER(i8, u8, m8)
KR_INTEGER(u8, u8, m8)
#else
KR_WIDE_INTEGER(i32, u32, m32, 32)
KR_WIDE_INTEGER(u32, u32, m32, 32)
#endif
#if KR_LANE_BYTES == 8
KR_WIDE_INTEGER(i64, u64, m64, 64)
KR_WIDE_INTEGER(u64, u64, m64, 64)
#endif

#endif

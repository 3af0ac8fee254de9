/* Integer operations, with NumPy's answers where C has none. Arithmetic wraps.
 * The same text serves the CPU's vectors and CUDA's scalars: kr/vector.h or kr/cuda/scalar.cuh
 * comes first. */
#ifndef KR_INTEGER_H
#define KR_INTEGER_H

/* T is the type, U its unsigned twin, M its mask and X86 its suffix in x86's instructions. */
#define KR_CHOOSE(name, T, M, comparison, instruction) \
    KR_INLINE v##T kr_##name##_##T(v##T a, v##T b) { return kr_select_##T((v##M)(a comparison b), a, b); }
#if KR_X86
#define KR_CHOOSE_FAST(name, T, M, comparison, instruction)                        \
    KR_INLINE v##T kr_##name##_##T(v##T a, v##T b) {                               \
        v##T y;                                                                    \
        __asm__(instruction " %2, %1, %0" : "=v"(y) : "v"(a), KR_SOURCE(b));       \
        return y;                                                                  \
    }
#else
#define KR_CHOOSE_FAST KR_CHOOSE
#endif

#define KR_INTEGER(T, U, M, CHOOSE, X86)                                                    \
    KR_INLINE v##T kr_add_##T(v##T a, v##T b) { return (v##T)((v##U)a + (v##U)b); }         \
    KR_INLINE v##T kr_subtract_##T(v##T a, v##T b) { return (v##T)((v##U)a - (v##U)b); }    \
    KR_INLINE v##T kr_multiply_##T(v##T a, v##T b) { return (v##T)((v##U)a * (v##U)b); }    \
    CHOOSE(minimum, T, M, <, "vpmin" X86)                                                   \
    CHOOSE(maximum, T, M, >, "vpmax" X86)

/* A count that is negative or too large shifts every bit out. */
#define KR_WIDE_INTEGER(T, U, M, CHOOSE, X86, BITS)                                         \
    KR_INTEGER(T, U, M, CHOOSE, X86)                                                        \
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
KR_INTEGER(i8, u8, m8, KR_CHOOSE_FAST, "sb")
KR_INTEGER(u8, u8, m8, KR_CHOOSE_FAST, "ub")
#elif KR_LANE_BYTES == 2
KR_INTEGER(i16, u16, m16, KR_CHOOSE_FAST, "sw")
KR_INTEGER(u16, u16, m16, KR_CHOOSE_FAST, "uw")
#else
KR_WIDE_INTEGER(i32, u32, m32, KR_CHOOSE_FAST, "sd", 32)
KR_WIDE_INTEGER(u32, u32, m32, KR_CHOOSE_FAST, "ud", 32)
#endif
#if KR_LANE_BYTES == 8 && KR_X86 == 512
KR_WIDE_INTEGER(i64, u64, m64, KR_CHOOSE_FAST, "sq", 64)
KR_WIDE_INTEGER(u64, u64, m64, KR_CHOOSE_FAST, "uq", 64)
#elif KR_LANE_BYTES == 8
KR_WIDE_INTEGER(i64, u64, m64, KR_CHOOSE, "", 64)
KR_WIDE_INTEGER(u64, u64, m64, KR_CHOOSE, "", 64)
#endif

#endif

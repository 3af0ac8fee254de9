/* The greatest common divisor of unsigned integers, for the CPU and CUDA, after kr/integer.h.
 * This is the binary algorithm, since no ISA divides integer vectors. */
#ifndef KR_GCD_H
#define KR_GCD_H

#ifdef KR_LANES
/* The lowest set bit becomes a float, whose exponent counts the zeros below it. */
KR_INLINE vu32 kr_low_zeros_u32(vu32 x) { return (((vu32)kr_f32_from_i32((vi32)(x & -x)) >> 23) - 127) & 31; }
#if KR_LANE_BYTES == 8
KR_INLINE vu64 kr_low_zeros_u64(vu64 x) { return (((vu64)kr_f64_from_i64((vi64)(x & -x)) >> 52) - 1023) & 63; }
#endif
#else
KR_INLINE vu32 kr_low_zeros_u32(vu32 x) { return ((kr_reinterpret_f32((vf32)(x & -x)) >> 23) - 127) & 31; }
KR_INLINE vu64 kr_low_zeros_u64(vu64 x) { return ((kr_reinterpret_f64((vf64)(x & -x)) >> 52) - 1023) & 63; }
#endif

#define KR_GCD(T, M)                                                       \
    KR_INLINE v##T kr_gcd_##T(v##T a, v##T b) {                            \
        const v##T twos = kr_low_zeros_##T(a | b);                         \
        v##T odd = kr_maximum_##T(a, b), other = kr_minimum_##T(a, b);     \
        odd >>= kr_low_zeros_##T(odd);                                     \
        while (KR_ANY(M, other != 0)) {                                    \
            other = kr_select_##T((v##M)(other == 0), odd, other >> kr_low_zeros_##T(other)); \
            const v##T larger = kr_maximum_##T(odd, other);                \
            odd = kr_minimum_##T(odd, other), other = larger - odd;        \
        }                                                                  \
        return odd << twos;                                                \
    }

KR_GCD(u32, m32)
#if KR_LANE_BYTES == 8
KR_GCD(u64, m64)
#endif

#endif

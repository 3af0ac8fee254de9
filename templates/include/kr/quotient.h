/* C's division of 64-bit integers, by a divisor that cannot trap, after kr/vector.h.
 * No ISA divides integer vectors, but below 2^51 a quotient of doubles truncates to the same. */
#ifndef KR_QUOTIENT_H
#define KR_QUOTIENT_H

/* An integer below 2^51 in size is the low bits of its sum with this. */
#define KR_INTEGER_BASE 0x1.8p52

KR_INLINE vf64 kr_small_as_real(vi64 x) { return (vf64)(x + (vi64)kr_splat_f64(KR_INTEGER_BASE)) - KR_INTEGER_BASE; }

#define KR_QUOTIENT(T, OFFSET)                                                                \
    KR_INLINE v##T kr_quotient_##T(v##T a, v##T b) {                                          \
        if (KR_ANY(m64, (((vu64)a + OFFSET) | ((vu64)b + OFFSET)) >> 51 != 0)) return a / b;  \
        const vf64 whole = kr_trunc_f64(kr_small_as_real((vi64)a) / kr_small_as_real((vi64)b)); \
        return (v##T)(whole + KR_INTEGER_BASE) - (v##T)kr_splat_f64(KR_INTEGER_BASE);         \
    }
KR_QUOTIENT(i64, (1ull << 50))
KR_QUOTIENT(u64, 0)

#endif

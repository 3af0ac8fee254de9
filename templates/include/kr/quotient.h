/* a / b for the unsigned type that fills a lane, and b > 0. After kr/vector.h.
 * No ISA divides integer vectors, so these multiply by a reciprocal. The compiler moves that out of a
 * loop in which b does not change. */
#ifndef KR_QUOTIENT_H
#define KR_QUOTIENT_H

#if KR_LANE_BYTES <= 2
typedef kr_u16 kr_words __attribute__((vector_size(KR_VECTOR_BYTES)));

/* The high half of each product of a with 65535 / b. It is a / b, or one short. */
KR_INLINE kr_words kr_estimate(kr_words a, kr_words b) {
    typedef kr_i32 pairs __attribute__((vector_size(KR_VECTOR_BYTES)));
    typedef kr_u32 unsigned_pairs __attribute__((vector_size(KR_VECTOR_BYTES)));
    typedef kr_f32 reals __attribute__((vector_size(KR_VECTOR_BYTES)));
#define KR_RECIPROCALS(x) (unsigned_pairs) __builtin_convertvector(65535 / __builtin_convertvector((x) & 0xffff, reals), pairs)
    const kr_words reciprocal = (kr_words)(KR_RECIPROCALS((pairs)b) | KR_RECIPROCALS((pairs)b >> 16) << 16);
#if KR_X86
    __asm__("vpmulhuw %2, %1, %0" : "=v"(a) : "v"(a), "v"(reciprocal));
#else
    for (int k = 0; k < KR_VECTOR_BYTES / 2; k++) a[k] = (kr_u32)a[k] * reciprocal[k] >> 16;
#endif
    return a;
}
#endif

#if KR_LANE_BYTES == 1
/* For a byte, the estimate of a + 1 is short by at most 1 / 256, and so is exact for a. */
KR_INLINE vu8 kr_quotient_u8(vu8 a, vu8 b) {
    const kr_words even = kr_estimate(((kr_words)a & 0xff) + 1, (kr_words)b & 0xff);
    return (vu8)(even | kr_estimate(((kr_words)a >> 8) + 1, (kr_words)b >> 8) << 8);
}
#elif KR_LANE_BYTES == 2
KR_INLINE vu16 kr_quotient_u16(vu16 a, vu16 b) {
    const vu16 near = kr_estimate(a, b);
    return near - (vu16)(a - near * b >= b);
}
#elif KR_X86
KR_INLINE vu64 kr_truncated(vf64 x) {
#if KR_X86 == 512
    return kr_u64_from_f64(x);
#else
    vu64 whole = (vu64)x << 11 | 1ull << 63; /* a count past 63 shifts every bit out */
    __asm__("vpsrlvq %2, %1, %0" : "=x"(whole) : "x"(whole), "x"(1023 + 63 - ((vu64)x >> 52)));
    return whole;
#endif
}

/* The reciprocal is a little small, so no estimate is too large. The first is within 2^15, and the
 * second within 1. */
KR_INLINE vu64 kr_quotient_u64(vu64 a, vu64 b) {
    const vf64 reciprocal = (1 - 0x1p-50) / kr_f64_from_u64(b);
    const vu64 first = kr_truncated(kr_f64_from_u64(a) * reciprocal), left = a - first * b;
    const vu64 second = kr_truncated(kr_f64_from_u64(left) * reciprocal);
    return first + second - (vu64)(left - second * b >= b);
}
#else
KR_INLINE vu64 kr_quotient_u64(vu64 a, vu64 b) { return a / b; }
#endif

#endif

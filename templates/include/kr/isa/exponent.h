/* Putting an exponent on a number and taking it off. Part of kr/real.h.
 * AVX-512 has instructions for both, and the results are the same bit for bit. */

/* 2^(n + shift) for `rounded` = n + ROUNDER. The result must be a normal number, or 2^-BIAS, which gives 0. */
KR_INLINE V F(two_to)(V rounded, int shift) { return (V)(((B)rounded + (shift - BIAS)) << MANTISSA); }

/* x * 2^n for `rounded` = n + ROUNDER and an x near 1. It may overflow or underflow. */
KR_INLINE V F(scale)(V x, V rounded) {
#if KR_X86 == 512
    return F(scalef)(x, rounded - K(ROUNDER));
#else
    B half = (B)rounded >> 1;
    return x * (V)(half << MANTISSA) * (V)(((B)rounded - half) << MANTISSA);
#endif
}

/* The same for n <= 0. */
KR_INLINE V F(scale_down)(V x, V rounded) {
#if KR_X86 == 512
    return F(scale)(x, rounded);
#else
    return x * K(0x1p-64) * F(two_to)(rounded, 64);
#endif
}

/* Returns m in [sqrt(1/2), sqrt(2)) with x = m * 2^exponent. The exponent is -inf for zero and inf
 * for inf. Below zero and for NaN, m or the exponent is NaN. */
KR_INLINE V F(split)(V x, V *exponent) {
    const V root = K(0.70710678118654752);
#if KR_X86 == 512
    V m = F(getmant)(x), e = F(getexp)(x);
    M high = m >= root + root;
    *exponent = F(select)(high, e + 1, e);
    return F(select)(high, m * K(0.5), m);
#else
    M tiny = x < K(PICK(0x1p-126, 0x1p-1022));
    B bits = (B)F(select)(tiny, x * UNIT, x) + ((B)K(1) - (B)root);
    V e = (V)(bits >> MANTISSA | (B)K(UNIT)) - F(select)(tiny, K(UNIT + BIAS + MANTISSA), K(UNIT + BIAS));
    e = F(select)(x < KR_INFINITY, e, x);
    *exponent = F(nan_where)(x < 0, F(select)(x == 0, K(-KR_INFINITY), e));
    return (V)((bits & PICK(0x7fffffu, 0xfffffffffffffu)) + (B)root);
#endif
}

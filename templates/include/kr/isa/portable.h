/* Floating-point primitives for any ISA. Part of kr/real.h. The compiler vectorizes the lane loops. */

KR_INLINE V F(sqrt)(V x) {
    KR_EACH_LANE x[lane] = PICK(__builtin_sqrtf, __builtin_sqrt)(x[lane]);
    return x;
}

KR_INLINE V F(rint)(V x) {
    V size = F(abs)(x);
    return F(copysign)(F(select)(size < UNIT, (size + UNIT) - UNIT, size), x);
}

KR_INLINE V F(floor)(V x) {
    V nearest = F(rint)(x);
    return F(select)(nearest > x, nearest - 1, nearest);
}

KR_INLINE V F(ceil)(V x) { return -F(floor)(-x); }
KR_INLINE V F(trunc)(V x) { return F(copysign)(F(floor)(F(abs)(x)), x); }

/* Both give x if either side is NaN. */
KR_INLINE V F(at_most)(V bound, V x) { return F(select)(bound < x, bound, x); }
KR_INLINE V F(at_least)(V bound, V x) { return F(select)(bound > x, bound, x); }

/* fma is a * b + c, fused where the ISA can.
 * cancel is the same for a c near -a * b, and keeps the product's low bits on every ISA. */
#if KR_HAS_FMA
KR_INLINE V F(fma)(V a, V b, V c) {
    KR_EACH_LANE a[lane] = PICK(__builtin_fmaf, __builtin_fma)(a[lane], b[lane], c[lane]);
    return a;
}

KR_INLINE V F(cancel)(V a, V b, V c) { return F(fma)(a, b, c); }
#else
KR_INLINE V F(fma)(V a, V b, V c) { return a * b + c; }

/* x rounded to half its digits, so that products of halves are exact. */
KR_INLINE V F(upper_half)(V x) { return (V)(((B)x + PICK(0x800, 0x4000000)) & ~PICK(0xfffu, 0x7ffffffull)); }

KR_INLINE V F(cancel)(V a, V b, V c) {
    V a_high = F(upper_half)(a), a_low = a - a_high, b_high = F(upper_half)(b), b_low = b - b_high;
    V product = a * b;
    V error = (((a_high * b_high - product) + a_high * b_low) + a_low * b_high) + a_low * b_low;
    return (product + c) + error;
}
#endif

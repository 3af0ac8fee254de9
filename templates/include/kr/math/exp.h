/* The exponential and the functions made from it. Part of kr/real.h. */

/* ln 2 in two positive parts. The first is short, so its product with an exponent is exact. */
#define KR_LN2_HIGH K(PICK(0x1.62e4p-1, 0x1.62e42feep-1))
#define KR_LN2_LOW K(PICK(0x1.7f7d1cp-20, 0x1.a39ef35793c76p-33))
/* Past this, e^x / 2 is infinite. */
#define KR_EXP_CEILING K(PICK(90, 711))
/* The x whose e^x is 2^-n. At the floors below, a factor of the scaling is exactly 0. A product that
 * underflowed to 0 would be slow, and a masked softmax has many. */
#define KR_EXP_FLOOR(n) K((n) * -0.69314718055994531)
/* Past this, e^-x is lost beside 1. */
#define KR_EXP_FLAT K(PICK(20, 40))

/* Returns r = x - n ln 2 with |r| <= ln(2) / 2, and sets `rounded` to n + ROUNDER. */
KR_INLINE V F(exp_reduce)(V x, V *rounded) {
    *rounded = F(fma)(x, K(1.4426950408889634), K(ROUNDER));
    V n = *rounded - K(ROUNDER);
    return F(fma)(n, -KR_LN2_LOW, F(fma)(n, -KR_LN2_HIGH, x));
}

KR_INLINE V F(exp_near_zero)(V r) { return H(r, 1, H(r, 1, KR_POLY_EXP(r))); }
KR_INLINE V F(expm1_near_zero)(V r) { return F(fma)(r * r, KR_POLY_EXP(r), r); }
KR_INLINE V F(exp_clamp)(V x) { return F(at_most)(KR_EXP_CEILING, F(at_least)(KR_EXP_FLOOR(2 * BIAS), x)); }

KR_INLINE V F(exp)(V x) {
    V rounded, r = F(exp_reduce)(F(exp_clamp)(x), &rounded);
    return F(scale)(F(exp_near_zero)(r), rounded);
}

/* For x <= 0. */
KR_INLINE V F(exp_negative)(V x) {
    V rounded, r = F(exp_reduce)(F(at_least)(KR_EXP_FLOOR(BIAS + 64), x), &rounded);
    return F(scale_down)(F(exp_near_zero)(r), rounded);
}

KR_INLINE V F(exp2)(V x) {
    x = F(at_most)(K(BIAS + 2), F(at_least)(K(-BIAS - MANTISSA - 2), x));
    V rounded = x + K(ROUNDER), r = (x - (rounded - K(ROUNDER))) * K(0.69314718055994531);
    return F(scale)(F(exp_near_zero)(r), rounded);
}

KR_INLINE V F(expm1)(V x) {
    V rounded, r = F(exp_reduce)(F(at_most)(K(PICK(89, 710)), F(at_least)(-KR_EXP_FLAT, x)), &rounded);
    V half = F(two_to)(rounded, -1); /* 2^n itself overflows before the result does */
    V y = F(fma)(half, F(expm1_near_zero)(r), half - K(0.5));
    return F(select)(F(abs)(x) < K(0x1p-60), x, y + y);
}

/* e^x - 1 from a reduction of an x of at most KR_EXP_FLAT. */
KR_INLINE V F(expm1_join)(V near_zero, V rounded) {
    V power = F(two_to)(rounded, 0);
    return F(fma)(power, near_zero, power - 1);
}

KR_INLINE V F(tanh)(V x) {
    V rounded, r = F(exp_reduce)(F(at_most)(KR_EXP_FLAT, F(abs)(x + x)), &rounded);
    V t = F(expm1_join)(F(expm1_near_zero)(r), rounded);
    return F(flip)(t / (t + 2), (B)x);
}

KR_INLINE V F(sinh)(V x) {
    V size = F(abs)(x), rounded, r = F(exp_reduce)(F(at_most)(KR_EXP_CEILING, size), &rounded);
    V near_zero = F(expm1_near_zero)(r), t = F(expm1_join)(near_zero, rounded);
    V y = F(select)(size < KR_EXP_FLAT, (t + t / (t + 1)) * K(0.5), F(scale)(near_zero + 1, rounded - 1));
    return F(flip)(y, (B)x);
}

KR_INLINE V F(cosh)(V x) {
    V rounded, r = F(exp_reduce)(F(at_most)(KR_EXP_CEILING, F(abs)(x)), &rounded);
    V half = F(scale)(F(exp_near_zero)(r), rounded - 1);
    return half + K(0.25) / half;
}

/* 1 / (1 + e^-x), through e^-|x| so that the left tail keeps its digits. */
KR_INLINE V F(expit)(V x) {
    V e = F(exp_negative)((V)((B)x | SIGN));
    return F(select)(x < 0, e, K(1)) / (e + 1);
}

/* 1 + e^x, or infinity from e^x = 2^127.5 up. Dividing by it is a quicker expit, without subnormals. */
KR_INLINE V F(one_plus_exp)(V x) {
    V rounded, r = F(exp_reduce)(F(at_most)(K(PICK(89, 710)), F(at_least)(-KR_EXP_FLAT, x)), &rounded);
    return F(fma)(F(exp_near_zero)(r), F(two_to)(rounded, 0), K(1));
}

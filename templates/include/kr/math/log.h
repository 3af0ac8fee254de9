/* Logarithms and the inverse hyperbolic functions. Part of kr/real.h. */

/* log(m) for m in [sqrt(1/2), sqrt(2)). */
KR_INLINE V F(log_near_one)(V m) {
    V r = m - 1;
#if KR_BITS == 32
    return F(fma)(r * r, KR_POLY_LOG(r), r);
#else
    /* 2 atanh(s) needs a third of the terms, which pays for the division. 2s = r - s r. */
    V s = r / (m + 1), z = s * s;
    return F(fma)(s, F(fma)(z, KR_POLY_LOG(z), -r), r);
#endif
}

KR_INLINE V F(log)(V x) {
    V e, m = F(split)(x, &e);
    return F(fma)(e, K(0.69314718055994531), F(log_near_one)(m));
}

KR_INLINE V F(log2)(V x) {
    V e, m = F(split)(x, &e);
    return F(fma)(F(log_near_one)(m), K(1.4426950408889634), e);
}

/* log10(2) is in two parts so that powers of ten come out whole. */
KR_INLINE V F(log10)(V x) {
    V e, m = F(split)(x, &e);
    V low = e * K(PICK(0x1.3509f7ap-18, 0x1.9fef311f12b36p-42));
    return F(fma)(e, K(PICK(0x1.344p-2, 0x1.34413509f6p-2)), F(fma)(F(log_near_one)(m), K(0.43429448190325183), low));
}

KR_INLINE V F(log1p)(V x) {
    V sum = x + 1, e, m = F(split)(sum, &e);
    V lost = F(at_least)((x - (sum - 1)) / sum, K(-1)); /* -1 for the NaN at x = -1 and x = inf */
    return F(copysign)(F(fma)(e, K(0.69314718055994531), F(log_near_one)(m) + lost), x);
}

/* log(1 + usual), or log(2x) for an x so large that squaring it could overflow. */
KR_INLINE V F(log1p_or_double)(V usual, V x) {
    M huge = x > K(0x1p60);
    return F(log1p)(F(select)(huge, x, usual)) + F(select)(huge, K(0.69314718055994531), K(0));
}

KR_INLINE V F(arcsinh)(V x) {
    V a = F(abs)(x);
    return F(flip)(F(log1p_or_double)(a + a * a / (F(sqrt)(F(fma)(a, a, K(1))) + 1), a), (B)x);
}

KR_INLINE V F(arccosh)(V x) {
    V t = x - 1;
    return F(nan_where)(x < 1, F(log1p_or_double)(t + F(sqrt)(F(fma)(t, t, t + t)), x));
}

KR_INLINE V F(arctanh)(V x) {
    V a = F(abs)(x);
    return F(flip)(F(log1p)((a + a) / (1 - a)) * K(0.5), (B)x);
}

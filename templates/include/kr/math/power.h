/* Powers, roots and remainders. Part of kr/real.h. */

/* log(x) as the result plus `low`. An exponent near overflow multiplies its error by 88 or 709. */
KR_INLINE V F(log_extended)(V x, V *low) {
    V e, m = F(split)(x, &e);
    V r = m - 1, d = m + 1, d_low = m - (d - 1), inverse = 1 / d;
    V s = r * inverse, s_low = F(fma)(-s, d_low, F(cancel)(-s, d, r)) * inverse;
    V z = s * s, cube = z * s;

    /* log(m) = 2s + s^3 (2/3 + z P(z)) */
    V whole = e * KR_LN2_HIGH, sum = whole + (s + s);
    V rest = F(fma)(s_low + s_low, H(z, 1, z + 1), F(fma)(e, KR_LN2_LOW, (whole - sum) + (s + s)));
#if KR_BITS == 32
    V tail = cube * H(z, 2.0 / 3, KR_POLY_POWER(z));
#else
    V small = z * KR_POLY_POWER(z), factor = K(2.0 / 3) + small;
    V factor_low = ((K(2.0 / 3) - factor) + small) + K(0x1.5555555555555p-55);
    V cube_low = F(fma)(F(cancel)(s, s, -z), s, F(cancel)(z, s, -cube)), tail = cube * factor;
    rest += F(fma)(cube, factor_low, F(fma)(cube_low, factor, F(cancel)(cube, factor, -tail)));
#endif
    V high = sum + (tail + rest);
    *low = ((sum - high) + tail) + rest;
    return F(select)(F(abs)(e) < KR_INFINITY, high, e);
}

KR_INLINE V F(power)(V x, V y) {
    V size = F(abs)(x), log_low, log_high = F(log_extended)(size, &log_low);
    V product = y * log_high, clamped = F(exp_clamp)(product);
    V low = F(select)(product == clamped, F(fma)(y, log_low, F(cancel)(y, log_high, -product)), K(0));
    V rounded, r = F(exp_reduce)(clamped, &rounded) + low;
    V result = F(select)((y == 0) | (size == 1), K(1), F(scale)(F(exp_near_zero)(r), rounded));

    V half = y * K(0.5);
    M whole = F(rint)(y) == y, odd = whole & (F(rint)(half) != half);
    return F(nan_where)(~whole & (x < 0) & (x > -KR_INFINITY), F(flip)(result, (B)odd & (B)x));
}

/* One Newton step removes the error that the logarithm brings in. */
KR_INLINE V F(cbrt)(V x) {
    V a = F(abs)(x), y = F(exp2)(F(log2)(a) * K(1.0 / 3));
    y = F(fma)(a / (y * y) - y, K(1.0 / 3), y);
    return F(select)(y == y, F(flip)(y, (B)x), x);
}

KR_INLINE V F(hypot)(V x, V y) {
    const V up = K(PICK(0x1p90, 0x1p600)), down = K(PICK(0x1p-90, 0x1p-600));
    V a = F(abs)(x), b = F(abs)(y), larger = F(at_least)(a, b);
    M huge = larger > K(PICK(0x1p50, 0x1p400)), tiny = larger < K(PICK(0x1p-50, 0x1p-400));
    V in = F(select)(huge, down, F(select)(tiny, up, K(1))), out = (V)((B)K(1) + (B)K(1) - (B)in);
    V length = F(sqrt)(F(fma)(a * in, a * in, (b * in) * (b * in))) * out;
    return F(select)((a == KR_INFINITY) | (b == KR_INFINITY), K(KR_INFINITY), length);
}

#define KR_C_LIBRARY(name) PICK(__builtin_##name##f, __builtin_##name)

/* Whether the lanes in `mask` must be mended here and now; see kr_rare. */
KR_INLINE int F(must_mend)(M mask, kr_rare *rare) {
    if (!rare) return __builtin_expect(kr_any_rare(MARKS(mask)), 0);
    *rare |= MARKS(mask);
    return 0;
}

/* Whether `cancel` could overflow or underflow on the way to a - q b. */
KR_INLINE M F(out_of_reach)(V a, V b) {
#if KR_HAS_FMA
    return b == KR_INFINITY;
#else
    return (F(at_least)(a, b) > K(PICK(0x1p120, 0x1p1000))) | (b < K(PICK(0x1p-90, 0x1p-900)));
#endif
}

/* Exact. While the quotient is below UNIT its rounded floor is right or one too large. */
KR_INLINE V F(fmod)(V x, V y, kr_rare *rare) {
    V a = F(abs)(x), b = F(abs)(y), quotient = a / b;
    V left = F(cancel)(-F(floor)(quotient), b, a);
    V result = F(copysign)(F(select)(left < 0, left + b, left), x);
    M far = (quotient >= UNIT) | F(out_of_reach)(a, b);
    if (F(must_mend)(far, rare))
        KR_EACH_LANE if (far[lane]) result[lane] = KR_C_LIBRARY(fmod)(x[lane], y[lane]);
    return result;
}

KR_FLOOR_DIVIDE(F(floor_divide_one), R, KR_C_LIBRARY)

/* NumPy's steps give the true floor while the quotient is well below UNIT. */
KR_INLINE V F(floor_divide)(V x, V y, kr_rare *rare) {
    V quotient = x / y, whole = F(floor)(quotient);
    V result = F(select)(F(flip)(F(cancel)(-whole, y, x), (B)y) < 0, whole - 1, whole);
    M far = (F(abs)(quotient) >= UNIT / 4) | F(out_of_reach)(F(abs)(x), F(abs)(y));
    if (F(must_mend)(far, rare))
        KR_EACH_LANE if (far[lane]) result[lane] = F(floor_divide_one)(x[lane], y[lane]);
    return result;
}

/* Trigonometric functions and their inverses. Part of kr/real.h. */

#define KR_HALF_PI K(1.5707963267948966)

/* Sets the sine and cosine of x - n pi/2, which lies within about pi/4 of zero, and returns a
 * number that is n modulo 4. Right for |x| <= KR_ANGLE_LIMIT. */
KR_INLINE B F(quadrant)(V x, V *sine, V *cosine) {
    V rounded = F(fma)(x, K(0.63661977236758134), K(1.5 * UNIT)), n = rounded - K(1.5 * UNIT);
#if KR_HAS_FMA
#define KR_ANGLE_LIMIT K(PICK(0x1p18, 0x1p45))
    V r = F(fma)(n, -KR_HALF_PI, x);
    r = F(fma)(n, K(PICK(0x1.777a5cp-25, -0x1.1a62633145c07p-54)), r);
    r = F(fma)(n, K(PICK(0x1.ee59dap-50, 0x1.f1976b7ed8fbcp-110)), r);
#else
    /* Parts short enough for an exact product with n. Each step's rounding error is kept. */
#define KR_ANGLE_LIMIT K(PICK(0x1p12, 0x1p20))
    V first = x - n * K(PICK(0x1.922p0, 0x1.921fb544p0));
    V part = n * K(PICK(-0x1.2aep-18, 0x1.0b4611a6p-34)), second = first - part;
    V lost = (first - second) - part;
    part = n * K(PICK(-0x1.deap-31, 0x1.3198a2ep-69));
    V third = second - part;
    lost += (second - third) - part;
    V r = third + (lost - n * K(PICK(0x1.184698p-44, 0x1.b839a252049c1p-104)));
#endif
    V z = r * r;
    *sine = F(fma)(r * z, KR_POLY_SIN(z), r);
    *cosine = H(z, 1, H(z, -0.5, KR_POLY_COS(z)));
    return (B)rounded;
}

/* Larger angles need hundreds of digits of pi, which the C library has. */
#define KR_MEND_ANGLES(y, x, rare, function)                       \
    M far = F(abs)(x) > KR_ANGLE_LIMIT;                            \
    if (F(must_mend)(far, rare))                                   \
        KR_EACH_LANE if (far[lane]) y[lane] = (R)function(x[lane])

KR_INLINE M F(is_odd)(B n) { return (M)(n << (KR_BITS - 1)) < 0; }

KR_INLINE V F(sin)(V x, kr_rare *rare) {
    V s, c;
    B n = F(quadrant)(F(abs)(x), &s, &c);
    V y = F(flip)(F(select)(F(is_odd)(n), c, s), (n << (KR_BITS - 2)) ^ (B)x);
    KR_MEND_ANGLES(y, x, rare, __builtin_sin);
    return y;
}

KR_INLINE V F(cos)(V x, kr_rare *rare) {
    V s, c;
    B n = F(quadrant)(F(abs)(x), &s, &c);
    V y = F(flip)(F(select)(F(is_odd)(n), s, c), (n + 1) << (KR_BITS - 2));
    KR_MEND_ANGLES(y, x, rare, __builtin_cos);
    return y;
}

KR_INLINE V F(tan)(V x, kr_rare *rare) {
    V s, c;
    M odd = F(is_odd)(F(quadrant)(F(abs)(x), &s, &c));
    V y = F(flip)(F(select)(odd, c, s) / F(select)(odd, s, c), (B)odd ^ (B)x);
    KR_MEND_ANGLES(y, x, rare, __builtin_tan);
    return y;
}

/* The angle whose tangent is t in [0, 1], or 1 / t where `steep`. */
KR_INLINE V F(first_quadrant_angle)(V t, M steep) {
    V z = t * t, angle = F(fma)(t * z, KR_POLY_ARCTAN(z), t);
    return F(select)(steep, KR_HALF_PI - angle, angle);
}

KR_INLINE V F(arctan)(V x) {
    V a = F(abs)(x);
    return F(flip)(F(first_quadrant_angle)(F(at_most)(1 / a, a), a > 1), (B)x);
}

KR_INLINE V F(arctan2)(V y, V x) {
    V rise = F(abs)(y), run = F(abs)(x);
    V t = F(at_most)(rise, run) / F(at_least)(run, rise); /* each passes on one side's NaN */
    t = F(select)(rise == run, F(select)(run == 0, K(0), K(1)), t);
    V angle = F(first_quadrant_angle)(t, rise > run);
    return F(flip)(F(select)(F(signbit)(x), 2 * KR_HALF_PI - angle, angle), (B)y);
}

/* arcsin(a) where `small` (a <= 1/2); elsewhere arcsin(sqrt((1 - a) / 2)), which is arccos(a) / 2. */
KR_INLINE V F(arcsin_reduced)(V a, M small) {
    V z = F(select)(small, a * a, H(a, 0.5, K(-0.5))), s = F(select)(small, a, F(sqrt)(z));
    return F(fma)(s * z, KR_POLY_ARCSIN(z), s);
}

KR_INLINE V F(arcsin)(V x) {
    M small = F(abs)(x) <= K(0.5);
    V angle = F(arcsin_reduced)(F(abs)(x), small);
    return F(flip)(F(select)(small, angle, F(fma)(angle, K(-2), KR_HALF_PI)), (B)x);
}

KR_INLINE V F(arccos)(V x) {
    M small = F(abs)(x) <= K(0.5);
    V angle = F(flip)(F(arcsin_reduced)(F(abs)(x), small), (B)x);
    return F(select)(small, KR_HALF_PI - angle, F(fma)(angle, K(2), F(select)(x < 0, 2 * KR_HALF_PI, K(0))));
}

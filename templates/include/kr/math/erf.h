/* The error function and the normal distribution. Part of kr/real.h. */

KR_INLINE V F(erf)(V x) {
    V a = F(at_most)(K(PICK(4, 6)), F(abs)(x)), z = a * a;
    V inner = F(fma)(a, KR_POLY_ERF(z), a);
    V past = a - 1, rounded, r = F(exp_reduce)(KR_POLY_LOG_ERFC(past), &rounded);
    V outer = F(fma)(F(exp_near_zero)(r), -F(two_to)(rounded, 0), K(1));
    return F(flip)(F(select)(a < 1, inner, outer), (B)x);
}

/* The normal CDF. (1 + erf) / 2 would lose every digit of the left tail, so the tail is computed
 * itself, as exp(-x^2 / 2) t P(t - 1/2) with t = 1 / (1 + |x| / 4). */
KR_INLINE V F(ndtr)(V x) {
    V a = F(at_most)(K(PICK(14.5, 38.7)), F(abs)(x)), half = a * K(-0.5), exponent = a * half;
    V t = 4 / (a + 4), centred = t - K(0.5);
    V rounded, r = F(exp_reduce)(exponent, &rounded) + F(cancel)(a, half, -exponent);
    V tail = F(scale_down)(F(exp_near_zero)(r) * (t * KR_POLY_NORMAL_TAIL(centred)), rounded);
    return F(select)(x < 0, tail, 1 - tail);
}

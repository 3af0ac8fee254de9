/* The normal CDF to within 2e-7, for the GELU in a layer's epilogue. It is exactly 0 below -5.8125
 * and 1 above 5.4375. With AVX-512 it takes a third of the time of kr_ndtr_f32. */
#if KR_X86 == 512 && KR_LANES == 16

/* Entry n modulo 32 of row k is the coefficient of t^k in the quartic that meets the CDF of 3n/8 + t at the
 * Chebyshev points of |t| <= 3/16. Those for n = -16 and n = 15 are the constants instead. */
static const float kr_ndtr_quartics[5][32] __attribute__((aligned(64))) = {
    {5e-01f, 6.461698e-01f, 7.7337265e-01f, 8.697055e-01f, 9.331928e-01f, 9.6960366e-01f, 9.877755e-01f, 9.956676e-01f, 9.986501e-01f,
     9.996309e-01f, 9.999116e-01f, 9.9998146e-01f, 9.999966e-01f, 9.9999946e-01f, 9.9999994e-01f, 1e+00f, 0, 9.275399e-09f, 7.60496e-08f,
     5.440423e-07f, 3.397673e-06f, 1.8536737e-05f, 8.8417284e-05f, 3.6907845e-04f, 1.349898e-03f, 4.3324484e-03f, 1.2224473e-02f, 3.039636e-02f,
     6.68072e-02f, 1.3029452e-01f, 2.2662735e-01f, 3.5383025e-01f},
    {3.9893845e-01f, 3.718525e-01f, 3.0113748e-01f, 2.1187867e-01f, 1.2951985e-01f, 6.8787545e-02f, 3.1739835e-02f, 1.2723811e-02f,
     4.431422e-03f, 1.3408407e-03f, 3.524631e-04f, 8.049072e-05f, 1.5968577e-05f, 2.7521148e-06f, 4.120383e-07f, 0, 0, 5.3588202e-08f,
     4.120383e-07f, 2.7521148e-06f, 1.5968577e-05f, 8.049072e-05f, 3.524631e-04f, 1.3408407e-03f, 4.431422e-03f, 1.2723811e-02f, 3.1739835e-02f,
     6.8787545e-02f, 1.2951985e-01f, 2.1187867e-01f, 3.0113748e-01f, 3.718525e-01f},
    {0, -6.972182e-02f, -1.12925366e-01f, -1.19180106e-01f, -9.713845e-02f, -6.448767e-02f, -3.5707492e-02f, -1.6700605e-02f, -6.6477307e-03f,
     -2.2630636e-03f, -6.6106574e-04f, -1.6609066e-04f, -3.5954778e-05f, -6.715122e-06f, -1.0831362e-06f, 0, 0, 1.5100694e-07f, 1.0831362e-06f,
     6.715122e-06f, 3.5954778e-05f, 1.6609066e-04f, 6.6106574e-04f, 2.2630636e-03f, 6.6477307e-03f, 1.6700605e-02f, 3.5707492e-02f,
     6.448767e-02f, 9.713845e-02f, 1.19180106e-01f, 1.12925366e-01f, 6.972182e-02f},
    {-6.605392e-02f, -5.296519e-02f, -2.1963872e-02f, 9.149098e-03f, 2.6725788e-02f, 2.8695663e-02f, 2.1469688e-02f, 1.2534455e-02f,
     5.95769e-03f, 2.3541525e-03f, 7.8270416e-04f, 2.2063413e-04f, 5.3002776e-05f, 1.0891033e-05f, 1.9193872e-06f, 0, 0, 2.9072163e-07f,
     1.9193872e-06f, 1.0891033e-05f, 5.3002776e-05f, 2.2063413e-04f, 7.8270416e-04f, 2.3541525e-03f, 5.95769e-03f, 1.2534455e-02f,
     2.1469688e-02f, 2.8695663e-02f, 2.6725788e-02f, 9.149098e-03f, -2.1963872e-02f, -5.296519e-02f},
    {-1.2201615e-12f, 1.649826e-02f, 2.280506e-02f, 1.7167956e-02f, 6.099771e-03f, -2.7097936e-03f, -6.0936385e-03f, -5.4014465e-03f,
     -3.3286882e-03f, -1.5909214e-03f, -6.152881e-04f, -1.9674827e-04f, -5.2679203e-05f, -1.1907224e-05f, -2.2849188e-06f, 0, 0, 3.7375577e-07f,
     2.2849165e-06f, 1.1907222e-05f, 5.26792e-05f, 1.9674827e-04f, 6.152881e-04f, 1.5909214e-03f, 3.3286882e-03f, 5.4014465e-03f, 6.0936385e-03f,
     2.7097936e-03f, -6.099771e-03f, -1.7167956e-02f, -2.280506e-02f, -1.649826e-02f},
};

KR_INLINE vf32 kr_ndtr_coefficient(int power, vf32 entries) {
    vf32 low = kr_load_f32(kr_ndtr_quartics[power]);
    __asm__("vpermt2ps %2, %1, %0" : "+v"(low) : "v"(entries), KR_SOURCE(kr_load_f32(kr_ndtr_quartics[power] + 16)));
    return low;
}

KR_INLINE vf32 kr_quick_ndtr_f32(vf32 x) {
    const vf32 rounder = kr_splat_f32(0x1.8p23f); /* adding it leaves n in the low bits */
    x = kr_at_most_f32(kr_splat_f32(5.625f), kr_at_least_f32(kr_splat_f32(-6), x));
    const vf32 rounded = kr_fma_f32(x, kr_splat_f32(8.0f / 3), rounder), t = kr_fma_f32(rounded - rounder, kr_splat_f32(-0.375f), x);
    vf32 y = kr_ndtr_coefficient(4, rounded);
#pragma GCC unroll 4
    for (int power = 3; power >= 0; power--) y = kr_fma_f32(y, t, kr_ndtr_coefficient(power, rounded));
    return y;
}

#else
KR_INLINE vf32 kr_quick_ndtr_f32(vf32 x) { return kr_ndtr_f32(x); }
#endif

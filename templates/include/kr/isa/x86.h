/* Floating-point primitives on AVX2 and AVX-512. Part of kr/real.h; kr/isa/portable.h defines them. */

#define KR_PACKED(instruction) instruction PICK("ps ", "pd ")
#ifdef __AVX512VL__
#define KR_ROUND KR_PACKED("vrndscale")
#else
#define KR_ROUND KR_PACKED("vround")
#endif
#define KR_UNARY(name, instruction)                                  \
    KR_INLINE V F(name)(V x) {                                       \
        V y;                                                         \
        __asm__(instruction "%1, %0" : "=v"(y) : "v"(x));            \
        return y;                                                    \
    }
#define KR_BINARY(name, instruction)                                       \
    KR_INLINE V F(name)(V a, V b) {                                        \
        V y;                                                               \
        __asm__(instruction "%2, %1, %0" : "=v"(y) : "v"(a), KR_SOURCE(b)); \
        return y;                                                          \
    }

KR_UNARY(sqrt, KR_PACKED("vsqrt"))
KR_UNARY(rint, KR_ROUND "$8, ")
KR_UNARY(floor, KR_ROUND "$9, ")
KR_UNARY(ceil, KR_ROUND "$10, ")
KR_UNARY(trunc, KR_ROUND "$11, ")
KR_BINARY(at_most, KR_PACKED("vmin"))
KR_BINARY(at_least, KR_PACKED("vmax"))

#if KR_X86 == 512
KR_BINARY(scalef, KR_PACKED("vscalef"))
KR_UNARY(getexp, KR_PACKED("vgetexp"))
KR_UNARY(getmant, KR_PACKED("vgetmant") "$12, ") /* in [1, 2), or NaN below zero */
#endif

KR_INLINE V F(fma)(V a, V b, V c) {
#ifdef __clang__
#pragma clang fp contract(on)
    return a * b + c;
#else
    /* A builtin leaves the choice among the three operand orders to the register allocator. */
#if KR_LANES * KR_BITS == 512
    return PICK(__builtin_ia32_vfmaddps512_mask, __builtin_ia32_vfmaddpd512_mask)(a, b, c, -1, 4);
#elif KR_LANES * KR_BITS == 256
    return PICK(__builtin_ia32_vfmaddps256, __builtin_ia32_vfmaddpd256)(a, b, c);
#else
    return __builtin_ia32_vfmaddps(a, b, c);
#endif
#endif
}

KR_INLINE V F(cancel)(V a, V b, V c) { return F(fma)(a, b, c); }

#undef KR_ROUND

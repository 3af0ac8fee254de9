/* The vocabulary of a kernel with 16-bit lanes. Part of kr/vector.h. Bytes travel as vi16. */

KR_VECTOR_TYPE(i16)
KR_VECTOR_TYPE(u16)
typedef vi16 vm16;
KR_COMPUTING_TYPE(i16, m16)
KR_COMPUTING_TYPE(u16, m16)

#if KR_X86
#define KR_BYTE_LOAD(T, INSTRUCTION)                                                  \
    KR_INLINE vi16 kr_load_##T(const void *from) {                                    \
        vi16 y;                                                                       \
        __asm__(INSTRUCTION " %1, %0" : "=v"(y) : "m"(*(const kr_packed_##T *)from)); \
        return y;                                                                     \
    }
#else
#define KR_BYTE_LOAD(T, INSTRUCTION) \
    KR_INLINE vi16 kr_load_##T(const void *from) { return __builtin_convertvector(*(const kr_packed_##T *)from, vi16); }
#endif
KR_BYTE_LOAD(i8, "vpmovsxbw")
KR_BYTE_LOAD(u8, "vpmovzxbw")

KR_INLINE void kr_store_u8(void *to, vi16 x) { *(kr_packed_u8 *)to = __builtin_convertvector(x, vu8); }
#define kr_store_i8 kr_store_u8

/* The high half of each product. */
KR_INLINE vu16 kr_multiply_high(vu16 a, vu16 b) {
#if KR_X86
    __asm__("vpmulhuw %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
#else
    KR_EACH_LANE a[lane] = (kr_u32)a[lane] * b[lane] >> 16;
#endif
    return a;
}

/* a / b for b > 0. The compiler moves the reciprocal out of a loop in which b does not change. */
KR_INLINE vu16 kr_quotient_u16(vu16 a, vu16 b) {
    typedef kr_i32 pairs __attribute__((vector_size(KR_VECTOR_BYTES)));
    typedef kr_u32 unsigned_pairs __attribute__((vector_size(KR_VECTOR_BYTES)));
    typedef kr_f32 reals __attribute__((vector_size(KR_VECTOR_BYTES)));
#define KR_RECIPROCALS(x) __builtin_convertvector(65535 / __builtin_convertvector((x) & 0xffff, reals), pairs)
    const vu16 low = (vu16)KR_RECIPROCALS((pairs)b), high = (vu16)KR_RECIPROCALS((pairs)b >> 16);
    const vu16 near = kr_multiply_high(a, low | (vu16)((unsigned_pairs)high << 16)); /* at most 1 short */
    return near - (vu16)(a - near * b >= b);
}

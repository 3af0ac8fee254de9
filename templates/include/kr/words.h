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

/* Conversions between vector types, and the loads and stores of types narrower than 32 bits.
 * Part of kr/vector.h. Narrow integers travel as vi32, and halves as vf32. */

#define KR_CONVERSION(TO, FROM) \
    KR_INLINE v##TO kr_##TO##_from_##FROM(v##FROM x) { return __builtin_convertvector(x, v##TO); }

#if KR_X86 /* GCC converts between widths in halves, or lane by lane */
#define KR_RESIZE(TO, FROM, INSTRUCTION)                       \
    KR_INLINE v##TO kr_##TO##_from_##FROM(v##FROM x) {         \
        v##TO y;                                               \
        __asm__(INSTRUCTION " %1, %0" : "=v"(y) : "v"(x));     \
        return y;                                              \
    }
#define KR_WIDENING_LOAD(T, INSTRUCTION)                                              \
    KR_INLINE vi32 kr_load_##T(const void *from) {                                    \
        vi32 y;                                                                       \
        __asm__(INSTRUCTION " %1, %0" : "=v"(y) : "m"(*(const kr_packed_##T *)from)); \
        return y;                                                                     \
    }
#else
#define KR_RESIZE(TO, FROM, INSTRUCTION) KR_CONVERSION(TO, FROM)
#define KR_WIDENING_LOAD(T, INSTRUCTION)                              \
    KR_INLINE vi32 kr_load_##T(const void *from) {                    \
        return __builtin_convertvector(*(const kr_packed_##T *)from, vi32); \
    }
#endif

KR_CONVERSION(f32, i32)
KR_CONVERSION(i32, f32)
KR_CONVERSION(f32, u32)
KR_WIDENING_LOAD(i8, "vpmovsxbd")
KR_WIDENING_LOAD(u8, "vpmovzxbd")
KR_WIDENING_LOAD(i16, "vpmovsxwd")
KR_WIDENING_LOAD(u16, "vpmovzxwd")

#if KR_LANE_BYTES == 8
KR_RESIZE(f64, f32, "vcvtps2pd")
KR_RESIZE(f32, f64, "vcvtpd2ps")
KR_RESIZE(f64, i32, "vcvtdq2pd")
KR_RESIZE(i32, f64, "vcvttpd2dq")
KR_RESIZE(i64, i32, "vpmovsxdq")
KR_RESIZE(i64, u32, "vpmovzxdq")
KR_CONVERSION(i64, f64)
KR_CONVERSION(u64, f64)
KR_CONVERSION(f32, i64)
KR_CONVERSION(f32, u64)

#if KR_X86 == 256
KR_INLINE vi32 kr_i32_from_i64(vi64 x) {
    vi32 high, y;
    __asm__("vextracti128 $1, %1, %0" : "=x"(high) : "x"(x));
    __asm__("vshufps $0x88, %2, %x1, %0" : "=x"(y) : "x"(x), "x"(high));
    return y;
}
#else
KR_RESIZE(i32, i64, "vpmovqd")
#endif

#if KR_X86 == 256
/* AVX2 has no such instructions. Each half becomes a significand, and only the last sum rounds. */
KR_INLINE vf64 kr_from_halves(vu64 x, kr_u64 sign, kr_f64 offset) {
    vf64 high = (vf64)((x >> 32) ^ (0x4530000000000000u | sign));
    vf64 low = (vf64)((x & 0xffffffffu) | 0x4330000000000000u);
    return (high - (0x1p84 + 0x1p52 + offset)) + low;
}
KR_INLINE vf64 kr_f64_from_i64(vi64 x) { return kr_from_halves((vu64)x, 1u << 31, 0x1p63); }
KR_INLINE vf64 kr_f64_from_u64(vu64 x) { return kr_from_halves(x, 0, 0); }
#else
KR_CONVERSION(f64, i64)
KR_CONVERSION(f64, u64)
#endif

/* Cuts to 13 digits, the last of which is set if any were lost, so that rounding on to a half is as if
 * done once. So few digits are exact in a float, even where bfloat16 is subnormal. */
KR_INLINE vf32 kr_narrow_f64(vf64 x) {
    const kr_u64 lost = (1ull << 40) - 1;
    return kr_f32_from_f64((vf64)(((vu64)x | (((vu64)x & lost) + lost)) & ~lost));
}
#endif

#if KR_X86 == 256
typedef kr_i64 kr_order __attribute__((vector_size(KR_LANES * 4)));

/* Picks bytes from each 16 of x. The order is for the first 8 of each, and the rest repeat them. */
KR_INLINE vi32 kr_pick_bytes(vi32 x, kr_i64 order) {
    __asm__("vpshufb %2, %1, %0" : "=x"(x) : "x"(x), "x"(order - (kr_order){0}));
    return x;
}
#define KR_LOW_WORDS 0x0d0c090805040100
#define KR_LOW_BYTES 0x0c0804000c080400
#endif

/* The narrowing stores keep each lane's low bits. */
KR_INLINE void kr_store_u16(void *to, vi32 x) {
#if KR_X86 == 512
    __asm__("vpmovdw %1, %0" : "=m"(*(kr_packed_u16 *)to) : "v"(x));
#elif KR_X86 && KR_LANES == 8
    x = kr_pick_bytes(x, KR_LOW_WORDS);
    __asm__("vpermq $8, %1, %1; vmovdqu %x1, %0" : "=m"(*(kr_packed_u16 *)to), "+x"(x));
#elif KR_X86
    __asm__("vmovq %1, %0" : "=m"(*(kr_packed_u16 *)to) : "x"(kr_pick_bytes(x, KR_LOW_WORDS)));
#else
    *(kr_packed_u16 *)to = __builtin_convertvector(x, vu16);
#endif
}

KR_INLINE void kr_store_u8(void *to, vi32 x) {
#if KR_X86 == 512
    __asm__("vpmovdb %1, %0" : "=m"(*(kr_packed_u8 *)to) : "v"(x));
#elif KR_X86 && KR_LANES == 8
    x = kr_pick_bytes(x, KR_LOW_BYTES);
    x = __builtin_shufflevector(x, x, 0, 4, 0, 4, 0, 4, 0, 4);
    __asm__("vmovq %x1, %0" : "=m"(*(kr_packed_u8 *)to) : "x"(x));
#elif KR_X86
    __asm__("vmovd %1, %0" : "=m"(*(kr_packed_u8 *)to) : "x"(kr_pick_bytes(x, KR_LOW_BYTES)));
#else
    *(kr_packed_u8 *)to = __builtin_convertvector(x, vu8);
#endif
}

#define kr_store_i8 kr_store_u8
#define kr_store_i16 kr_store_u16

KR_INLINE vf32 kr_load_bf16(const void *from) { return (vf32)((vu32)kr_load_u16(from) << 16); }

KR_INLINE void kr_store_bf16(void *to, vf32 x) {
    vu32 bits = (vu32)x, nearest = bits + 0x7fff + ((bits >> 16) & 1);
    kr_store_u16(to, (vi32)(kr_select_u32(x != x, bits | 0x400000, nearest) >> 16));
}

#if KR_X86
KR_INLINE vf32 kr_load_f16(const void *from) {
    vf32 x;
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "m"(*(const kr_packed_u16 *)from));
    return x;
}

KR_INLINE void kr_store_f16(void *to, vf32 x) {
    __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(kr_packed_u16 *)to) : "v"(x));
}
#else
KR_INLINE vf32 kr_load_f16(const void *from) {
    vi32 half = kr_load_u16(from), size = half & 0x7fff;
    vi32 normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    vf32 x = kr_select_f32(size < 0x400, kr_f32_from_i32(size) * 0x1p-24f, (vf32)normal);
    return (vf32)((vu32)x | (vu32)(half ^ size) << 16);
}

KR_INLINE void kr_store_f16(void *to, vf32 x) {
    vi32 size = (vi32)x & 0x7fffffff;
    vi32 normal = (vi32)((vu32)size - (112 << 23) + 0xfff + (((vu32)size >> 13) & 1)) >> 13;
    vi32 subnormal = (vi32)((vf32)size + 0.5f) - 0x3f000000; /* the last place of 0.5 is 2^-24 */
    vi32 half = kr_select_i32(size < (113 << 23), subnormal, normal);
    half = kr_select_i32(size >= (143 << 23), 0x7c00 | ((x != x) & 0x200), half);
    kr_store_u16(to, half | (((vi32)x >> 16) & 0x8000));
}
#endif

#define KR_ROUND_THROUGH(T)                 \
    KR_INLINE vf32 kr_as_##T##_f32(vf32 x) { \
        vu16 stored;                        \
        kr_store_##T(&stored, x);           \
        return kr_load_##T(&stored);        \
    }
KR_ROUND_THROUGH(f16)
KR_ROUND_THROUGH(bf16)

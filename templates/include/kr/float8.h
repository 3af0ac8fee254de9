/* The 8-bit floats, for the CPU and CUDA, after the place's vocabulary. They are stored as bits and
 * computed as kr_f32. As in ml_dtypes, an overflow is infinite in e5m2, and NaN in e4m3. */
#ifndef KR_FLOAT8_H
#define KR_FLOAT8_H

#ifdef KR_LANES
#define KR_BITS_OF(x) (vi32)(x)
#define KR_FLOAT_OF(bits) (vf32)(bits)
#define KR_FLOAT8_MEMORY(T)                                                                           \
    KR_INLINE vf32 kr_load_##T(const void *from) { return kr_decode_##T(kr_load_u8(from)); }          \
    KR_INLINE void kr_store_##T(void *to, vf32 x) { kr_store_u8(to, kr_encode_##T(x)); }
#else
#define KR_BITS_OF kr_reinterpret_f32
#define KR_FLOAT_OF kr_reinterpret_i32
#define KR_FLOAT8_MEMORY(T)                                                  \
    KR_INLINE vf32 kr_widen_##T(kr_##T bits) { return kr_decode_##T(bits); } \
    KR_INLINE kr_##T kr_stored_##T(vf32 x) { return (kr_##T)kr_encode_##T(x); }
#endif

/* DIGITS follow the point, and BEYOND is the first code that is not finite. The last place of ROUNDER
 * is the least subnormal, so adding it rounds as the type does there. */
#define KR_FLOAT8(T, DIGITS, BIAS, BEYOND, ROUNDER)                                                    \
    typedef kr_u8 kr_##T;                                                                              \
    KR_INLINE vf32 kr_decode_##T(vi32 code) {                                                          \
        const vi32 size = code & 0x7f, normal = (size << (23 - DIGITS)) + ((127 - BIAS) << 23);        \
        const vf32 subnormal = KR_FLOAT_OF(KR_BITS_OF(kr_splat_f32(ROUNDER)) + size) - ROUNDER;        \
        vi32 bits = kr_select_i32(size < (1 << DIGITS), KR_BITS_OF(subnormal), normal);                \
        bits = kr_select_i32(size >= BEYOND, (size & 3) << 21 | 0x7f800000, bits);                     \
        return KR_FLOAT_OF(bits | (vi32)((vu32)(code ^ size) << 24));                                  \
    }                                                                                                  \
    KR_INLINE vi32 kr_encode_##T(vf32 x) {                                                             \
        const vi32 size = KR_BITS_OF(x) & 0x7fffffff, is_odd = size >> (23 - DIGITS) & 1;              \
        const vi32 normal = (size - ((127 - BIAS) << 23) + ((1 << (22 - DIGITS)) - 1) + is_odd) >> (23 - DIGITS); \
        const vi32 subnormal = KR_BITS_OF(KR_FLOAT_OF(size) + ROUNDER) & 0xff;                         \
        vi32 code = kr_select_i32(size < ((128 - BIAS) << 23), subnormal, normal);                     \
        code = kr_select_i32(code < BEYOND, code, kr_splat_i32(BEYOND));                               \
        return code | kr_select_i32(x != x, kr_splat_i32(2), kr_splat_i32(0)) | (KR_BITS_OF(x) >> 24 & 0x80); \
    }                                                                                                  \
    KR_INLINE vf32 kr_as_##T##_f32(vf32 x) { return kr_decode_##T(kr_encode_##T(x)); }                 \
    KR_FLOAT8_MEMORY(T)

KR_FLOAT8(f8e4m3, 3, 7, 0x7f, 0x1p14f)
KR_FLOAT8(f8e5m2, 2, 15, 0x7c, 0x1p7f)

#endif

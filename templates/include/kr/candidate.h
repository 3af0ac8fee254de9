/* A float with its position, for argmax, for the CPU and CUDA, after the place's vocabulary.
 * In memory it is an int64 that is larger for a larger value, or NaN, and then for an earlier position. */
#ifndef KR_CANDIDATE_H
#define KR_CANDIDATE_H

typedef struct {
    vi32 position;
    vf32 value;
} vk32;

KR_INLINE vk32 kr_candidate_f32(vi32 position, vf32 value) {
    const vk32 made = {position, value};
    return made;
}

/* The high half of that int64. Adding 0 makes the two zeros one. */
KR_INLINE vi32 kr_order_of(vf32 x) {
#ifdef KR_LANES
    const vi32 bits = (vi32)(x + 0.0f);
    return kr_select_i32(x != x, kr_splat_i32(0x7fffffff), bits ^ (bits >> 31 & 0x7fffffff));
#else
    const vi32 bits = (vi32)kr_reinterpret_f32(x + 0.0f);
    return x != x ? 0x7fffffff : bits ^ (bits >> 31 & 0x7fffffff);
#endif
}

#ifndef KR_LANES
KR_INLINE vi64 kr_i64_from_k32(vk32 x) { return (vi64)((vu64)(vu32)kr_order_of(x.value) << 32 | (vu32)~x.position); }
#elif KR_LANE_BYTES == 8
KR_INLINE vi64 kr_i64_from_k32(vk32 x) {
    return (vi64)((vu64)kr_i64_from_i32(kr_order_of(x.value)) << 32) | kr_i64_from_u32((vu32)~x.position);
}
#endif

#endif

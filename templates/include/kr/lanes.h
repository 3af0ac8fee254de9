/* Sets of lanes, for a formula with control flow. Part of kr/control.h.
 *
 * Such a formula is mostly comparisons and choices. With AVX-512 a set is therefore bits in a mask
 * register, which GCC does not arrange by itself. Elsewhere it is the vocabulary's mask.
 *   kr_m32, kr_m64        a set, from values of that width
 *   kr_less_T ...         comparisons
 *   kr_pick_T             a choice by a set
 *   kr_m32_from_m64 ...   the same set, for values of the other width
 *   kr_lanes_M            a set in a form that does not depend on the width, for kr_any_lane */

#if KR_X86 == 512 && !defined(__clang__)

#if KR_LANES == 8
typedef kr_u8 kr_m32, kr_m64;
#define KR_BY_WIDTH(narrow, wide) narrow
#else
typedef kr_u16 kr_m32;
#define KR_BY_WIDTH(narrow, wide) wide
#endif
typedef long long kr_quads __attribute__((vector_size(64)));

#define KR_COMPARE_f32(a, b, how) \
    KR_BY_WIDTH(__builtin_ia32_cmpps256_mask(a, b, how, -1), __builtin_ia32_cmpps512_mask(a, b, how, -1, 4))
#define KR_COMPARE_i32(a, b, how) KR_BY_WIDTH(__builtin_ia32_cmpd256_mask, __builtin_ia32_cmpd512_mask)(a, b, how, -1)
#define KR_COMPARE_u32(a, b, how) \
    KR_BY_WIDTH(__builtin_ia32_ucmpd256_mask, __builtin_ia32_ucmpd512_mask)((vi32)a, (vi32)b, how, -1)
#define KR_COMPARE_f64(a, b, how) __builtin_ia32_cmppd512_mask(a, b, how, -1, 4)
#define KR_COMPARE_i64(a, b, how) __builtin_ia32_cmpq512_mask((kr_quads)a, (kr_quads)b, how, -1)
#define KR_COMPARE_u64(a, b, how) __builtin_ia32_ucmpq512_mask((kr_quads)a, (kr_quads)b, how, -1)
#define KR_COMPARE(T, M, a, b, symbol, predicate) KR_COMPARE_##T(a, b, predicate)

#define KR_PICK_f32(m, yes, no) KR_BY_WIDTH(__builtin_ia32_blendmps_256_mask, __builtin_ia32_blendmps_512_mask)(no, yes, m)
#define KR_PICK_i32(m, yes, no) KR_BY_WIDTH(__builtin_ia32_blendmd_256_mask, __builtin_ia32_blendmd_512_mask)(no, yes, m)
#define KR_PICK_u32(m, yes, no) (vu32) KR_PICK_i32(m, (vi32)yes, (vi32)no)
#define KR_PICK_f64(m, yes, no) __builtin_ia32_blendmpd_512_mask(no, yes, m)
#define KR_PICK_i64(m, yes, no) (vi64) __builtin_ia32_blendmq_512_mask((kr_quads)no, (kr_quads)yes, m)
#define KR_PICK_u64(m, yes, no) (vu64) KR_PICK_i64(m, yes, no)
#define KR_PICK(T, m, yes, no) KR_PICK_##T(m, yes, no)

#define kr_m32_from_m64(set) (set)
#define kr_m64_from_m32(set) (set)
#define kr_set_of(bits, mask) kr_less_i##bits(mask, kr_splat_i##bits(0))
#define kr_lanes_m32(set) (kr_m32)(set)
#define kr_lanes_m64(set) (kr_m32)(set)
#define kr_any_lane(lanes) ((lanes) != 0)

#else

typedef vm32 kr_m32;
#if KR_LANE_BYTES == 8
typedef vm64 kr_m64;
#endif
#define KR_COMPARE(T, M, a, b, symbol, predicate) (v##M)(a symbol b)
#define KR_PICK(T, m, yes, no) kr_select_##T(m, yes, no)
#define kr_m32_from_m64 kr_i32_from_i64
#define kr_m64_from_m32 kr_i64_from_i32
#define kr_set_of(bits, mask) (mask)
#ifdef KR_LANES
#define kr_lanes_m32 kr_marks_m32
#define kr_lanes_m64 kr_marks_m64
#define kr_any_lane kr_any_rare
#else
#define kr_lanes_m32(set) (set)
#define kr_lanes_m64(set) (set)
#define kr_any_lane(lanes) (lanes)
#endif

#endif

/* The numbers are x86's predicates, which are the same for integers and floats. */
#define KR_SETS(T, M)                                                                          \
    KR_INLINE kr_##M kr_equal_##T(v##T a, v##T b) { return KR_COMPARE(T, M, a, b, ==, 0); }      \
    KR_INLINE kr_##M kr_less_##T(v##T a, v##T b) { return KR_COMPARE(T, M, a, b, <, 1); }        \
    KR_INLINE kr_##M kr_less_equal_##T(v##T a, v##T b) { return KR_COMPARE(T, M, a, b, <=, 2); } \
    KR_INLINE kr_##M kr_not_equal_##T(v##T a, v##T b) { return KR_COMPARE(T, M, a, b, !=, 4); }  \
    KR_INLINE v##T kr_pick_##T(kr_##M set, v##T yes, v##T no) { return KR_PICK(T, set, yes, no); }

KR_SETS(i32, m32)
KR_SETS(u32, m32)
KR_SETS(f32, m32)
#if KR_LANE_BYTES == 8
KR_SETS(i64, m64)
KR_SETS(u64, m64)
KR_SETS(f64, m64)
#endif

/* The vocabulary of kr/vector.h for a CUDA thread, whose "vector" is one value.
 * Math is the CUDA math library's. Everything has internal linkage. */
#ifndef KR_CUDA_SCALAR_CUH
#define KR_CUDA_SCALAR_CUH

#ifdef __CUDACC_RTC__ /* NVRTC does not predefine these */
#define __INT8_TYPE__ signed char
#define __UINT8_TYPE__ unsigned char
#define __INT16_TYPE__ short
#define __UINT16_TYPE__ unsigned short
#define __INT32_TYPE__ int
#define __UINT32_TYPE__ unsigned
#define __INT64_TYPE__ long
#define __UINT64_TYPE__ unsigned long
#else
#include <cuda_runtime.h>
#endif

#include "kr/abi.h"

#ifdef __CUDACC_RTC__
#define KR_INLINE static __device__ __forceinline__
#define KR_INFINITY __int_as_float(0x7f800000)
#define KR_NAN __int_as_float(0x7fc00000)
#else
#define KR_INLINE static __device__ __forceinline__ __attribute__((unused))
#define KR_INFINITY __builtin_huge_valf()
#define KR_NAN __builtin_nanf("")
#endif
#define KR_LANE_BYTES 8
#define KR_X86 0
#define KR_ANY(M, mask) (mask)
#define kr_not(mask) (!(mask))

typedef bool vm32, vm64;

#define KR_TYPE(T)                                         \
    typedef kr_##T v##T;                                   \
    KR_INLINE v##T kr_splat_##T(v##T x) { return x; }      \
    KR_INLINE v##T kr_widen_##T(kr_##T x) { return x; }    \
    KR_INLINE kr_##T kr_stored_##T(v##T x) { return x; }   \
    KR_INLINE v##T kr_select_##T(bool mask, v##T yes, v##T no) { return mask ? yes : no; }
KR_TYPE(i32)
KR_TYPE(u32)
KR_TYPE(i64)
KR_TYPE(u64)
KR_TYPE(f32)
KR_TYPE(f64)

#define KR_NARROW_TYPE(T)                               \
    KR_INLINE vi32 kr_widen_##T(kr_##T x) { return x; } \
    KR_INLINE kr_##T kr_stored_##T(vi32 x) { return (kr_##T)x; }
KR_NARROW_TYPE(i8)
KR_NARROW_TYPE(u8)
KR_NARROW_TYPE(i16)
KR_NARROW_TYPE(u16)

#include "kr/integer.h"

/* PTX, because <cuda_fp16.h> and <cuda_bf16.h> would double the time to compile. */
#ifdef __CUDACC__
KR_INLINE vf32 kr_widen_f16(kr_f16 half) {
    vf32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

KR_INLINE kr_f16 kr_stored_f16(vf32 x) {
    kr_f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}
#endif

KR_INLINE vf32 kr_widen_bf16(kr_bf16 half) { return __uint_as_float((kr_u32)half << 16); }

KR_INLINE kr_bf16 kr_stored_bf16(vf32 x) {
#if __CUDA_ARCH__ >= 800
    kr_bf16 half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
#else
    const kr_u32 bits = __float_as_uint(x);
    return (kr_bf16)((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

KR_INLINE vf32 kr_as_f16_f32(vf32 x) { return kr_widen_f16(kr_stored_f16(x)); }
KR_INLINE vf32 kr_as_bf16_f32(vf32 x) { return kr_widen_bf16(kr_stored_bf16(x)); }

/* Rounds to an odd significand when inexact, so that rounding on to a half is as if done once. */
KR_INLINE vf32 kr_narrow_f64(vf64 x) {
    const vf32 nearest = (vf32)x;
    return __uint_as_float((__float_as_uint(nearest) - (fabs((vf64)nearest) > fabs(x))) | (nearest != x));
}

/* Each gives its operand's bits as the other kind of number. */
KR_INLINE vi32 kr_reinterpret_f32(vf32 x) { return (vi32)__float_as_uint(x); }
KR_INLINE vf32 kr_reinterpret_i32(vi32 x) { return __uint_as_float((vu32)x); }
KR_INLINE vi64 kr_reinterpret_f64(vf64 x) { return __double_as_longlong(x); }
KR_INLINE vf64 kr_reinterpret_i64(vi64 x) { return __longlong_as_double(x); }

KR_INLINE vf32 kr_fma_f32(vf32 a, vf32 b, vf32 c) { return fma(a, b, c); }
KR_INLINE vf64 kr_fma_f64(vf64 a, vf64 b, vf64 c) { return fma(a, b, c); }
#define kr_cancel_f32 kr_fma_f32
#define kr_cancel_f64 kr_fma_f64

#define KR_UNARY(name, function)                                  \
    KR_INLINE vf32 kr_##name##_f32(vf32 x) { return function##f(x); } \
    KR_INLINE vf64 kr_##name##_f64(vf64 x) { return function(x); }
#define KR_BINARY(name, function)                                                \
    KR_INLINE vf32 kr_##name##_f32(vf32 x, vf32 y) { return function##f(x, y); } \
    KR_INLINE vf64 kr_##name##_f64(vf64 x, vf64 y) { return function(x, y); }

KR_UNARY(abs, fabs) KR_UNARY(sqrt, sqrt) KR_UNARY(cbrt, cbrt)
KR_UNARY(rint, rint) KR_UNARY(floor, floor) KR_UNARY(ceil, ceil) KR_UNARY(trunc, trunc)
KR_UNARY(exp, exp) KR_UNARY(exp2, exp2) KR_UNARY(expm1, expm1)
KR_UNARY(log, log) KR_UNARY(log2, log2) KR_UNARY(log10, log10) KR_UNARY(log1p, log1p)
KR_UNARY(sin, sin) KR_UNARY(cos, cos) KR_UNARY(tan, tan)
KR_UNARY(arcsin, asin) KR_UNARY(arccos, acos) KR_UNARY(arctan, atan)
KR_UNARY(sinh, sinh) KR_UNARY(cosh, cosh) KR_UNARY(tanh, tanh)
KR_UNARY(arcsinh, asinh) KR_UNARY(arccosh, acosh) KR_UNARY(arctanh, atanh)
KR_UNARY(erf, erf) KR_UNARY(ndtr, normcdf)
KR_BINARY(copysign, copysign) KR_BINARY(power, pow) KR_BINARY(arctan2, atan2)
KR_BINARY(hypot, hypot) KR_BINARY(fmod, fmod)

#include "kr/floor_divide.h"
#define KR_OVERLOADED(name) name
KR_FLOOR_DIVIDE(kr_floor_divide_f32, vf32, KR_OVERLOADED)
KR_FLOOR_DIVIDE(kr_floor_divide_f64, vf64, KR_OVERLOADED)

#define KR_REAL(T)                                                                     \
    KR_INLINE bool kr_signbit_##T(v##T x) { return kr_copysign_##T(1, x) < 0; }        \
    KR_INLINE v##T kr_at_most_##T(v##T bound, v##T x) { return bound < x ? bound : x; }  \
    KR_INLINE v##T kr_at_least_##T(v##T bound, v##T x) { return bound > x ? bound : x; } \
    KR_INLINE v##T kr_minimum_##T(v##T a, v##T b) { return a < b || a != a ? a : b; }  \
    KR_INLINE v##T kr_maximum_##T(v##T a, v##T b) { return a > b || a != a ? a : b; }  \
    KR_INLINE v##T kr_expit_##T(v##T x) {                                              \
        const v##T e = kr_exp_##T(-kr_abs_##T(x));                                     \
        return (x < 0 ? e : 1) / (e + 1);                                              \
    }
KR_REAL(f32)
KR_REAL(f64)

#endif

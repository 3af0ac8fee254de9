/* Floating-point operations and math for one real type, after kr/vector.h.
 *
 * The including source defines KR_BITS (32 or 64), and KR_WITH_MATH for the transcendental
 * functions; it may include this file once for each width. The files below are written once for
 * both widths, in these short names:
 *   R, V, M, B     the scalar, its vector, its mask, and the vector of its bits
 *   F(name)        kr_name_f32 or kr_name_f64
 *   K(x)           a constant in every lane
 *   PICK(a, b)     a for float32, b for float64 */

#if KR_BITS == 32
#define PICK(narrow, wide) narrow
#define F(name) kr_##name##_f32
#else
#define PICK(narrow, wide) wide
#define F(name) kr_##name##_f64
#endif
#define R PICK(kr_f32, kr_f64)
#define V PICK(vf32, vf64)
#define M PICK(vm32, vm64)
#define B PICK(vu32, vu64)
#define K(x) F(splat)((R)(x))
#define MARKS PICK(kr_marks_m32, kr_marks_m64)
#define MANTISSA PICK(23, 52)
#define BIAS PICK(127, 1023)
#define SIGN PICK(0x80000000u, 0x8000000000000000u)
#define UNIT PICK(0x1p23f, 0x1p52) /* from here up, every value is an integer */
/* Adding this rounds to an integer n, and leaves n + 2 * BIAS in the low bits. */
#define ROUNDER (1.5 * UNIT + 2 * BIAS)

KR_INLINE V F(abs)(V x) { return (V)((B)x & ~SIGN); }
KR_INLINE V F(flip)(V x, B sign) { return (V)((B)x ^ (sign & SIGN)); }
KR_INLINE V F(copysign)(V size, V sign) { return F(flip)(F(abs)(size), (B)sign); }
KR_INLINE M F(signbit)(V x) { return (M)x < 0; }
KR_INLINE V F(nan_where)(M mask, V x) { return (V)((M)x | mask); }

#if KR_X86
#include "kr/isa/x86.h"
#else
#include "kr/isa/portable.h"
#endif
#include "kr/isa/exponent.h"

KR_INLINE V F(minimum)(V a, V b) { return F(nan_where)(a != a, F(at_most)(a, b)); }
KR_INLINE V F(maximum)(V a, V b) { return F(nan_where)(a != a, F(at_least)(a, b)); }

#ifdef KR_WITH_MATH
#define H(x, coefficient, rest) F(fma)(rest, x, K(coefficient))
#include "kr/floor_divide.h"
#include "kr/math/polynomials.h"
#include "kr/math/exp.h"
#include "kr/math/log.h"
#include "kr/math/power.h"
#include "kr/math/trigonometric.h"
#include "kr/math/erf.h"
#undef H
#endif

#undef PICK
#undef F
#undef R
#undef V
#undef M
#undef B
#undef K
#undef MARKS
#undef MANTISSA
#undef BIAS
#undef SIGN
#undef UNIT
#undef ROUNDER
#undef KR_BITS

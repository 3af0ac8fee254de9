/* A power whose exponent is one run-time number, for the CPU and CUDA, after their math.
 * As in NumPy, the usual exponents take the exact short way, so -inf ** 0.5 is NaN. */
#ifndef KR_NUMBER_POWER_H
#define KR_NUMBER_POWER_H

#ifdef KR_LANES
#define KR_FIRST_LANE(x) (x)[0]
#else
#define KR_FIRST_LANE(x) (x)
#endif

#define KR_NUMBER_POWER(T, x, y)                  \
    (KR_FIRST_LANE(y) == 2      ? (x) * (x)       \
     : KR_FIRST_LANE(y) == 1    ? (x)             \
     : KR_FIRST_LANE(y) == 0.5f ? kr_sqrt_##T(x)  \
     : KR_FIRST_LANE(y) == -1   ? 1 / (x)         \
     : KR_FIRST_LANE(y) == 3    ? (x) * (x) * (x) \
                                : kr_power_##T(x, y))
#define kr_number_power_f32(x, y) KR_NUMBER_POWER(f32, x, y)
#define kr_number_power_f64(x, y) KR_NUMBER_POWER(f64, x, y)

#endif

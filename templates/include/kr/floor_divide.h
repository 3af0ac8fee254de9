/* NumPy's floor division of two real scalars, for any quotient. After the place's vocabulary. */
#ifndef KR_FLOOR_DIVIDE_H
#define KR_FLOOR_DIVIDE_H

/* FUNCTION(name) spells a function of the C library for the type T. */
#define KR_FLOOR_DIVIDE(NAME, T, FUNCTION)                                    \
    KR_INLINE T NAME(T a, T b) {                                              \
        if (b == 0) return a / b;                                             \
        const T left = FUNCTION(fmod)(a, b);                                  \
        const T near = (a - left) / b - (left != 0 && (b < 0) != (left < 0)); \
        if (near == 0) return FUNCTION(copysign)(near, a / b);                \
        const T whole = FUNCTION(floor)(near);                                \
        return whole + (near - whole > (T)0.5);                               \
    }

#endif

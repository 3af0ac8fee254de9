/* What a formula with loops, branches, tables or errors needs, after the place's vocabulary. */
#ifndef KR_CONTROL_H
#define KR_CONTROL_H

#include "kr/lanes.h"

/* The scalar that holds the address of a kernel's report. It has no lanes. */
typedef kr_i64 vp0;
#define kr_splat_p0(address) (address)

/* A result, after any lane's error code that is not 0 has been written to the report. */
#define kr_checked(result, code, report) (kr_report(code, (kr_i32 *)(report)), result)

#ifndef KR_LANES /* a CUDA thread */

#define KR_TABLE static __device__ const
#define KR_BEGIN_CONTROL
#define KR_TURNS for (;;)
#define KR_LOOK_UP(T, instruction) \
    KR_INLINE v##T kr_table_##T(const kr_##T *table, vi32 index) { return table[index]; }

KR_INLINE void kr_report(vi32 code, kr_i32 *report) {
    if (code) *report = code;
}

#else

#define KR_TABLE static const
#define KR_TURNS_A_POLL 8192
#define KR_BEGIN_CONTROL                                \
    __attribute__((unused)) kr_rare *const rare = 0; \
    __attribute__((unused)) int turns = KR_TURNS_A_POLL

/* The context's `should_stop`, once a kernel that can be interrupted has been entered. */
static __attribute__((unused)) int (*kr_poll)(void);

KR_INLINE void kr_allow_interrupts(const kr_context *context) {
    if (!context->should_stop) return;
    if (!__atomic_load_n(&kr_poll, __ATOMIC_RELAXED)) __atomic_store_n(&kr_poll, context->should_stop, __ATOMIC_RELAXED);
    context->should_stop();
}

KR_INLINE int kr_is_interrupted(void) {
    int (*const poll)(void) = __atomic_load_n(&kr_poll, __ATOMIC_RELAXED);
    return poll && poll();
}

/* Repeats until the run is interrupted. All loops count down the same `turns`. The poll is outside the
 * inner loop, since no vector register survives a call. */
#define KR_TURNS                                                                   \
    for (int polled = 0; !polled || !kr_is_interrupted() || (turns = 0); polled = 1) \
        for (turns = polled ? KR_TURNS_A_POLL : turns; turns > 0; turns--)


#if KR_X86 == 512
#define KR_GATHER(T, instruction)                                                   \
    __asm__("kxnorw %%k0, %%k0, %%k1; " instruction " (%1, %2, %c3), %0%{%%k1%}" \
            : "+&v"(found) : "r"(table), "v"(index), "i"(sizeof(kr_##T)) : "k1")
#else
#define KR_GATHER(T, instruction) _Pragma("GCC unroll 16") KR_EACH_LANE found[lane] = table[index[lane]]
#endif
#define KR_LOOK_UP(T, instruction)                                 \
    KR_INLINE v##T kr_table_##T(const kr_##T *table, vi32 index) { \
        v##T found = {0};                                          \
        KR_GATHER(T, instruction);                                 \
        return found;                                              \
    }

KR_INLINE void kr_report(vi32 code, kr_i32 *report) {
    if (__builtin_expect(!kr_any_lane(kr_lanes_m32(kr_not_equal_i32(code, kr_splat_i32(0)))), 1)) return;
    for (int lane = KR_LANES; lane--;)
        if (code[lane]) __atomic_store_n(report, code[lane], __ATOMIC_RELAXED);
}

#endif

KR_LOOK_UP(i32, "vpgatherdd")
KR_LOOK_UP(u32, "vpgatherdd")
KR_LOOK_UP(f32, "vgatherdps")
#if KR_LANE_BYTES == 8
KR_LOOK_UP(i64, "vpgatherdq")
KR_LOOK_UP(u64, "vpgatherdq")
KR_LOOK_UP(f64, "vgatherdpd")
#endif

#endif

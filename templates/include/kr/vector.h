/* The vector vocabulary: one set of names that serves every ISA.
 *
 * The including source defines
 *   KR_VECTOR_BYTES  the register width, and
 *   KR_LANE_BYTES    1, 2, 4 or 8, the widest type that it computes in.
 * Every vector type then has KR_LANES lanes, so beside 64-bit types the 32-bit ones fill half a
 * register. A mask (vm8 to vm64) has all bits of a lane set or none.
 *
 * Instructions that GCC's vector extensions cannot spell are inline assembly. That takes its width
 * from the operand's type, and it avoids <immintrin.h>, which is slower to parse than a kernel is
 * to compile. */
#ifndef KR_VECTOR_H
#define KR_VECTOR_H

#include "kr/abi.h"

#define KR_LANES (KR_VECTOR_BYTES / KR_LANE_BYTES)
#define KR_INLINE static inline __attribute__((always_inline, unused))
#define KR_EACH_LANE for (int lane = 0; lane < KR_LANES; lane++)
#define KR_INFINITY __builtin_inff()
#define KR_NAN __builtin_nanf("")

#if defined(__AVX512F__) && KR_VECTOR_BYTES == 64
#define KR_X86 512
#elif defined(__AVX2__) && KR_VECTOR_BYTES == 32
#define KR_X86 256
#else
#define KR_X86 0
#endif

#if KR_X86 || defined(__aarch64__)
#define KR_HAS_FMA 1
#else
#define KR_HAS_FMA 0
#endif

#ifdef __clang__ /* given the choice of register or memory, clang spills */
#define KR_SOURCE "v"
#else
#define KR_SOURCE "vm"
#endif

/* vT is a vector in a register; kr_packed_T is the same in memory, at any alignment. */
#define KR_VECTOR_TYPE(T)                                                       \
    typedef kr_##T v##T __attribute__((vector_size(KR_LANES * sizeof(kr_##T)))); \
    typedef v##T kr_packed_##T __attribute__((aligned(1), may_alias));          \
    typedef kr_##T kr_loose_##T __attribute__((aligned(1), may_alias));         \
    KR_INLINE v##T kr_splat_##T(kr_##T x) { return x - (v##T){0}; }

KR_VECTOR_TYPE(i8)
KR_VECTOR_TYPE(u8)
typedef vi8 vm8;
#if KR_LANE_BYTES >= 4
KR_VECTOR_TYPE(i16)
KR_VECTOR_TYPE(u16)
KR_VECTOR_TYPE(i32)
KR_VECTOR_TYPE(u32)
KR_VECTOR_TYPE(f32)
typedef vi32 vm32;
#endif
#if KR_LANE_BYTES == 8
KR_VECTOR_TYPE(i64)
KR_VECTOR_TYPE(u64)
KR_VECTOR_TYPE(f64)
typedef vi64 vm64;
#endif

#define kr_not(mask) (~(mask))

/* What every computing type has. M is its mask. */
#define KR_COMPUTING_TYPE(T, M)                                                          \
    KR_INLINE v##T kr_load_##T(const void *from) { return *(const kr_packed_##T *)from; } \
    KR_INLINE void kr_store_##T(void *to, v##T x) { *(kr_packed_##T *)to = x; }          \
    KR_INLINE v##T kr_select_##T(v##M mask, v##T yes, v##T no) {                         \
        return (v##T)((mask & (v##M)yes) | (~mask & (v##M)no));                          \
    }

#if KR_LANE_BYTES == 1
KR_COMPUTING_TYPE(i8, m8)
KR_COMPUTING_TYPE(u8, m8)
#elif KR_LANE_BYTES == 2
#include "kr/words.h"
#else
KR_COMPUTING_TYPE(i32, m32)
KR_COMPUTING_TYPE(u32, m32)
KR_COMPUTING_TYPE(f32, m32)
#endif
#if KR_LANE_BYTES == 8
KR_COMPUTING_TYPE(i64, m64)
KR_COMPUTING_TYPE(u64, m64)
KR_COMPUTING_TYPE(f64, m64)
#endif

#if KR_X86
/* Stores an aligned register without first reading its cache line. Fence before returning. */
#define KR_STORE_PAST_CACHE(to, x) __asm__ volatile("vmovntps %1, %0" : "=m"(*(char(*)[sizeof(x)])(to)) : "v"(x))
#define KR_FENCE() __asm__ volatile("sfence" : : : "memory")
#else
#define KR_STORE_PAST_CACHE(to, x) ({ __auto_type stored = (x); __builtin_memcpy(to, &stored, sizeof stored); })
#define KR_FENCE() (void)0
#endif

/* A value that is used twice. GCC would load it for each use, though a load that straddles cache lines is slow. */
#if KR_X86
#define KR_LOADED_ONCE(x) ({ __auto_type held = (x); __asm__("" : "+v"(held)); held; })
#else
#define KR_LOADED_ONCE(x) (x)
#endif

/* Keeps stores in address order, which the scheduler would not, so that they merge by line. */
#define KR_IN_ORDER() __asm__ volatile("" : : : "memory")

/* Fills `to` with KR_LANES copies of the element at `from`. U is the unsigned type of its size. */
#define KR_REPEAT(U, to, from) (*(kr_packed_##U *)(to) = kr_splat_##U(*(const kr_loose_##U *)(from)))

#if KR_LANE_BYTES >= 4
/* A function whose vector form covers only the usual range takes a `kr_rare *`. If that is null it
 * mends the other lanes itself. If not, it stays free of branches and marks them there, and the
 * caller must compute the marked vector again with null. */
typedef kr_i32 kr_rare __attribute__((vector_size(KR_VECTOR_BYTES)));

KR_INLINE int kr_any_rare(kr_rare marks) {
    kr_u32 bits = 0;
#if KR_X86 == 512
    __asm__("vpmovd2m %1, %%k1; kmovw %%k1, %0" : "=r"(bits) : "v"(marks) : "k1");
#elif KR_X86
    __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(marks));
#else
    for (int i = 0; i < KR_VECTOR_BYTES / 4; i++) bits |= marks[i];
#endif
    return bits != 0;
}

#include "kr/convert.h"

#if KR_LANE_BYTES == 8
KR_INLINE kr_rare kr_marks_m64(vm64 mask) { return (kr_rare)mask; }
KR_INLINE kr_rare kr_marks_m32(vm32 mask) { return (kr_rare)kr_i64_from_i32(mask); }
#else
KR_INLINE kr_rare kr_marks_m32(vm32 mask) { return mask; }
#endif
#define KR_ANY(M, mask) kr_any_rare(kr_marks_##M((v##M)(mask)))
#endif

#endif

/* Copies between a strided tile and dense rows, for the walker of array formulas.
 * The loops with constant strides are ones that the compiler turns into shuffles. */
#ifndef KR_STAGING_H
#define KR_STAGING_H

#include "kr/abi.h"

/* Element (r, c) is at data + r * row + c * column. */
typedef struct {
    char *data;
    kr_i64 row, column;
} kr_grid;

typedef kr_u32 kr_four __attribute__((vector_size(16), aligned(1), may_alias));

#ifdef __AVX2__
/* Two halves that shuffle alike. Each is loaded or stored by itself, since moves between halves are slow. */
typedef kr_f32 kr_eight __attribute__((vector_size(32), aligned(1), may_alias));
typedef kr_f32 kr_half __attribute__((vector_size(16), aligned(1), may_alias));

static inline kr_eight kr_load_halves(const char *low, const char *high) {
    kr_eight x;
    __asm__("vmovups %1, %x0; vinsertf128 $1, %2, %0, %0" : "=&x"(x) : "m"(*(const kr_half *)low), "m"(*(const kr_half *)high));
    return x;
}

static inline void kr_store_halves(char *low, char *high, kr_eight x) {
    __asm__("vmovups %x2, %0; vextractf128 $1, %2, %1" : "=m"(*(kr_half *)low), "=m"(*(kr_half *)high) : "x"(x));
}

#define KR_SHUFFLE(a, b, i, j, k, l) __builtin_shufflevector(a, b, i, j, k, l, i + 4, j + 4, k + 4, l + 4)

/* As kr_transpose, for a width of at least 8. */
static void kr_transpose_wide(char *to, kr_i64 to_row, const char *from, kr_i64 from_row, kr_i64 height, kr_i64 width) {
    for (kr_i64 c = 0; c < width; c += 8) {
        c = c + 8 > width ? width - 8 : c;
        for (kr_i64 r = 0; r < height; r += 4) {
            r = r + 4 > height ? height - 4 : r;
            const char *in = from + c * from_row + r * 4, *far = in + 4 * from_row;
            char *out = to + r * to_row + c * 4;
            const kr_eight a = kr_load_halves(in, far), b = kr_load_halves(in + from_row, far + from_row);
            const kr_eight x = kr_load_halves(in + 2 * from_row, far + 2 * from_row), y = kr_load_halves(in + 3 * from_row, far + 3 * from_row);
            const kr_eight low = KR_SHUFFLE(a, b, 0, 8, 1, 9), high = KR_SHUFFLE(a, b, 2, 10, 3, 11);
            const kr_eight next_low = KR_SHUFFLE(x, y, 0, 8, 1, 9), next_high = KR_SHUFFLE(x, y, 2, 10, 3, 11);
            *(kr_eight *)out = KR_SHUFFLE(low, next_low, 0, 1, 8, 9);
            *(kr_eight *)(out + to_row) = KR_SHUFFLE(low, next_low, 2, 3, 10, 11);
            *(kr_eight *)(out + 2 * to_row) = KR_SHUFFLE(high, next_high, 0, 1, 8, 9);
            *(kr_eight *)(out + 3 * to_row) = KR_SHUFFLE(high, next_high, 2, 3, 10, 11);
        }
    }
}

/* Between `width` pairs of 4-byte elements, at least 8, and dense rows that are `pitch` bytes apart. */
static void kr_move_pairs(char *pairs, char *rows, kr_i64 pitch, kr_i64 width, int parts) {
    for (kr_i64 c = 0; c < width; c += 8) {
        c = c + 8 > width ? width - 8 : c;
        char *at = pairs + c * 8;
        kr_eight *even = (kr_eight *)(rows + c * 4), *odd = (kr_eight *)(rows + pitch + c * 4);
        if (parts) {
            const kr_eight a = kr_load_halves(at, at + 32), b = kr_load_halves(at + 16, at + 48);
            *even = KR_SHUFFLE(a, b, 0, 2, 8, 10), *odd = KR_SHUFFLE(a, b, 1, 3, 9, 11);
        } else {
            const kr_eight a = *even, b = *odd;
            kr_store_halves(at, at + 32, KR_SHUFFLE(a, b, 0, 8, 1, 9));
            kr_store_halves(at + 16, at + 48, KR_SHUFFLE(a, b, 2, 10, 3, 11));
        }
    }
}

/* The same for triples. Four of them are a, b and c. */
static void kr_move_triples(char *triples, char *rows, kr_i64 pitch, kr_i64 width, int parts) {
    for (kr_i64 k = 0; k < width; k += 8) {
        k = k + 8 > width ? width - 8 : k;
        char *at = triples + k * 12;
        kr_eight *x = (kr_eight *)(rows + k * 4), *y = (kr_eight *)(rows + pitch + k * 4), *z = (kr_eight *)(rows + 2 * pitch + k * 4);
        if (parts) {
            const kr_eight a = kr_load_halves(at, at + 48), b = kr_load_halves(at + 16, at + 64), c = kr_load_halves(at + 32, at + 80);
            const kr_eight first_yz = KR_SHUFFLE(a, b, 1, 2, 8, 9), last_xy = KR_SHUFFLE(b, c, 2, 3, 9, 10);
            *x = KR_SHUFFLE(a, last_xy, 0, 3, 8, 10), *y = KR_SHUFFLE(first_yz, last_xy, 0, 2, 9, 11), *z = KR_SHUFFLE(first_yz, c, 1, 3, 8, 11);
        } else {
            const kr_eight xy = KR_SHUFFLE(*x, *y, 0, 2, 8, 10), yz = KR_SHUFFLE(*y, *z, 1, 3, 9, 11), zx = KR_SHUFFLE(*z, *x, 0, 2, 9, 11);
            kr_store_halves(at, at + 48, KR_SHUFFLE(xy, zx, 0, 2, 8, 10));
            kr_store_halves(at + 16, at + 64, KR_SHUFFLE(yz, xy, 0, 2, 9, 11));
            kr_store_halves(at + 32, at + 80, KR_SHUFFLE(zx, yz, 1, 3, 9, 11));
        }
    }
}

#define KR_SHUFFLED(BITS, N, MOVE)                                                       \
    if (BITS == 32 && height == N && from.row == 4 && from.column == 4 * N && to.column == 4) \
        return MOVE(from.data, to.data, to.row, width, 1);                               \
    if (BITS == 32 && height == N && to.row == 4 && to.column == 4 * N && from.column == 4)   \
        return MOVE(to.data, from.data, from.row, width, 0);
#else
#define KR_SHUFFLED(BITS, N, MOVE)
#endif

/* Makes `height` dense rows from `width` dense rows of 4-byte elements. Both are at least 4. */
static void kr_transpose(char *to, kr_i64 to_row, const char *from, kr_i64 from_row, kr_i64 height, kr_i64 width) {
#ifdef __AVX2__
    if (width >= 8) return kr_transpose_wide(to, to_row, from, from_row, height, width);
#endif
    for (kr_i64 c = 0; c < width; c += 4) {
        c = c + 4 > width ? width - 4 : c;
        for (kr_i64 r = 0; r < height; r += 4) {
            r = r + 4 > height ? height - 4 : r;
            const char *in = from + c * from_row + r * 4;
            char *out = to + r * to_row + c * 4;
            const kr_four a = *(const kr_four *)in, b = *(const kr_four *)(in + from_row);
            const kr_four x = *(const kr_four *)(in + 2 * from_row), y = *(const kr_four *)(in + 3 * from_row);
            const kr_four low = __builtin_shufflevector(a, b, 0, 4, 1, 5), high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
            const kr_four next_low = __builtin_shufflevector(x, y, 0, 4, 1, 5), next_high = __builtin_shufflevector(x, y, 2, 6, 3, 7);
            *(kr_four *)out = __builtin_shufflevector(low, next_low, 0, 1, 4, 5);
            *(kr_four *)(out + to_row) = __builtin_shufflevector(low, next_low, 2, 3, 6, 7);
            *(kr_four *)(out + 2 * to_row) = __builtin_shufflevector(high, next_high, 0, 1, 4, 5);
            *(kr_four *)(out + 3 * to_row) = __builtin_shufflevector(high, next_high, 2, 3, 6, 7);
        }
    }
}

#define KR_INDEPENDENT _Pragma("GCC ivdep")
#define KR_DENSE(T, grid, r) ((T *)(grid.data + (r) * grid.row))

/* A tile of N rows whose columns lie one after another, as the channels of pixels do. */
#define KR_PARTED(T, N)                                                                          \
    if (height == N && from.row == sizeof(T) && from.column == N * sizeof(T) && to.column == sizeof(T)) { \
        KR_INDEPENDENT for (kr_i64 c = 0; c < width; c++)                                        \
            _Pragma("GCC unroll 4") for (int r = 0; r < N; r++) KR_DENSE(T, to, r)[c] = ((const T *)from.data)[c * N + r]; \
        return;                                                                                  \
    }                                                                                            \
    if (height == N && to.row == sizeof(T) && to.column == N * sizeof(T) && from.column == sizeof(T)) { \
        KR_INDEPENDENT for (kr_i64 c = 0; c < width; c++)                                        \
            _Pragma("GCC unroll 4") for (int r = 0; r < N; r++) ((T *)to.data)[c * N + r] = KR_DENSE(T, from, r)[c]; \
        return;                                                                                  \
    }

#define KR_EVERY_NTH(T, N)                                                       \
    if (from.column == N * (kr_i64)sizeof(T) && to.column == sizeof(T)) {        \
        KR_INDEPENDENT for (kr_i64 c = 0; c < width; c++) out[c] = in[c * N];    \
        continue;                                                                \
    }

#define KR_COPY_TILE(BITS, T)                                                                    \
    typedef kr_u##BITS T __attribute__((aligned(1), may_alias));                                 \
    static void kr_copy_##BITS(kr_grid to, kr_grid from, kr_i64 height, kr_i64 width) {          \
        if (width >= 8) {                                                                        \
            KR_SHUFFLED(BITS, 2, kr_move_pairs) KR_SHUFFLED(BITS, 3, kr_move_triples)            \
        }                                                                                        \
        if (BITS == 32 && height >= 4 && width >= 4) {                                           \
            if (from.row == 4 && to.column == 4) return kr_transpose(to.data, to.row, from.data, from.column, height, width); \
            if (to.row == 4 && from.column == 4) return kr_transpose(to.data, to.column, from.data, from.row, width, height); \
        }                                                                                        \
        if (width >= 8) {                                                                        \
            KR_PARTED(T, 2) KR_PARTED(T, 3) KR_PARTED(T, 4)                                      \
        }                                                                                        \
        for (kr_i64 r = 0; r < height; r++) {                                                    \
            T *out = KR_DENSE(T, to, r);                                                         \
            const T *in = KR_DENSE(T, from, r);                                                  \
            if (width >= 8) {                                                                    \
                KR_EVERY_NTH(T, 1) KR_EVERY_NTH(T, -1) KR_EVERY_NTH(T, 2) KR_EVERY_NTH(T, 3) KR_EVERY_NTH(T, 4) \
            }                                                                                    \
            _Pragma("GCC unroll 4") for (kr_i64 c = 0; c < width; c++)                           \
                *(T *)((char *)out + c * to.column) = *(const T *)((const char *)in + c * from.column); \
        }                                                                                        \
    }

KR_COPY_TILE(8, kr_bits8)
KR_COPY_TILE(16, kr_bits16)
KR_COPY_TILE(32, kr_bits32)
KR_COPY_TILE(64, kr_bits64)

typedef kr_four kr_bits128;

static void kr_copy_128(kr_grid to, kr_grid from, kr_i64 height, kr_i64 width) {
    for (kr_i64 r = 0; r < height; r++, to.data += to.row, from.data += from.row)
        for (kr_i64 c = 0; c < width; c++) *(kr_bits128 *)(to.data + c * to.column) = *(const kr_bits128 *)(from.data + c * from.column);
}

/* The tiles do not overlap. `size` is an element's, in bytes. */
static inline void kr_copy_tile(kr_grid to, kr_grid from, kr_i64 height, kr_i64 width, kr_i64 size) {
    (size == 4 ? kr_copy_32 : size == 8 ? kr_copy_64 : size == 2 ? kr_copy_16 : size == 1 ? kr_copy_8 : kr_copy_128)(to, from, height, width);
}

#endif

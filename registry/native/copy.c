#include "copy.h"

#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) /* `size` must fold to a constant */
#define WITH_CONSTANT_SIZE(function, ...)       \
    switch (size) {                             \
    case 1: function(__VA_ARGS__, 1); break;    \
    case 2: function(__VA_ARGS__, 2); break;    \
    case 4: function(__VA_ARGS__, 4); break;    \
    case 8: function(__VA_ARGS__, 8); break;    \
    default: function(__VA_ARGS__, 16); break;  \
    }

INLINE void copy_line(char *restrict to, kr_i64 to_stride, const char *restrict from, kr_i64 from_stride,
                      kr_i64 count, int size) {
#pragma GCC unroll 4
    for (kr_i64 i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, size);
}

INLINE void copy_rows(kr_view to, kr_view from, kr_i64 height, kr_i64 width, int size) {
    for (; height--; to.data += to.row_stride, from.data += from.row_stride) {
        /* The compiler turns the constant strides into shuffles. */
        if (to.stride != size) copy_line(to.data, to.stride, from.data, from.stride, width, size);
        else if (from.stride == size && width >= 8) memcpy(to.data, from.data, width * size);
        else if (width < 8) copy_line(to.data, size, from.data, from.stride, width, size);
        else if (from.stride == -size) copy_line(to.data, size, from.data, -size, width, size);
        else if (from.stride == 2 * size) copy_line(to.data, size, from.data, 2 * size, width, size);
        else copy_line(to.data, size, from.data, from.stride, width, size);
    }
}

static kr_view transposed(kr_view view) { return (kr_view){view.data, view.stride, view.row_stride}; }

/* Runs along whichever side is long, or else close together in the strided array. */
static void copy(kr_view to, kr_view from, kr_view strided, kr_i64 height, kr_i64 width, int size) {
    const int by_columns = width < 8 ? height > width && llabs(strided.row_stride) <= 128
                                     : height >= 8 && strided.row_stride &&
                                           llabs(strided.row_stride) < llabs(strided.stride);
    if (by_columns) {
        WITH_CONSTANT_SIZE(copy_rows, transposed(to), transposed(from), width, height)
    } else {
        WITH_CONSTANT_SIZE(copy_rows, to, from, height, width)
    }
}

/* Each row is one value. A row's last store spills into the next row, which overwrites it. */
INLINE void repeat_rows(char *dense, kr_view from, kr_i64 height, kr_i64 width, int size) {
    typedef kr_u32 words __attribute__((vector_size(16)));
    typedef kr_u64 pair __attribute__((vector_size(16)));
    for (; height--; dense += width * size, from.data += from.row_stride) {
        kr_u64 value = 0;
        memcpy(&value, from.data, size < 8 ? size : 8);
        const kr_u32 word = (kr_u32)value * (size == 1 ? 0x01010101 : size == 2 ? 0x00010001 : 1);
        const words pattern = size == 8 ? (words)(pair){value, value} : (words){word, word, word, word};
        kr_i64 i = 0;
        do memcpy(dense + i, &pattern, 16);
        while ((i += 16) < width * size);
    }
}

void kr_gather(char *dense, kr_view from, kr_i64 height, kr_i64 width, int size) {
    const kr_view to = {dense, width * size, size};
    if (!from.stride && size <= 8) {
        WITH_CONSTANT_SIZE(repeat_rows, dense, from, height, width)
    } else if (!from.row_stride && height > 1) {
        copy(to, from, from, 1, width, size);
        for (kr_i64 done = 1; done < height; done *= 2)
            memcpy(dense + done * to.row_stride, dense, (done < height - done ? done : height - done) * to.row_stride);
    } else {
        copy(to, from, from, height, width, size);
    }
}

void kr_scatter(kr_view to, char *dense, kr_i64 height, kr_i64 width, int size) {
    copy(to, (kr_view){dense, width * size, size}, to, height, width, size);
}

/* Writes rows of any alignment past the cache, for the stages of array formulas. After kr/vector.h.
 *
 * Only aligned vectors can be stored so. The elements of a row before its first are its head, and those
 * after its last are its tail. Where one row follows another, a tail and a head make a vector: the seam. */
#ifndef KR_PAST_CACHE_H
#define KR_PAST_CACHE_H

typedef kr_u32 kr_word __attribute__((aligned(1), may_alias));

/* Whether a tile's rows suit it, with their heads as long as those of `like`. Part of a cache line is slow to write. */
KR_INLINE int kr_can_pass_cache(kr_rows own, kr_rows like, kr_i64 height, kr_i64 row_bytes, kr_u64 size) {
    const kr_u64 edges = (kr_u64)own.data | own.row_stride | row_bytes;
    const kr_u64 shifts = ((kr_u64)own.data ^ (kr_u64)like.data) | (own.row_stride ^ like.row_stride);
    const int fills_lines = edges % 64 == 0 || row_bytes * (own.row_stride == row_bytes ? height : 1) >= 1024;
    return fills_lines && shifts % (KR_LANES * size) == 0 && edges % (size < 4 ? 4 : size) == 0;
}

/* `seam` has the last vector of one row, and then the first of the next, which starts at `row`. */
#define KR_SEAM_PAST_CACHE(U, row, seam, head_bytes) \
    KR_STORE_PAST_CACHE(row + head_bytes - sizeof(v##U), (v##U) * (const kr_packed_##U *)((const char *)seam + head_bytes))

/* For a head or a tail by itself: writes the bytes of `from` that lie from `first` up to `end`. */
KR_INLINE void kr_words_past_cache(char *to, const void *from, kr_i64 first, kr_i64 end) {
#if KR_X86
    for (; first < end; first += 4)
        __asm__ volatile("movnti %1, %0" : "=m"(*(char(*)[4])(to + first)) : "r"(*(const kr_word *)((const char *)from + first)));
#else
    __builtin_memcpy(to + first, (const char *)from + first, end - first);
#endif
}

#endif

/* How a thread reaches the operands of one stage of an array formula.
 * registry/backends/cuda/walks.py writes the words that these read. */
#ifndef KR_CUDA_SWEEP_CUH
#define KR_CUDA_SWEEP_CUH

#include "kr/cuda/reduce.cuh"

/* What an operand is. A counter's value is its address over its size, and a constant's is its `data`. */
enum { KR_MEMORY, KR_CONSTANT, KR_COUNTER, KR_DROPPED };
constexpr kr_i64 KR_NOWHERE = -0x7fffffffffffffff - 1;

/* A point is a row, a line within that row, and a column of that line. */
struct kr_point {
    kr_i64 row, line, column;
};

/* An operand's element at a point is at `data + row * stride + column * step`, plus what further axes and lookups add. */
struct kr_access {
    kr_i64 data, step, stride;
    kr_u8 kind, size;
    kr_u8 misfit;  /* the bits of `data` that must be clear for packs to be aligned */
    kr_u8 indices; /* how many lookups move it */
    kr_u8 gathers; /* whether they differ from column to column */
    kr_u8 number;  /* its place in each kr_further_axis */
    kr_u16 first_index;
};

struct kr_index {
    kr_access access;
    kr_i64 is_signed, extent, jump;
};

/* Each time the line or the row passes a multiple of `period`, every operand jumps. A jump for each follows. */
struct kr_further_axis {
    kr_divisor period;

    __device__ __forceinline__ kr_i64 jump(int number) const { return ((const kr_i64 *)(this + 1))[number]; }
};

/* The columns that a thread takes at once, from its first: `count` elements, in packs that are `leap` apart.
 * If all operands are aligned, each pack `is_whole` and moves in one access. Otherwise its elements are `gap`
 * apart, with other threads' between them, so that a warp still reads neighbouring memory. */
struct kr_share {
    bool is_whole;
    int count;
    kr_i64 leap, gap;

    /* The move to pack j's element i from the one before it in that pack. Elements past the last repeat it, so that
     * a formula meets only values that are in the arrays. */
    template <int PACK> __device__ __forceinline__ kr_i64 move(int j, int i, kr_i64 jump) const { return i && j * PACK + i < count ? jump : 0; }
};

/* The points of a stage. Its further axes and its indices lie at offsets from here, in words. */
struct kr_domain {
    kr_i64 width, shares; /* a line's elements, and a row's shares */
    kr_divisor line;      /* the shares of a line */
    /* A share has the `fewest` elements or whole packs, and one more if it is among the first `fuller` of its line. */
    struct {
        kr_i64 fewest, fuller;
    } elements, packs;
    kr_i64 is_whole; /* whether the strides let every pack move in one access */
    kr_u16 first_axis, axis_words, inner_axes, axes;

    template <typename T> __device__ __forceinline__ const T &at(int word) const { return *(const T *)((const kr_i64 *)this + word); }
    __device__ __forceinline__ const kr_further_axis &axis(int a) const { return at<kr_further_axis>(first_axis + a * axis_words); }

    /* One of a row's shares, and in `at`, its first line and column. */
    template <int PACK> __device__ __forceinline__ kr_share share(kr_i64 index, bool is_whole, kr_point &at) const {
        at.line = inner_axes ? line.into(index) : 0;
        index -= at.line * line.value;
        at.column = is_whole ? index * PACK : index;
        const int count = is_whole ? ((int)packs.fewest + (index < packs.fuller)) * PACK : (int)elements.fewest + (index < elements.fuller);
        return {is_whole, count, line.value * PACK, is_whole ? 1 : line.value};
    }

    /* The addresses of N operands that follow one another, without their lookups. */
    template <int N> __device__ __forceinline__ void locate(const kr_access *operands, int number, kr_point point, kr_i64 (&address)[N]) const {
#pragma unroll
        for (int k = 0; k < N; k++) address[k] = operands[k].data + point.row * operands[k].stride + point.column * operands[k].step;
#pragma unroll 1
        for (int a = 0; a < axes; a++) {
            const kr_i64 jumps = axis(a).period.into(a < inner_axes ? point.line : point.row);
#pragma unroll
            for (int k = 0; k < N; k++) address[k] += jumps * axis(a).jump(number + k);
        }
    }
};

template <typename T, int PACK> KR_INLINE void kr_read_indices(kr_i64 (&index)[PACK], kr_i64 address, kr_i64 jump, kr_share share) {
#pragma unroll
    for (int i = 0; i < PACK; i++) index[i] = *(const T *)(address += share.move<PACK>(0, i, jump));
}

/* The bytes that an operand's indices move each element of a pack by. One that is out of range sets the fault word,
 * and makes the first KR_NOWHERE. In a graph no host waits to read that word, so there it stops the kernel. */
template <int PACK>
KR_OUT_OF_LINE kr_pack<kr_i64, PACK> kr_look_up(const kr_domain &domain, const kr_access &operand, kr_point at, kr_i64 *fault, int count = 1, kr_i64 gap = 0) {
    const kr_share share = {false, count, 0, gap};
    kr_pack<kr_i64, PACK> bytes = {};
    bool is_outside = false;
#pragma unroll 1
    for (int j = 0; j < operand.indices; j++) {
        const kr_index &own = (&domain.at<kr_index>(operand.first_index))[j];
        const kr_i64 jump = gap * own.access.step;
        const int size = own.access.size, spare = own.is_signed ? 64 - 8 * size : 0;
        kr_i64 address[1], index[PACK];
        domain.locate(&own.access, own.access.number, at, address);
        if (own.access.kind == KR_COUNTER) {
#pragma unroll
            for (int i = 0; i < PACK; i++) index[i] = (address[0] += share.move<PACK>(0, i, jump)) >> __popc(size - 1);
        } else if (size == 8) {
            kr_read_indices<kr_i64>(index, address[0], jump, share);
        } else {
            if (size == 4) kr_read_indices<kr_u32>(index, address[0], jump, share);
            else if (size == 2) kr_read_indices<kr_u16>(index, address[0], jump, share);
            else kr_read_indices<kr_u8>(index, address[0], jump, share);
#pragma unroll
            for (int i = 0; i < PACK; i++) index[i] = (kr_i64)((kr_u64)index[i] << spare) >> spare;
        }
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const kr_u64 position = index[i] + (index[i] < 0 ? own.extent : 0);
            is_outside |= position >= (kr_u64)own.extent;
            bytes.value[i] += position * own.jump;
        }
    }
    if (is_outside) {
        if (!fault) __trap();
        *fault = 1, bytes.value[0] = KR_NOWHERE;
    }
    return bytes;
}

template <typename T, bool NARROW> struct kr_register_for { typedef T type; };
template <typename T> struct kr_register_for<T, true> { typedef kr_u32 type; };

/* A pack in registers. Narrow elements share them until they are used, so that nothing waits for a load sooner. */
template <typename T, int PACK> struct kr_held {
    static constexpr int SHARING = sizeof(T) < 4 && sizeof(T) * PACK >= 4 ? 4 / sizeof(T) : 1;
    typedef kr_pack<typename kr_register_for<T, (SHARING > 1)>::type, PACK / SHARING> registers;
    registers own;

    __device__ __forceinline__ T operator[](int i) const {
        if constexpr (SHARING == 1) return own.value[i];
        else return (T)(own.value[i / SHARING] >> i % SHARING * 8 * sizeof(T));
    }

    /* Elements are set in order. */
    __device__ __forceinline__ void set(int i, T x) {
        if constexpr (SHARING == 1) own.value[i] = x;
        else own.value[i / SHARING] = (i % SHARING ? own.value[i / SHARING] : 0) | ((kr_u32)x & (256 << 8 * (sizeof(T) - 1)) - 1) << i % SHARING * 8 * sizeof(T);
    }

    __device__ __forceinline__ void fill(T x) {
#pragma unroll
        for (int i = 0; i < PACK; i++) set(i, x);
    }

    /* As pack j of a share that starts at `address`. */
    __device__ __forceinline__ void store(kr_i64 address, kr_i64 step, kr_share share, int j) const {
        if (PACK > 1 && share.is_whole) {
            *(registers *)((T *)address + j * share.leap) = own;
            return;
        }
        address += j * share.leap * step;
#pragma unroll
        for (int i = 0; i < PACK; i++, address += share.gap * step)
            if (!i || j * PACK + i < share.count) *(T *)address = (*this)[i];
    }
};

/* Each pack of a share that has any element. */
#define KR_EACH_PACK(j, PACKS, PACK, share) \
    _Pragma("unroll") for (int j = 0; j < PACKS; j++) if (!j || j * PACK < share.count)

template <typename T> KR_INLINE T kr_constant(const kr_access &operand) {
    T x = {}; /* a complex128 does not fit, and is only ever zero */
    memcpy(&x, &operand.data, kr_least(sizeof x, sizeof operand.data));
    return x;
}

template <typename T, int PACK, int PACKS> KR_INLINE void kr_fill(kr_held<T, PACK> (&packs)[PACKS], T x) {
#pragma unroll
    for (int j = 0; j < PACKS; j++) packs[j].fill(x);
}

/* Loads a share, which is not empty, of an operand in memory. A GENERAL one may be a constant, and often has one
 * element for the whole line. */
template <bool GENERAL, typename T, int PACK, int PACKS>
KR_INLINE void kr_load(kr_held<T, PACK> (&packs)[PACKS], const kr_access &operand, kr_i64 address, kr_share share) {
    if (PACK * PACKS == 1 || (GENERAL && !operand.step)) {
        kr_fill(packs, GENERAL && operand.kind == KR_CONSTANT ? kr_constant<T>(operand) : *(const T *)address);
    } else if (share.is_whole && operand.step) {
        KR_EACH_PACK(j, PACKS, PACK, share) packs[j].own = *(const typename kr_held<T, PACK>::registers *)((const T *)address + j * share.leap);
    } else {
        const kr_i64 jump = share.gap * operand.step;
        KR_EACH_PACK(j, PACKS, PACK, share) {
#pragma unroll
            for (int i = 0; i < PACK; i++) packs[j].set(i, *(const T *)(address += j && !i ? jump : share.move<PACK>(j, i, jump)));
        }
    }
}

template <typename T> KR_INLINE T kr_counted(kr_i64 address) {
    if constexpr (__is_class(T)) return {};
    else return (T)(address >> __popc(sizeof(T) - 1));
}

/* As kr_load, for an operand that may be a counter, or that lookups may move. Only a GENERAL one's lookups may
 * differ from column to column. */
template <bool GENERAL, bool COUNTS, bool LOOKS_UP, typename T, int PACK, int PACKS>
KR_INLINE void kr_load_any(kr_held<T, PACK> (&packs)[PACKS], const kr_domain &domain, const kr_access &operand, kr_i64 address,
                           kr_point at, kr_share share, kr_i64 *fault) {
    const bool counts = COUNTS && operand.kind == KR_COUNTER;
    if (GENERAL && LOOKS_UP && PACK * PACKS > 1 && operand.gathers) {
        kr_fill(packs, T{});
        KR_EACH_PACK(j, PACKS, PACK, share) {
            const auto moved = kr_look_up<PACK>(domain, operand, {at.row, at.line, at.column + j * share.leap}, fault, share.count - j * PACK, share.gap);
            if (moved.value[0] == KR_NOWHERE) return;
            kr_i64 own = address + j * share.leap * operand.step;
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                const kr_i64 element = moved.value[i] + (own += share.move<PACK>(j, i, share.gap * operand.step));
                packs[j].set(i, counts ? kr_counted<T>(element) : *(const T *)element);
            }
        }
        return;
    }
    const kr_i64 moved = LOOKS_UP && operand.indices ? kr_look_up<1>(domain, operand, at, fault).value[0] : 0;
    if (LOOKS_UP && moved == KR_NOWHERE) {
        kr_fill(packs, T{});
    } else if (counts) {
        KR_EACH_PACK(j, PACKS, PACK, share) {
            kr_i64 own = address + moved + j * share.leap * operand.step;
#pragma unroll
            for (int i = 0; i < PACK; i++) packs[j].set(i, kr_counted<T>(own += share.move<PACK>(j, i, share.gap * operand.step)));
        }
    } else {
        kr_load<GENERAL>(packs, operand, address + moved, share);
    }
}

/* One copy of each of these serves all of a kernel's reductions of a kind. */
template <typename Fold> KR_OUT_OF_LINE typename Fold::total kr_team_total(typename Fold::total value, int low, int high) {
    return kr_reduce_threads(value, low, high, Fold());
}

template <typename Fold> KR_OUT_OF_LINE typename Fold::total kr_joined_total(const kr_i64 *partials, kr_i64 parts) {
    return kr_join((const typename Fold::total *)partials, parts, (typename Fold::total)Fold::nothing(), Fold());
}

#endif

/* How a thread reaches the operands of one stage of an array formula.
 * registry/backends/cuda/walks.py writes the words that these read. */
#ifndef KR_CUDA_SWEEP_CUH
#define KR_CUDA_SWEEP_CUH

#include "kr/cuda/reduce.cuh"

/* What an operand is. A counter's value is its offset over its size. A `KR_CHOSEN` line of memory is
 * where its indices say, and a `KR_GATHERED` one has indices that differ from element to element. */
enum { KR_MEMORY, KR_CONSTANT, KR_COUNTER, KR_CHOSEN, KR_GATHERED, KR_GATHERED_COUNTER, KR_DROPPED };
constexpr kr_i64 KR_NOWHERE = -0x7fffffffffffffff - 1;

/* The block's shared memory for rows, in units of 16 bytes. */
typedef kr_pack<kr_u32, 4> kr_unit;
#ifndef KR_CHIP
extern __shared__ kr_unit kr_chip[];
#define KR_CHIP kr_chip
#endif

/* A position: the row, the line within it along the other inner axes, and the column of that line. */
struct kr_point {
    kr_i64 row, line, column;
};

/* The words of one stage. Axis 0 is the line, and counts packs; the other inner axes follow, then the outer.
 * A plain sweep has `PLAIN` operands, all in memory, and one axis of each kind. Every word's place is then a
 * constant, so none needs a register. With 0 it may be anything. */
template <int PLAIN> struct kr_sweep {
    enum { INNER_RANK, RANK, OPERANDS, WIDTH, PACKS, SCALARS, HEADER };
    const kr_i64 *words;
    kr_i64 *fault; /* see kr_look_up */

    __device__ __forceinline__ int operands() const { return PLAIN ? PLAIN : (int)words[OPERANDS]; }
    __device__ __forceinline__ int inner_rank() const { return PLAIN ? 1 : (int)words[INNER_RANK]; }
    __device__ __forceinline__ int rank() const { return PLAIN ? 2 : (int)words[RANK]; }
    __device__ __forceinline__ kr_i64 data(int k) const { return words[HEADER + 2 * k]; }
    /* Bytes 0 to 5: its kind, its size, whether it is signed, its first index operand, their number, and whether its row is on chip.
     * The last two bytes have that row's offset in its team's units. */
    __device__ __forceinline__ int fact(int k, int byte) const { return (int)(words[HEADER + 2 * k + 1] >> 8 * byte & 255); }
    __device__ __forceinline__ int kind(int k) const { return fact(k, 0); }
    __device__ __forceinline__ bool is_on_chip(int k) const { return fact(k, 5); }
    __device__ __forceinline__ int first_unit(int k) const { return (int)(words[HEADER + 2 * k + 1] >> 48); }
    __device__ __forceinline__ const kr_i64 *axis(int a) const { return words + HEADER + 2 * operands() + a * (2 + operands()); }
    __device__ __forceinline__ kr_i64 step(int k) const { return axis(0)[2 + k]; }
    __device__ __forceinline__ const kr_i64 *scalars() const { return PLAIN ? axis(2) : words + words[SCALARS]; }
    /* An index's extent and jump lie before the scalars, counted back from the last operand. */
    __device__ __forceinline__ const kr_i64 *lookup(int k) const { return scalars() - 2 * (operands() - k); }

    __device__ __forceinline__ kr_divisor extent(int a) const { return {axis(a)[0], (kr_u32)axis(a)[1], (kr_u32)((kr_u64)axis(a)[1] >> 32)}; }

    /* Adds to N operands' offsets, from operand `k` on, those of position `index` over the axes in [first, end). */
    template <int N> __device__ __forceinline__ void move(kr_i64 index, int first, int end, int k, kr_i64 (&offset)[N]) const {
#pragma unroll 1
        for (int a = first; a < end; a++) {
            const kr_i64 position = a + 1 < end ? extent(a).take(index) : index;
#pragma unroll
            for (int j = 0; j < N; j++) offset[j] += position * axis(a)[2 + k + j];
        }
    }

    template <int N> __device__ __forceinline__ void start_row(kr_i64 row, kr_i64 (&address)[N]) const {
#pragma unroll
        for (int k = 0; k < N; k++) address[k] = data(k) + (PLAIN ? row * axis(1)[2 + k] : 0);
        if (!PLAIN) move(row, inner_rank(), rank(), 0, address);
    }

    /* The first point of a row's pack, and each operand's address there. Returns the pack's length. */
    template <int PACK, int N>
    __device__ __forceinline__ int start_pack(kr_i64 pack, const kr_i64 (&row)[N], kr_point &at, kr_i64 (&address)[N]) const {
        at.line = inner_rank() > 1 ? extent(0).into(pack) : 0;
        at.column = (pack - at.line * axis(0)[0]) * PACK;
#pragma unroll
        for (int k = 0; k < N; k++) address[k] = row[k] + at.column * step(k);
        move(at.line, 1, inner_rank(), 0, address);
        return (int)kr_least(PACK, words[WIDTH] - at.column);
    }
};

/* The bytes that operand k's indices move it by. One that is out of range sets the fault word, and gives
 * KR_NOWHERE. In a graph no host waits to read that word, so there it stops the kernel. */
KR_OUT_OF_LINE kr_i64 kr_look_up(kr_sweep<0> s, int k, kr_i64 row, kr_i64 line, kr_i64 column) {
    kr_i64 bytes = 0;
    for (int j = s.fact(k, 3); j < s.fact(k, 3) + s.fact(k, 4); j++) {
        kr_i64 at[1] = {s.data(j) + column * s.step(j)};
        s.move(line, 1, s.inner_rank(), j, at);
        s.move(row, s.inner_rank(), s.rank(), j, at);
        const int size = s.fact(j, 1), spare = s.fact(j, 2) ? 64 - 8 * size : 0;
        const kr_i64 extent = s.lookup(j)[0];
        kr_i64 index = at[0] / size;
        if (s.kind(j) == KR_MEMORY) {
            const kr_u64 bits = size == 8 ? *(kr_u64 *)at[0] : size == 4 ? *(kr_u32 *)at[0] : size == 2 ? *(kr_u16 *)at[0] : *(kr_u8 *)at[0];
            index = (kr_i64)(bits << spare) >> spare;
        }
        index += index < 0 ? extent : 0;
        if ((kr_u64)index >= (kr_u64)extent) {
            if (!s.fault) __trap();
            return *s.fault = 1, KR_NOWHERE;
        }
        bytes += index * s.lookup(j)[1];
    }
    return bytes;
}

/* A team copies bytes as elements of T. Each thread asks for several before it needs the first. */
template <typename T> KR_INLINE void kr_copy_row(void *to, kr_i64 from, int bytes, int rank, int along) {
    constexpr int IN_FLIGHT = 4;
    const int count = bytes / sizeof(T);
#pragma unroll 1
    for (int first = rank; first < count; first += IN_FLIGHT * along) {
        T held[IN_FLIGHT];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++)
            if (first + j * along < count) held[j] = ((const T *)from)[first + j * along];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++)
            if (first + j * along < count) ((T *)to)[first + j * along] = held[j];
    }
}

/* Copies operand k's row to its place in `chip`, in the widest accesses that its alignment allows. */
KR_INLINE void kr_fetch(kr_unit *chip, kr_sweep<0> s, int k, kr_i64 row, int rank, int along) {
    kr_i64 from[1] = {s.data(k)};
    s.move(row, s.inner_rank(), s.rank(), k, from);
    const int bytes = (int)s.words[s.WIDTH] * s.fact(k, 1), low_bits = (int)from[0] | bytes;
    void *to = chip + s.first_unit(k);
    if (low_bits % 16 == 0) kr_copy_row<kr_unit>(to, from[0], bytes, rank, along);
    else if (low_bits % 4 == 0) kr_copy_row<kr_u32>(to, from[0], bytes, rank, along);
    else if (low_bits % 2 == 0) kr_copy_row<kr_u16>(to, from[0], bytes, rank, along);
    else kr_copy_row<kr_u8>(to, from[0], bytes, rank, along);
}

template <typename T, int PACK, int PLAIN>
KR_INLINE void kr_read(kr_pack<T, PACK> &pack, kr_sweep<PLAIN> s, int k, kr_i64 address, kr_point, int count) {
    pack.load_apart((const char *)address, s.step(k), count);
}

/* A pack of any kind of operand. */
template <typename T, int PACK>
KR_OUT_OF_LINE kr_pack<T, PACK> kr_any_pack(kr_sweep<0> s, int k, kr_i64 address, kr_point at, int count) {
    kr_pack<T, PACK> pack;
    const int kind = s.kind(k);
    const kr_i64 step = s.step(k);
    kr_i64 moved = kind >= KR_CHOSEN ? kr_look_up(s, k, at.row, at.line, at.column) : 0;
    if (kind == KR_MEMORY || (kind == KR_CHOSEN && moved != KR_NOWHERE)) return pack.load((const char *)(address + moved), step, count), pack;
    kr_scalar number;
    number.i64 = s.data(k);
    pack.fill(number);
    /* Elements enter at the end and move down, so that a short loop keeps the pack in registers. */
#pragma unroll 1
    for (int i = 0; i < PACK && kind != KR_CONSTANT && kind != KR_CHOSEN; i++, address += step) {
        if (i && kind != KR_COUNTER) moved = i < count ? kr_look_up(s, k, at.row, at.line, at.column + i) : KR_NOWHERE;
#pragma unroll
        for (int j = 1; j < PACK; j++) pack.value[j - 1] = pack.value[j];
        if (moved == KR_NOWHERE) continue;
        if (kind == KR_GATHERED) pack.value[PACK - 1] = *(const T *)(address + moved);
        else if constexpr (!__is_class(T)) pack.value[PACK - 1] = (T)((address + moved) / (kr_i64)sizeof(T));
    }
    return pack;
}

template <typename T, int PACK>
KR_INLINE void kr_read(kr_pack<T, PACK> &pack, kr_sweep<0> s, int k, kr_i64 address, kr_point at, int count) {
    const kr_i64 step = s.step(k);
    if (s.kind(k) == KR_MEMORY && (!step || pack.fits((char *)address, step, count))) pack.load_or_repeat((char *)address, 0, step);
    else pack = kr_any_pack<T, PACK>(s, k, address, at, count);
}

/* Adds a pack into memory, one element after another, since they may meet. No other thread goes there. */
template <typename T, int PACK>
KR_INLINE void kr_scatter(const kr_pack<T, PACK> &pack, kr_sweep<0> s, int k, kr_i64 address, kr_point at, int count) {
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const kr_i64 moved = i < count ? kr_look_up(s, k, at.row, at.line, at.column + i) : KR_NOWHERE;
        if (moved != KR_NOWHERE) *(T *)(address + i * s.step(k) + moved) += pack.value[i];
    }
}

#endif

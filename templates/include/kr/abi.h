/* The calling convention that kernels and the runtime share.
 *
 * A kernel is `int symbol(const arguments *, const kr_context *)` and returns a status.
 * A transform's argument struct holds one kr_space, then a kr_operand for each input and each output,
 * then one kr_scalar for each run-time scalar. A template op declares its own struct in Python.
 * The caller allocates every buffer. */
#ifndef KR_ABI_H
#define KR_ABI_H

typedef __INT8_TYPE__ kr_i8;
typedef __UINT8_TYPE__ kr_u8;
typedef __INT16_TYPE__ kr_i16;
typedef __UINT16_TYPE__ kr_u16;
typedef __INT32_TYPE__ kr_i32;
typedef __UINT32_TYPE__ kr_u32;
typedef __INT64_TYPE__ kr_i64;
typedef __UINT64_TYPE__ kr_u64;
typedef float kr_f32;
typedef double kr_f64;
typedef kr_u16 kr_f16; /* halves are stored as bits and computed as kr_f32 */
typedef kr_u16 kr_bf16;

#define KR_MAX_RANK 32
#define KR_MAX_OPERANDS 32
#define KR_MAX_SCALARS 64
#define KR_MAX_LANES 64

/* A positive status is a cudaError_t. */
enum { KR_OK = 0, KR_NO_MEMORY = -1 };

/* The positions to visit, innermost axis first. It has at least two axes and none is empty. */
typedef struct {
    kr_i64 rank;
    kr_i64 shape[KR_MAX_RANK];
} kr_space;

typedef union {
    kr_f64 f64;
    kr_f32 f32;
    kr_i64 i64;
    kr_u64 u64;
    kr_i32 i32;
    kr_u32 u32;
    kr_i16 i16;
    kr_u16 u16;
    kr_i8 i8;
    kr_u8 u8;
} kr_scalar;

/* Strides are in bytes, and 0 along an axis that is broadcast or summed. An output whose data is null
 * is computed and dropped. An input that was given as a number has data pointing at `number`. */
typedef struct {
    char *data;
    kr_i64 stride[KR_MAX_RANK];
    kr_scalar number;
} kr_operand;

/* One operand's part of a tile. Element j of a row is at index `j & mask`:
 * the mask is -1 for a contiguous row and 0 for a row that repeats one value. */
typedef struct {
    char *data;
    kr_i64 row_stride;
    kr_i64 mask;
} kr_rows;

/* The vector code of a CPU kernel, which the runtime drives over a space. */
typedef struct {
    /* Needs width >= lanes. An output may be the very same memory as an input. `past_cache` allows
     * stores that bypass the cache; it promises one output, whose rows start on a whole vector. */
    void (*tile)(const kr_rows *operands, kr_i64 height, kr_i64 width, const void *arguments, int past_cache);
    int inputs, outputs;
    int lanes;
    int cost;                    /* vector instructions for one vector of results, roughly */
    kr_u8 size[KR_MAX_OPERANDS]; /* bytes an element, as `tile` reads or writes it */

    /* Set when the last output is summed. `tile` then writes that output's terms. */
    void (*sum_rows)(const void *terms, kr_i64 height, kr_i64 width, double *totals);
    void (*sum_columns)(const void *terms, kr_i64 height, kr_i64 width, double *totals);
    void (*store_totals)(const double *totals, kr_i64 count, char *to, kr_i64 stride);
    int total_size;
    /* Set if `tile` can also add up the terms as it goes. A mask of 0 asks for that: it then writes one
     * vector for each row or, with a row stride of 0, one row. In older kernels this is padding, and so is 0. */
    int folds;
} kr_loop;

typedef void (*kr_task)(const void *state, kr_i64 begin, kr_i64 end);

/* `scratch` is the thread's own, and page-aligned. It starts with a header that is zero at the thread's
 * first call of a job, where a task can note what the rest holds; the bytes asked for follow that. */
#define KR_SCRATCH_HEADER 64
typedef void (*kr_scratch_task)(const void *state, char *scratch, kr_i64 begin, kr_i64 end);

typedef struct kr_context {
    /* CPU: walks the space on the thread pool. */
    int (*run)(const kr_loop *, const kr_space *, const kr_operand *const *, const void *arguments,
               const struct kr_context *);
    /* CUDA: the stream to launch on, and device memory for partial sums (it may be empty). */
    void *stream;
    void *scratch;
    kr_i64 scratch_bytes;
    /* CPU: an output of at least this many bytes is written past the cache. 0 means never. */
    kr_i64 uncached_bytes;
    /* CPU: covers [0, count) with calls of `task` on `threads` threads, at most this context's. */
    void (*parallel)(kr_task task, const void *state, kr_i64 count, int threads);
    int (*parallel_with_scratch)(kr_scratch_task task, const void *state, kr_i64 count, int threads, kr_i64 bytes);
    int threads;
    /* CPU: whether the run has been interrupted. A loop that may never end asks at the start,
     * which keeps the launch watched for signals, and then now and again. */
    int (*should_stop)(void);
} kr_context;

/* The threads to use for work that is enough for `worthwhile` of them. */
static inline __attribute__((unused)) int kr_threads_for(const kr_context *context, kr_i64 worthwhile) {
    return worthwhile >= context->threads ? context->threads : worthwhile > 1 ? (int)worthwhile : 1;
}

typedef int (*kr_entry)(const void *arguments, const kr_context *context);

#ifdef __cplusplus
#define KR_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define KR_EXPORT __attribute__((visibility("default")))
#endif

#endif

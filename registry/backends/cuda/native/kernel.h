/* A CUDA kernel: the functions of one source, and the schedule that launches them. */
#ifndef KR_CUDA_KERNEL_H
#define KR_CUDA_KERNEL_H

#include "backend.h"

#define KR_MOST_FUNCTIONS 8
#define KR_MOST_GPUS 64
#define KR_BLOCK 256
#define KR_WARP 32

/* A kernel's functions on one GPU, in the order of its source. */
typedef struct {
    CUfunction function[KR_MOST_FUNCTIONS];
    size_t job_bytes[KR_MOST_FUNCTIONS]; /* 0 where the driver cannot say */
} kr_module;

typedef struct kr_kernel kr_kernel;

/* One call of a kernel. After a launch has failed, later ones do nothing. */
typedef struct {
    const kr_kernel *kernel;
    const kr_module *module;
    CUstream stream;
    CUdeviceptr scratch;
    CUresult status;
    unsigned shared_bytes; /* of each block, beyond what its functions declare */
    kr_i64 *fault;         /* a word that a lookup sets when its index is out of bounds; with none, it traps */
} kr_call;

typedef void (*kr_schedule)(kr_call *call, const void *arguments);

/* On this place, a `kr_entry` is the address of one of these. It lives as long as the process. */
struct kr_kernel {
    kr_schedule schedule;
    kr_entry host; /* for a kernel that launches itself */
    PyObject *load; /* Gpu -> a (function, bytes of its job) for each function */
    kr_module *on[KR_MOST_GPUS];

    /* For a kernel that takes a transform's arguments. */
    int operands, scalars, pack, in_flight;
    kr_u8 size[KR_MAX_OPERANDS];
};

/* Launches one function as `f(job, scratch, fault)`. No blocks means no launch. */
void kr_launch_function(kr_call *call, int index, kr_i64 blocks, int threads, const void *job, size_t bytes);

/* schedules.c */
void kr_schedule_map(kr_call *call, const void *arguments);
void kr_schedule_sum(kr_call *call, const void *arguments);
void kr_schedule_copy(kr_call *call, const void *arguments);

#endif

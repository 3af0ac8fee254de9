/* CUDA as a place of the native runtime: queues, their memory, and kernels.
 *
 * It is compiled into that runtime, and finds the driver when a GPU is first used. All that is not
 * on the way of a warm call is in the Python beside this folder. The GIL guards all state here. */
#ifndef KR_CUDA_BACKEND_H
#define KR_CUDA_BACKEND_H

#include <pthread.h>

#include "device.h"
#include "driver.h"

/* Each queue's memory for partial sums. The order of a sum's additions depends on its size. */
#define KR_SCRATCH_BYTES (1 << 20)

/* A CUDA stream. Handle 0 is the device's default stream. */
typedef struct kr_queue {
    kr_device device;
    CUcontext context;
    CUmemoryPool pool;
    CUstream stream;
    PyObject *gpu;   /* the Gpu of runtime.py */
    PyObject *owner; /* what keeps another library's stream valid */
    int destroys_stream;
    pthread_mutex_t launching; /* a kernel's launches share the scratch memory */
    CUdeviceptr scratch;

    /* The last capture that it was found in, the list of what that graph holds, and its scratch. */
    uint64_t capture;
    PyObject *held;
    CUdeviceptr captured_scratch;

    struct kr_queue *next_known;
} kr_queue;

/* A block of device memory. Reads may overlap; all else happens in the order of asking. */
typedef struct {
    kr_storage storage;
    CUdeviceptr address; /* 0 unless it is ours to free */
    size_t nbytes;
    PyObject *lender; /* null, or the Lender of memory.py */
    PyObject *lent;   /* the lender's own array */
    char is_greeted;  /* the writer has just had its handshake */
    kr_queue *writer;
    PyObject *readers;   /* null, or a list of the other queues that have read it since */
    PyObject *consumers; /* null, or a list of the queues on which other libraries use it */
    char has_unseen_consumer;
    /* The last capture that used it, and on which queue. Captured work changes nothing above. */
    uint64_t capture;
    kr_queue *captured_on;
} kr_memory;

extern PyObject *kr_queue_type, *kr_memory_type;
extern PyType_Spec kr_queue_spec, kr_memory_spec;
extern PyMethodDef kr_driver_functions[], kr_kernel_functions[], kr_grid_functions[];

/* driver.c. A visit makes a context current, and leaves the thread as it found it. If `relaxed`, it
 * also allows the calls that a capture on some other stream would forbid. */
typedef struct {
    int pushed, relaxed;
    CUstreamCaptureMode mode;
} kr_visit;
CUresult kr_enter(kr_visit *visit, CUcontext context, int relaxed);
void kr_leave(kr_visit *visit);
/* Runs `work`, which may set `status`, inside a visit. */
#define KR_VISIT(status, queue, relaxed, work)                                 \
    do {                                                                       \
        kr_visit visit;                                                        \
        if (!((status) = kr_enter(&visit, (queue)->context, relaxed))) {       \
            work;                                                              \
            kr_leave(&visit);                                                  \
        }                                                                      \
    } while (0)
/* Returns 0, or -1 with an exception set for a status that is not 0. */
int kr_check(kr_queue *queue, CUresult status, const char *what);
extern int kr_forked;

/* capture.c */
/* Finds the id of the capture that the queue is in, or 0. */
CUresult kr_capture_of(kr_queue *queue, uint64_t *capture);
/* As that, but it raises, and in a capture it makes `queue->held` ready. */
int kr_join_capture(kr_queue *queue, uint64_t *capture);
/* Whether nothing can be run on the queue now, since it or a stream that it would wait for is capturing. */
int kr_is_blocked(kr_queue *queue);
/* Keeps an object until the next `kr_sweep`, which also lets go of what destroyed graphs held. */
void kr_defer(PyObject *object);
void kr_sweep(void);

/* queue.c. Orders the queue's later work after all that `other` has been given so far. */
CUresult kr_wait_for(kr_queue *queue, kr_queue *other);
PyObject *kr_cuda_place(void);

/* memory.c */
int kr_reserve(kr_queue *queue, size_t bytes, int capturing, CUdeviceptr *address);
PyObject *kr_cuda_allocate(kr_device *device, size_t bytes, char **address);
int kr_cuda_claim(kr_device *device, PyObject *storage, int writes);
/* The queue of the capture that is using this memory now, or null. */
kr_queue *kr_capturing_queue(const kr_memory *memory);

/* kernel.c */
int kr_cuda_launch(kr_device *device, kr_entry kernel, const void *arguments, PyObject *symbol);

#endif

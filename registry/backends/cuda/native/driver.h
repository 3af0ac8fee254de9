/* The part of NVIDIA's driver API that warm calls use, declared here so that building needs no
 * toolkit. The tests compile these declarations against the real cuda.h. */
#ifndef KR_CUDA_DRIVER_H
#define KR_CUDA_DRIVER_H

#include <stddef.h>
#include <stdint.h>

#ifndef CUDA_VERSION
typedef unsigned long long CUdeviceptr;
typedef unsigned CUresult, CUstreamCaptureMode, CUstreamCaptureStatus;
typedef struct CUctx_st *CUcontext;
typedef struct CUevent_st *CUevent;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUmemPoolHandle_st *CUmemoryPool;
typedef struct CUstream_st *CUstream;
typedef struct CUuserObject_st *CUuserObject;
#endif

#define KR_DRIVER_CONSTANTS(X)               \
    X(CUDA_ERROR_INVALID_VALUE, 1)           \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)           \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)         \
    X(CUDA_ERROR_NOT_FOUND, 500)             \
    X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901) \
    X(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, 905)   \
    X(CU_EVENT_DISABLE_TIMING, 2)            \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)     \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)      \
    X(CU_STREAM_CAPTURE_STATUS_ACTIVE, 1)    \
    X(CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, 1)  \
    X(CU_GRAPH_USER_OBJECT_MOVE, 1)

/* Each function's exported name and its parameters. */
#define KR_DRIVER_FUNCTIONS(X)                                                                                      \
    X(cuCtxGetCurrent, CUcontext *)                                                                                 \
    X(cuCtxPushCurrent_v2, CUcontext)                                                                               \
    X(cuCtxPopCurrent_v2, CUcontext *)                                                                              \
    X(cuCtxSynchronize, void)                                                                                       \
    X(cuEventCreate, CUevent *, unsigned)                                                                           \
    X(cuEventDestroy_v2, CUevent)                                                                                   \
    X(cuEventRecord, CUevent, CUstream)                                                                             \
    X(cuGraphRetainUserObject, CUgraph, CUuserObject, unsigned, unsigned)                                           \
    X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,   \
      void **, void **)                                                                                             \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                                         \
    X(cuMemAllocFromPoolAsync, CUdeviceptr *, size_t, CUmemoryPool, CUstream)                                       \
    X(cuMemFreeAsync, CUdeviceptr, CUstream)                                                                        \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                                    \
    X(cuStreamDestroy_v2, CUstream)                                                                                 \
    X(cuStreamGetCaptureInfo_v2, CUstream, CUstreamCaptureStatus *, uint64_t *, CUgraph *, const CUgraphNode **,    \
      size_t *)                                                                                                     \
    X(cuStreamSynchronize, CUstream)                                                                                \
    X(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                                               \
    X(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *)                                                     \
    X(cuUserObjectCreate, CUuserObject *, void *, void (*)(void *), unsigned, unsigned)

#ifndef CUDA_VERSION
#define KR_CONSTANT(name, value) name = value,
enum { KR_DRIVER_CONSTANTS(KR_CONSTANT) };

#define KR_MEMBER(name, ...) CUresult (*name)(__VA_ARGS__);
extern struct kr_driver {
    KR_DRIVER_FUNCTIONS(KR_MEMBER)
} kr_driver;
#endif

#endif

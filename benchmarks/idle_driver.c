/* A CUDA driver that does nothing, for timing the host's side of a call. */
#include <stddef.h>
#include <stdint.h>

#include "dlpack.h"

static __thread void *current;
static uintptr_t last_handle = 0x10000;

#define SUCCEEDS(name) \
    int name(void) { return 0; }
#define GIVES(name, type, value) \
    int name(type *result) { return *result = (value), 0; }
#define GIVES_HANDLE(name) GIVES(name, uintptr_t, last_handle += 1 << 20)

SUCCEEDS(cuInit) SUCCEEDS(cuDeviceGetName) SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuLaunchKernel) SUCCEEDS(cuMemFreeAsync) SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuMemcpyHtoDAsync_v2)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuUserObjectCreate) SUCCEEDS(cuGraphRetainUserObject)
GIVES(cuDriverGetVersion, int, 13000) GIVES(cuDeviceGetCount, int, 1) GIVES(cuDeviceGet, int, 0) GIVES(cuCtxGetDevice, int, 0)
GIVES(cuCtxGetCurrent, void *, current)
GIVES_HANDLE(cuDevicePrimaryCtxRetain) GIVES_HANDLE(cuMemPoolCreate) GIVES_HANDLE(cuStreamCreate) GIVES_HANDLE(cuEventCreate)
GIVES_HANDLE(cuModuleLoadData) GIVES_HANDLE(cuModuleGetFunction) GIVES_HANDLE(cuMemAlloc_v2) GIVES_HANDLE(cuMemAllocFromPoolAsync)

int cuDeviceGetAttribute(int *value, int attribute) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuCtxPushCurrent_v2(void *context) { return current = context, 0; }
int cuCtxPopCurrent_v2(void **context) { return *context = current, current = NULL, 0; }
int cuStreamGetCaptureInfo_v2(void *stream, int *status) { return *status = 0, 0; }
int cuMemHostAlloc(void **address, size_t bytes) { return !(*address = __builtin_malloc(bytes)); }

/* An exchange table that calls torch's own, and then says that the tensor is on GPU 0. */
static const dl_exchange *real;

static int describe(void *object, dl_tensor *tensor) {
    const int status = real->describe(object, tensor);
    return tensor->device_type = 2, tensor->device_id = 0, status;
}

static int current_stream(int device_type, kr_i32 device_id, void **stream) { return *stream = NULL, 0; }

const dl_exchange *relabelling(const dl_exchange *table) {
    static const dl_exchange own = {.major = 1, .describe = describe, .current_stream = current_stream};
    return real = table, &own;
}

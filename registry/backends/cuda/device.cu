/* The calls that the package makes into NVIDIA's runtime, which is linked in statically.
 * Each runs on the device that it is given, and leaves the thread's current device as it was. */
#include <cuda_runtime.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "kr/abi.h"

#pragma GCC visibility push(default)
extern "C" {
#include "device_api.h"
}
#pragma GCC visibility pop

#define TRY(call) \
    if (const int failure = (call)) return failure
#define ON(device, work) return on(device, [&]() -> int { work; })
#define STREAM ((cudaStream_t)stream)
#define EVENT ((cudaEvent_t)event)

template <typename Work> static int on(int device, Work work) {
    int current;
    TRY(cudaGetDevice(&current));
    if (current == device) return work();
    TRY(cudaSetDevice(device));
    const int status = work(), restored = cudaSetDevice(current);
    return status ? status : restored;
}

const char *kr_error_name(int status) { return cudaGetErrorName((cudaError_t)status); }
const char *kr_error_text(int status) { return cudaGetErrorString((cudaError_t)status); }

int kr_count_devices(int *count) { return cudaGetDeviceCount(count); }
int kr_get_device(int *device) { return cudaGetDevice(device); }
int kr_set_device(int device) { return cudaSetDevice(device); }
int kr_finish_device(int device) { ON(device, return cudaDeviceSynchronize()); }

int kr_create_stream(int device, uintptr_t *stream) {
    ON(device, return cudaStreamCreateWithFlags((cudaStream_t *)stream, cudaStreamNonBlocking));
}

int kr_destroy_stream(int device, uintptr_t stream) { ON(device, return cudaStreamDestroy(STREAM)); }
int kr_finish_stream(int device, uintptr_t stream) { ON(device, return cudaStreamSynchronize(STREAM)); }

int kr_create_event(int device, uintptr_t *event) {
    ON(device, return cudaEventCreateWithFlags((cudaEvent_t *)event, cudaEventDisableTiming));
}

int kr_destroy_event(int device, uintptr_t event) { ON(device, return cudaEventDestroy(EVENT)); }
int kr_record_event(int device, uintptr_t stream, uintptr_t event) { ON(device, return cudaEventRecord(EVENT, STREAM)); }

int kr_query_event(int device, uintptr_t event, int *done) {
    ON(device, const cudaError_t status = cudaEventQuery(EVENT); *done = !status;
       return status == cudaErrorNotReady ? cudaSuccess : status);
}

static int wait_for_event(int device, uintptr_t stream, uintptr_t event) {
    ON(device, return cudaStreamWaitEvent(STREAM, EVENT, 0));
}

/* An event may be destroyed while a wait for it is still queued. */
int kr_wait_for_stream(int device, uintptr_t stream, int other_device, uintptr_t other) {
    uintptr_t event;
    TRY(kr_create_event(other_device, &event));
    int status = kr_record_event(other_device, other, event);
    if (!status) status = wait_for_event(device, stream, event);
    const int destroyed = kr_destroy_event(other_device, event);
    return status ? status : destroyed;
}

/* A pool of our own, so that keeping freed memory does not change other libraries' default pool. */
int kr_create_pool(int device, uintptr_t *pool) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    uint64_t kept = UINT64_MAX;
    ON(device, TRY(cudaMemPoolCreate((cudaMemPool_t *)pool, &properties));
       return cudaMemPoolSetAttribute((cudaMemPool_t)*pool, cudaMemPoolAttrReleaseThreshold, &kept));
}

int kr_allocate(int device, uintptr_t stream, uintptr_t pool, size_t bytes, uintptr_t *address) {
    ON(device, return cudaMallocFromPoolAsync((void **)address, bytes, (cudaMemPool_t)pool, STREAM));
}

int kr_free(int device, uintptr_t stream, uintptr_t address) { ON(device, return cudaFreeAsync((void *)address, STREAM)); }
int kr_measure_memory(int device, size_t *available, size_t *total) { ON(device, return cudaMemGetInfo(available, total)); }

int kr_allocate_pinned(int device, size_t bytes, uintptr_t *address) {
    ON(device, return cudaHostAlloc((void **)address, bytes, cudaHostAllocDefault));
}

/* Goes through a pinned slot, once the slot's last copy, which `event` marks, is over. */
int kr_upload(int device, uintptr_t stream, uintptr_t to, uintptr_t from, size_t bytes, uintptr_t slot, uintptr_t event) {
    ON(device, TRY(cudaEventSynchronize(EVENT)); memcpy((void *)slot, (void *)from, bytes);
       TRY(cudaMemcpyAsync((void *)to, (void *)slot, bytes, cudaMemcpyHostToDevice, STREAM));
       return cudaEventRecord(EVENT, STREAM));
}

int kr_download(int device, uintptr_t stream, uintptr_t to, uintptr_t from, size_t bytes) {
    ON(device, TRY(cudaMemcpyAsync((void *)to, (void *)from, bytes, cudaMemcpyDeviceToHost, STREAM));
       return cudaStreamSynchronize(STREAM));
}

/* Pooled memory is not mapped on other devices, so only the peer form can cross. */
int kr_copy(int device, uintptr_t stream, uintptr_t to, uintptr_t from, size_t bytes, int from_device) {
    ON(device, return device == from_device
                          ? cudaMemcpyAsync((void *)to, (void *)from, bytes, cudaMemcpyDeviceToDevice, STREAM)
                          : cudaMemcpyPeerAsync((void *)to, device, (void *)from, from_device, bytes, STREAM));
}

/* A kernel's library may have a copy of the runtime of its own. All copies follow the driver's
 * current context, which `on` sets. */
int kr_launch(int device, uintptr_t stream, const uintptr_t *pairs, size_t count, uintptr_t scratch, size_t scratch_bytes) {
    kr_context context = {};
    context.stream = (void *)stream, context.scratch = (void *)scratch, context.scratch_bytes = (kr_i64)scratch_bytes;
    ON(device, for (size_t k = 0; k < count; k++) TRY(((kr_entry)pairs[2 * k])((const void *)pairs[2 * k + 1], &context));
       return KR_OK);
}

/* The runtime's API. Work waits in its stream until a synchronization needs it, so work that nothing
 * is ordered after has not happened. Frees are the exception: they happen as early as they may. */
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "emulation.h"

struct task {
    std::function<cudaError_t()> run;
    bool eager; /* it runs as soon as the work before it has */
};

struct emulated_stream {
    int device;
    bool destroyed, running;
    std::deque<task> waiting;
    size_t given, done;
};

struct emulated_event {
    int device;
    emulated_stream *stream;
    size_t position;
};

struct emulated_pool {
    int device;
};

static std::mutex everything;
#define LOCKED std::lock_guard<std::mutex> lock(everything)
static thread_local int current;
static emulated_stream defaults[DEVICES] = {{0}, {1}};
static std::list<emulated_stream> created;
static std::vector<std::pair<char *, size_t>> pinned;
static cudaError_t failure; /* of queued work; the next synchronization reports it */

/* Null for a stream that is destroyed, or is not the current device's. */
static emulated_stream *usable(cudaStream_t handle) {
    if ((size_t)handle <= 1) return &defaults[current];
    return handle->destroyed || handle->device != current ? nullptr : handle;
}
#define WITH_STREAM \
    LOCKED;         \
    if (!(stream = usable(stream))) return cudaErrorInvalidResourceHandle

static void run_until(emulated_stream *stream, size_t position) {
    if (stream->running) return; /* it waits for the caller, so it is past anything the caller can await */
    stream->running = true;
    while (!stream->waiting.empty() && (stream->done < position || stream->waiting.front().eager)) {
        const task next = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        if (const cudaError_t status = next.run()) failure = failure ? failure : status;
        stream->done++;
    }
    stream->running = false;
}

static cudaError_t give(emulated_stream *stream, std::function<cudaError_t()> run, bool eager = false) {
    stream->waiting.push_back({std::move(run), eager});
    stream->given++;
    run_until(stream, 0);
    return cudaSuccess;
}

static cudaError_t finish(emulated_stream *stream, size_t position) {
    if (stream) run_until(stream, position);
    const cudaError_t status = failure;
    failure = cudaSuccess;
    return status;
}

const char *cudaGetErrorName(cudaError_t status) { return status == 2 ? "cudaErrorMemoryAllocation" : "cudaError"; }
const char *cudaGetErrorString(cudaError_t status) {
    switch (status) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorMisalignedAddress: return "misaligned address";
    default: return "emulated failure";
    }
}

cudaError_t cudaGetDeviceCount(int *count) { return *count = DEVICES, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
    return device < 0 || device >= DEVICES ? cudaErrorInvalidDevice : (current = device, cudaSuccess);
}

cudaError_t cudaDeviceSynchronize() {
    LOCKED;
    for (auto stream = created.rbegin(); stream != created.rend(); ++stream)
        if (stream->device == current) run_until(&*stream, stream->given);
    return finish(&defaults[current], defaults[current].given);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    LOCKED;
    if (flags != cudaStreamNonBlocking) return cudaErrorInvalidValue; /* implicit ordering is not emulated */
    return *stream = &created.emplace_back(emulated_stream{current}), cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    WITH_STREAM;
    return stream->destroyed = true, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    WITH_STREAM;
    return finish(stream, stream->given);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    WITH_STREAM;
    if (!event->stream || event->stream->done >= event->position) return cudaSuccess;
    return give(stream, [awaited = *event] { return run_until(awaited.stream, awaited.position), cudaSuccess; });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return *event = new emulated_event{current}, cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    WITH_STREAM;
    if (event->device != stream->device) return cudaErrorInvalidResourceHandle;
    return event->stream = stream, event->position = stream->given, cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKED;
    return !event->stream || event->stream->done >= event->position ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    LOCKED;
    return finish(event->stream, event->position);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const cudaMemPoolProps *properties) {
    return *pool = new emulated_pool{properties->location.id}, cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void *) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void **address, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
    WITH_STREAM;
    if (!bytes) return cudaErrorInvalidValue;
    void *block = *address = reserve(pool->device, bytes);
    return block ? give(stream, [=] { return begin_life(block), cudaSuccess; }, true) : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeAsync(void *block, cudaStream_t stream) {
    WITH_STREAM;
    return owner_of(block) < 0 ? cudaErrorInvalidValue : give(stream, [=] { return end_life(block), cudaSuccess; }, true);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    LOCKED;
    return measure(current, available, total), cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned) {
    LOCKED;
    return *address = pinned.emplace_back(new char[bytes], bytes).first, cudaSuccess;
}

static cudaError_t copy(emulated_stream *stream, unsigned devices, void *to, const void *from, size_t bytes) {
    return give(stream, [=] { return guarded(devices, [=] { return memcpy(to, from, bytes), cudaSuccess; }); });
}

/* Pinned memory is read when the copy runs, and the package uploads from nothing else. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    WITH_STREAM;
    bool valid = kind != cudaMemcpyHostToDevice && owner_of(from) == current;
    for (const auto &[start, size] : pinned) valid |= kind == cudaMemcpyHostToDevice && start <= from && from < start + size;
    if (!valid || owner_of(to) != (kind == cudaMemcpyDeviceToHost ? -1 : current)) return cudaErrorInvalidValue;
    return copy(stream, 1 << current, to, from, bytes);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int device, const void *from, int other, size_t bytes, cudaStream_t stream) {
    WITH_STREAM;
    if (owner_of(to) != device || owner_of(from) != other) return cudaErrorInvalidValue;
    return copy(stream, 1 << device | 1 << other, to, from, bytes);
}

cudaError_t emulated_launch(void (*call)(void *, void *), void *kernel, unsigned blocks, unsigned threads, const void *job,
                            size_t size, cudaStream_t stream) {
    WITH_STREAM;
    if (!blocks || blocks >> 31 || !threads || threads > 1024 || threads % 32) return cudaErrorInvalidConfiguration;
    if (size > 32764) return cudaErrorInvalidValue;
    return give(stream, [=, parameters = std::string((const char *)job, size)] {
        const std::function<void()> thread = [&] { call(kernel, (void *)parameters.data()); };
        return guarded(1 << stream->device, [&] { return run_grid(blocks, threads, thread); });
    });
}

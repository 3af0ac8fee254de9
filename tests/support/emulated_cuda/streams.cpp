/* Streams, events, copies, launches and graphs. Work waits in its stream until a synchronization needs it,
 * so work that nothing is ordered after has not happened. Frees happen as early as they may. */
#include <deque>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "emulation.h"

using work = std::function<CUresult()>;

struct task {
    work run;
    bool eager; /* it runs as soon as the work before it has */
};

/* A graph runs its nodes in the order of their capture. Its copies share its user objects. */
struct CUgraph_st {
    std::vector<work> nodes;
    std::vector<std::shared_ptr<void>> objects;
};
struct CUgraphExec_st : CUgraph_st {};

struct CUuserObject_st {
    void *pointer;
    CUhostFn destroy;
};

struct capture {
    cuuint64_t id;
    CUstream origin;
    CUstreamCaptureMode mode;
    std::thread::id thread;
    CUgraph graph;
    bool is_spoiled;
};

struct CUstream_st {
    int device;
    bool is_blocking, destroyed, running;
    std::deque<task> waiting;
    size_t given, done;
    std::shared_ptr<capture> capturing;
};

struct CUevent_st {
    int device;
    CUstream stream;
    size_t position;
    std::shared_ptr<capture> captured;
};

struct CUmemPoolHandle_st {
    int device;
};

static CUstream_st defaults[DEVICES] = {{0}, {1}};
static std::list<CUstream_st> created;
static std::vector<CUstream> capturing;
static std::vector<std::pair<char *, size_t>> pinned;
static CUresult failure; /* of queued work; the next synchronization reports it */
static thread_local CUstreamCaptureMode thread_mode;

static CUresult spoil(capture &own, CUresult status = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) { return own.is_spoiled = true, status; }

CUresult potentially_unsafe() {
    for (CUstream each : capturing) {
        capture &own = *each->capturing;
        const bool is_mine = own.thread == std::this_thread::get_id() && own.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        const bool is_global = own.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED && (is_mine || is_global)) return spoil(own);
    }
    return CUDA_SUCCESS;
}

/* The stream must be of the current context. Only a query may name the default stream while a blocking one captures. */
static CUresult resolve(CUstream &stream, bool is_query = false) {
    if ((size_t)stream > 1) return stream->destroyed || stream->device != current_device() ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
    stream = &defaults[current_device()];
    for (CUstream each : capturing)
        if (each->is_blocking && each->device == stream->device)
            return is_query ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : spoil(*each->capturing, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    return CUDA_SUCCESS;
}
#define WITH_STREAM \
    IN_CONTEXT;     \
    TRY(resolve(stream))
#define OUTSIDE_CAPTURE TRY(stream->capturing ? spoil(*stream->capturing) : potentially_unsafe())

static void run_until(CUstream stream, size_t position) {
    if (stream->running) return; /* it waits for the caller, so it is past anything the caller can await */
    stream->running = true;
    while (!stream->waiting.empty() && (stream->done < position || stream->waiting.front().eager)) {
        const task next = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        if (const CUresult status = next.run()) failure = failure ? failure : status;
        stream->done++;
    }
    stream->running = false;
}

static CUresult give(CUstream stream, work run, bool eager = false) {
    if (stream->capturing) {
        if (stream->capturing->is_spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        return stream->capturing->graph->nodes.push_back(std::move(run)), CUDA_SUCCESS;
    }
    stream->waiting.push_back({std::move(run), eager});
    stream->given++;
    run_until(stream, 0);
    return CUDA_SUCCESS;
}

static CUresult finish(CUstream stream, size_t position) {
    if (stream) run_until(stream, position);
    const CUresult status = failure;
    failure = CUDA_SUCCESS;
    return status;
}

CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    for (CUstream each : capturing)
        if (each->device == current_device()) return spoil(*each->capturing);
    for (auto stream = created.rbegin(); stream != created.rend(); ++stream)
        if (stream->device == current_device()) run_until(&*stream, stream->given);
    return finish(&defaults[current_device()], defaults[current_device()].given);
}

/* A blocking stream's implicit ordering is not emulated. */
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    if (flags > CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    return *stream = &created.emplace_back(CUstream_st{current_device(), flags == CU_STREAM_DEFAULT}), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    WITH_STREAM;
    return stream->destroyed = true, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    WITH_STREAM;
    OUTSIDE_CAPTURE;
    return finish(stream, stream->given);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    WITH_STREAM;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (event->captured && !stream->capturing) {
        if (stream == &defaults[stream->device]) return spoil(*event->captured, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        stream->capturing = event->captured, capturing.push_back(stream);
    }
    if (stream->capturing)
        return event->captured == stream->capturing ? CUDA_SUCCESS : spoil(*stream->capturing, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    if (!event->stream || event->stream->done >= event->position) return CUDA_SUCCESS;
    return give(stream, [awaited = *event] { return run_until(awaited.stream, awaited.position), CUDA_SUCCESS; });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    return flags == CU_EVENT_DISABLE_TIMING ? (*event = new CUevent_st{current_device()}, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    return delete event, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    WITH_STREAM;
    if (event->device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
    return *event = {event->device, stream, stream->given, stream->capturing}, CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    IN_CONTEXT;
    TRY(event->captured ? spoil(*event->captured, CUDA_ERROR_CAPTURED_EVENT) : potentially_unsafe());
    return !event->stream || event->stream->done >= event->position ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT;
    TRY(event->captured ? spoil(*event->captured, CUDA_ERROR_CAPTURED_EVENT) : potentially_unsafe());
    return finish(event->stream, event->position);
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    IN_CONTEXT;
    TRY(potentially_unsafe());
    CUmemPoolProps expected;
    memset(&expected, 0, sizeof expected);
    expected.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    expected.location.type = CU_MEM_LOCATION_TYPE_DEVICE, expected.location.id = current_device();
    if (memcmp(&expected, properties, sizeof expected)) return CUDA_ERROR_INVALID_VALUE;
    return *pool = new CUmemPoolHandle_st{current_device()}, CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void *value) {
    IN_CONTEXT;
    return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && *(cuuint64_t *)value ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t) {
    IN_CONTEXT;
    TRY(potentially_unsafe());
    return trim(pool->device), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    IN_CONTEXT;
    TRY(bytes ? potentially_unsafe() : CUDA_ERROR_INVALID_VALUE);
    void *block = reserve(current_device(), bytes, false);
    return block ? (begin_life(block), *address = (CUdeviceptr)block, CUDA_SUCCESS) : CUDA_ERROR_OUT_OF_MEMORY;
}

/* A real capture would make nodes of this and of a free, whose lifetimes the package does not keep to. */
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) {
    WITH_STREAM;
    OUTSIDE_CAPTURE;
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    void *block = reserve(pool->device, bytes, true);
    *address = (CUdeviceptr)block;
    return block ? give(stream, [=] { return begin_life(block), CUDA_SUCCESS; }, true) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    WITH_STREAM;
    OUTSIDE_CAPTURE;
    void *block = (void *)address;
    return owner_of(block) < 0 ? CUDA_ERROR_INVALID_VALUE : give(stream, [=] { return end_life(block), CUDA_SUCCESS; }, true);
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    IN_CONTEXT;
    return measure(current_device(), available, total), CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
    STARTED;
    const int device = owner_of((void *)address);
    return attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL || device < 0 ? CUDA_ERROR_INVALID_VALUE : (*(int *)answer = device, CUDA_SUCCESS);
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) {
    IN_CONTEXT;
    TRY(potentially_unsafe());
    return *address = pinned.emplace_back(new char[bytes], bytes).first, CUDA_SUCCESS;
}

static CUresult copy(CUstream stream, CUdeviceptr to, int to_device, CUdeviceptr from, int from_device, size_t bytes) {
    if (owner_of((void *)to) != to_device || owner_of((void *)from) != from_device) return CUDA_ERROR_INVALID_VALUE;
    const unsigned devices = (1 << (to_device + 1) | 1 << (from_device + 1)) >> 1;
    return give(stream, [=] { return guarded(devices, [=] { return memcpy((void *)to, (void *)from, bytes), CUDA_SUCCESS; }); });
}

/* Pinned memory is read when the copy runs, and the package uploads from nothing else. */
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    WITH_STREAM;
    for (const auto &[start, size] : pinned)
        if (start <= from && from < start + size) return copy(stream, to, stream->device, (CUdeviceptr)from, -1, bytes);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    WITH_STREAM;
    return copy(stream, (CUdeviceptr)to, -1, from, stream->device, bytes);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    WITH_STREAM;
    return copy(stream, to, stream->device, from, stream->device, bytes);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext own, CUdeviceptr from, CUcontext other, size_t bytes, CUstream stream) {
    WITH_STREAM;
    return copy(stream, to, own->device, from, other->device, bytes);
}

static CUresult launch(const emulated_kernel kernel, unsigned blocks, unsigned threads, unsigned shared_bytes, void **parameters, CUstream stream) {
    if (shared_bytes > 45 << 10) return CUDA_ERROR_INVALID_VALUE; /* reductions declare the rest of 48 KiB */
    if (!blocks || blocks >> 31 || !threads || threads > 1024 || threads % 32 || kernel.job_bytes > 32764) return CUDA_ERROR_INVALID_VALUE;
    void *pointers[2] = {};
    for (int k = 0; k < kernel.pointers; k++) pointers[k] = *(void **)parameters[1 + k];
    return give(stream, [=, device = stream->device, job = std::string((const char *)parameters[0], kernel.job_bytes)] {
        const std::function<void()> thread = [&] { kernel.call(kernel.function, job.data(), pointers); };
        return guarded(1 << device, [&] { return run_grid(blocks, threads, shared_bytes, thread); });
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters, void **extra) {
    WITH_STREAM;
    if (function->device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
    if (grid_y * grid_z * block_y * block_z != 1 || extra) return CUDA_ERROR_INVALID_VALUE;
    return launch(*function->kernel, blocks, threads, shared_bytes, parameters, stream);
}

/* A user's grid is cut to three blocks, which its grid-stride loop must not notice. */
cudaError_t emulated_launch(emulated_kernel kernel, unsigned blocks, unsigned threads, void **parameters, CUstream stream) {
    WITH_STREAM;
    return launch(kernel, std::min(blocks, 3u), threads, 0, parameters, stream);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    STARTED;
    return std::swap(*mode, thread_mode), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    static cuuint64_t captures;
    WITH_STREAM;
    if (stream == &defaults[stream->device]) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capturing) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capturing = std::make_shared<capture>(capture{captures++, stream, mode, std::this_thread::get_id(), new CUgraph_st});
    return capturing.push_back(stream), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    WITH_STREAM;
    const std::shared_ptr<capture> own = stream->capturing;
    if (!own || own->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
    for (size_t k = capturing.size(); k--;)
        if (capturing[k]->capturing == own) capturing[k]->capturing.reset(), capturing.erase(capturing.begin() + k);
    if (own->is_spoiled) return delete own->graph, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    return *graph = own->graph, CUDA_SUCCESS;
}

/* Every driver exports this version. The header of CUDA 13 shows it only to the driver's own build. */
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                              const CUgraphNode **, size_t *) {
    IN_CONTEXT;
    TRY(resolve(stream, true));
    const capture *own = stream->capturing.get();
    *status = !own ? CU_STREAM_CAPTURE_STATUS_NONE : own->is_spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id) *id = own ? own->id : 12345; /* it means nothing outside a capture */
    if (graph && own) *graph = own->graph;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject *object, void *pointer, CUhostFn destroy, unsigned count, unsigned flags) {
    STARTED;
    if (count != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) return CUDA_ERROR_INVALID_VALUE;
    return *object = new CUuserObject_st{pointer, destroy}, CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    STARTED;
    if (count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_INVALID_VALUE;
    graph->objects.emplace_back(object->pointer, object->destroy);
    return delete object, CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    IN_CONTEXT;
    return *executable = new CUgraphExec_st{*graph}, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    WITH_STREAM;
    return give(stream, [own = CUgraph_st(*executable)] {
        for (const work &node : own.nodes) TRY(node());
        return CUDA_SUCCESS;
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    STARTED;
    return delete graph, CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    STARTED;
    return delete executable, CUDA_SUCCESS;
}

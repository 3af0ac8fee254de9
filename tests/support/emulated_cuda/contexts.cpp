/* Starting the driver, its devices, each thread's stack of contexts, and a log of the calls. */
#include <stdio.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "emulation.h"

std::mutex everything;
static pid_t started_in;
static CUctx_st primary[DEVICES] = {{0}, {1}};
static thread_local std::vector<CUcontext> stack;
static std::string calls;
static bool is_logging;

CUresult begin_call(const char *name, bool needs_context) {
    if (is_logging) calls += name + std::string(" ");
    if (started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    return needs_context && stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

int current_device() { return stack.back()->device; }

/* The names of the calls since the last time that it was asked to log. */
extern "C" const char *emulated_log(int logs) {
    static std::string taken;
    std::lock_guard<std::mutex> lock(everything);
    taken = std::move(calls), calls.clear(), is_logging = logs;
    return taken.c_str();
}

CUresult cuInit(unsigned flags) {
    if (!started_in) started_in = getpid();
    return flags ? CUDA_ERROR_INVALID_VALUE : started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

#define ERRORS(X)                                                                                  \
    X(CUDA_ERROR_INVALID_VALUE, "invalid argument")                                                \
    X(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")                                                   \
    X(CUDA_ERROR_NOT_INITIALIZED, "initialization error")                                          \
    X(CUDA_ERROR_INVALID_CONTEXT, "invalid device context")                                        \
    X(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle")                                        \
    X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the provided PTX was compiled with an unsupported toolchain") \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered")                      \
    X(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address")                                         \
    X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing")   \
    X(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "dependency created on uncaptured work in another stream")

CUresult cuGetErrorName(CUresult status, const char **name) {
#define NAME(code, text) if (status == code) return *name = #code, CUDA_SUCCESS;
    ERRORS(NAME)
    return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
#define TEXT(code, own) if (status == code) return *text = own, CUDA_SUCCESS;
    ERRORS(TEXT)
    return *text = nullptr, CUDA_ERROR_INVALID_VALUE;
}

static CUresult exists(CUdevice device) { return device >= 0 && device < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE; }

CUresult cuDeviceGetCount(int *count) {
    STARTED;
    return *count = DEVICES, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    STARTED;
    return exists(*device = ordinal);
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    STARTED;
    return snprintf(name, room, "host emulation"), exists(device);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    STARTED;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = CAPABILITY / 10, exists(device);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = CAPABILITY % 10, exists(device);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    STARTED;
    TRY(exists(device));
    return *context = &primary[device], CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    STARTED;
    return *context = stack.empty() ? nullptr : stack.back(), CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    IN_CONTEXT;
    return *device = current_device(), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    STARTED;
    if (context < primary || context >= primary + DEVICES) return CUDA_ERROR_INVALID_CONTEXT;
    return stack.push_back(context), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    IN_CONTEXT;
    if (context) *context = stack.back();
    return stack.pop_back(), CUDA_SUCCESS;
}

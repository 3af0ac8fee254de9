/* What the parts of the stand-in driver share. It is compiled against NVIDIA's own cuda.h. */
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>

#include "cuda_runtime.h"

constexpr int DEVICES = 2, CAPABILITY = 90;

/* contexts.cpp. Each function of the API opens with one of the macros. */
struct CUctx_st {
    int device;
};
extern std::mutex everything;
CUresult begin_call(const char *name, bool needs_context);
int current_device();
#define BEGIN(needs_context)                      \
    std::lock_guard<std::mutex> lock(everything); \
    if (const CUresult refused = begin_call(__func__, needs_context)) return refused
#define STARTED BEGIN(false)
#define IN_CONTEXT BEGIN(true)
#define TRY(call) \
    if (const CUresult failed = (call)) return failed

/* modules.cpp */
struct CUfunc_st {
    int device;
    const emulated_kernel *kernel;
};

/* streams.cpp. Fails, and spoils the capture, if one forbids a call that could synchronize. */
CUresult potentially_unsafe();

/* grid.cpp */
CUresult run_grid(unsigned blocks, unsigned threads, unsigned shared_bytes, const std::function<void()> &thread);

/* memory.cpp. A block has an address once it is reserved, and can be touched from `begin_life`.
 * A pool keeps what is freed, and only it can use that until it is trimmed. */
void *reserve(int device, size_t bytes, bool is_pooled);
int owner_of(const void *address); /* a device, or -1 */
void begin_life(void *block);
void end_life(void *block);
void trim(int device);
void measure(int device, size_t *available, size_t *total);
/* Runs work that may touch the memory of the devices in the mask. A stray access becomes a status. */
CUresult guarded(unsigned devices, const std::function<CUresult()> &work);

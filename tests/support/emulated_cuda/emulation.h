/* What the parts of the emulated runtime share. */
#pragma once

#include <functional>

#include "cuda_runtime.h"

constexpr int DEVICES = 2;

/* grid.cpp */
cudaError_t run_grid(unsigned blocks, unsigned threads, const std::function<void()> &thread);

/* memory.cpp. A block has an address once it is reserved, and can be touched from `begin_life`. */
void *reserve(int device, size_t bytes);
int owner_of(const void *address); /* a device, or -1 */
void begin_life(void *block);
void end_life(void *block);
void measure(int device, size_t *available, size_t *total);
/* Runs work that may touch the memory of the devices in the mask. A stray access becomes a status. */
cudaError_t guarded(unsigned devices, const std::function<cudaError_t()> &work);

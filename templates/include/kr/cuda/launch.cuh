/* The host's side of a user's template, which nvcc compiles and links with NVIDIA's runtime. */
#ifndef KR_CUDA_LAUNCH_CUH
#define KR_CUDA_LAUNCH_CUH

#include "kr/cuda/walk.cuh"

template <typename Job> static int kr_launch(void (*kernel)(Job), kr_i64 blocks, const Job &job, const kr_context *context) {
    if (!blocks) return KR_OK;
    void *parameters[] = {(void *)&job};
    const dim3 grid((unsigned)kr_least(blocks, KR_MAX_BLOCKS)), block(KR_BLOCK);
    return cudaLaunchKernel(kernel, grid, block, parameters, 0, (cudaStream_t)context->stream);
}

#endif

/* Modules. A "cubin" is a shared library of the host's. PTX is refused, as by a driver that is too old for it. */
#include <dlfcn.h>
#include <elf.h>
#include <stdlib.h>
#include <unistd.h>

#include <string>

#include "emulation.h"

struct CUmod_st {
    int device;
    void *library;
};

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    TRY(potentially_unsafe());
    if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    const auto *header = (const Elf64_Ehdr *)image;
    const ssize_t size = header->e_shoff + header->e_shnum * header->e_shentsize;
    std::string path = std::string(getenv("TMPDIR") ?: "/tmp") + "/emulated-cubin-XXXXXX";
    const int file = mkstemp(path.data());
    void *library = write(file, image, size) == size ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
    close(file), unlink(path.c_str());
    if (!library) return CUDA_ERROR_INVALID_IMAGE;
    const int architecture = *(const int *)dlsym(library, "emulated_architecture");
    if (architecture / 10 != CAPABILITY / 10 || architecture > CAPABILITY) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    return *module = new CUmod_st{current_device(), library}, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    if (module->device != current_device()) return CUDA_ERROR_INVALID_HANDLE;
    const void *kernel = dlsym(module->library, (std::string("emulated_") + name).c_str());
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    return *function = new CUfunc_st{module->device, (const emulated_kernel *)kernel}, CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    IN_CONTEXT;
    if (index) return CUDA_ERROR_INVALID_VALUE;
    return *offset = 0, *size = function->kernel->job_bytes, CUDA_SUCCESS;
}

/* The parts of DLPack 1.x that the runtime reads. */
#ifndef KR_DLPACK_H
#define KR_DLPACK_H

#include "kr/abi.h"

#define DL_CPU 1
#define DL_IS_COPIED 2

/* DLTensor. Strides count elements. */
typedef struct {
    void *data;
    kr_i32 device_type, device_id, rank;
    kr_u8 code, bits;
    kr_u16 lanes;
    kr_i64 *shape, *strides;
    kr_u64 byte_offset;
} dl_tensor;

/* DLManagedTensorVersioned */
typedef struct {
    kr_u32 major, minor;
    void *manager, *deleter;
    kr_u64 flags;
    dl_tensor tensor;
} dl_versioned;

/* DLPackExchangeAPI. `describe` is its dltensor_from_py_object_no_sync, and may be null. */
typedef struct {
    kr_u32 major, minor;
    void *previous, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, dl_tensor *tensor);
    int (*current_stream)(int device_type, kr_i32 device_id, void **stream);
} dl_exchange;

#endif

/* What a place other than the host gives the native runtime. Each keeps its C in its own folder of
 * registry/backends. Functions that fail set an exception and return null or -1, unless they say otherwise. */
#ifndef KR_DEVICE_H
#define KR_DEVICE_H

#include "native.h"

#define KR_PLACE_CAPSULE "registry.place"

typedef struct kr_place kr_place;

/* The start of an object that runs work in order on one device, such as a stream of a GPU. */
typedef struct {
    PyObject_HEAD
    const kr_place *place;
    int number;
} kr_device;

/* The start of an object that keeps some of a device's memory valid. It is the base of each view of that. */
typedef struct {
    PyObject_HEAD
    int number;
} kr_storage;

struct kr_place {
    int dlpack_type;
    PyObject **storage_type;
    /* These two choose where a call runs, and give null if Python must. One takes a user's `stream=`. The
     * other takes the handle of another library's current stream, or null, and the call's own memory. */
    kr_device *(*given)(int number, PyObject *stream);
    kr_device *(*choose)(int number, void *const *handle, PyObject *const *storages, int count);
    /* Returns the storage, which the device has claimed. */
    PyObject *(*allocate)(kr_device *device, size_t bytes, char **address);
    /* Orders the device's later work after other devices' work on the memory. */
    int (*claim)(kr_device *device, PyObject *storage, int writes);
    int (*launch)(kr_device *device, kr_entry kernel, const void *arguments, PyObject *symbol);
};

int kr_add_cuda(PyObject *module);

/* A new array on a device. Its `strides` must be dense, or null for C order. */
PyObject *kr_device_array(PyObject *device, PyArray_Descr *dtype, int rank, const npy_intp *shape, const npy_intp *strides);
PyObject *kr_on_device(PyObject *module, PyObject *args);

#endif

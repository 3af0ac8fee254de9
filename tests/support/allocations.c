/* A NumPy memory handler that counts the buffers which arrays allocate and free. */
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#pragma GCC visibility push(default)
long count;

static void *allocate(void *state, size_t size) { return count++, malloc(size); }
static void *zeroed(void *state, size_t items, size_t size) { return count++, calloc(items, size); }
static void *resize(void *state, void *old, size_t size) { return count++, realloc(old, size); }
static void release(void *state, void *old, size_t size) { count++, free(old); }

void watch(int on) {
    static PyDataMem_Handler handler = {"counting", 1, {NULL, allocate, zeroed, resize, release}};
    if (!PyArray_ImportNumPyAPI()) Py_XDECREF(PyDataMem_SetHandler(on ? PyCapsule_New(&handler, "mem_handler", NULL) : NULL));
}

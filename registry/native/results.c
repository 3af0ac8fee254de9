/* Allocates results on the CPU, and keeps the memory of large ones for the next call.
 *
 * malloc gives a large block back to the system, which must then fault in and clear new pages for the
 * next. That takes longer than most kernels do. So large results have a NumPy memory handler of their
 * own. NumPy holds the GIL when it calls one. */
#include "native.h"

#include <string.h>

#define LEAST_BYTES (128 << 10) /* malloc recycles smaller blocks itself */
#define MOST_KEPT_BYTES (256 << 20)
#define MOST_KEPT 32
#define ALIGNMENT 4096

/* It lies just before the data, inside a block from NumPy's own handler. */
typedef struct {
    void *block;
    size_t capacity;
} header;

static char *kept[MOST_KEPT]; /* the latest to be freed is last */
static int kept_count;
static size_t kept_bytes;

static header *header_of(void *data) { return (header *)data - 1; }

static const PyDataMemAllocator *usual(void) {
    return &((PyDataMem_Handler *)PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler"))->allocator;
}

static char *take(int position) {
    char *data = kept[position];
    memmove(kept + position, kept + position + 1, (--kept_count - position) * sizeof *kept);
    kept_bytes -= header_of(data)->capacity;
    return data;
}

static void release(char *data) {
    usual()->free(usual()->ctx, header_of(data)->block, header_of(data)->capacity + ALIGNMENT + sizeof(header));
}

static void keep_at_most(size_t bytes) {
    while (kept_bytes > bytes) release(take(0));
}

/* A new block takes the place of as many kept bytes, so keeping never raises the results' peak. */
static void *allocate(void *unused, size_t bytes) {
    for (int k = kept_count - 1; k >= 0; k--)
        if (header_of(kept[k])->capacity - bytes <= bytes / 4) return take(k);
    keep_at_most(kept_bytes > bytes ? kept_bytes - bytes : 0);
    char *block = usual()->malloc(usual()->ctx, bytes + ALIGNMENT + sizeof(header));
    if (!block) return NULL;
    char *data = block + sizeof(header) + -(uintptr_t)(block + sizeof(header)) % ALIGNMENT;
    *header_of(data) = (header){block, bytes};
    return data;
}

static void give_back(void *unused, void *data, size_t bytes) {
    if (!data) return;
    const size_t capacity = header_of(data)->capacity;
    if (capacity < LEAST_BYTES || capacity > MOST_KEPT_BYTES) return release(data);
    keep_at_most(MOST_KEPT_BYTES - capacity);
    if (kept_count == MOST_KEPT) release(take(0));
    kept[kept_count++] = data, kept_bytes += capacity;
}

static void *allocate_zeros(void *unused, size_t count, size_t size) {
    void *data = allocate(NULL, count * size);
    return data ? memset(data, 0, count * size) : NULL;
}

/* For `ndarray.resize`. */
static void *reallocate(void *unused, void *old, size_t bytes) {
    void *data = allocate(NULL, bytes);
    if (!data || !old) return data;
    memcpy(data, old, bytes < header_of(old)->capacity ? bytes : header_of(old)->capacity);
    give_back(NULL, old, 0);
    return data;
}

static PyObject *new_array(PyArray_Descr *dtype, int rank, const npy_intp *shape, const npy_intp *strides, PyArrayObject *model) {
    Py_INCREF(dtype);
    if (model) return PyArray_NewLikeArray(model, NPY_KEEPORDER, dtype, 0);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, NULL, 0, NULL);
}

PyObject *kr_host_array(PyArray_Descr *dtype, int rank, const npy_intp *shape, const npy_intp *strides, PyArrayObject *model) {
    static PyDataMem_Handler handler = {"registry", 1, {NULL, allocate, allocate_zeros, reallocate, give_back}};
    static PyObject *capsule;
    double bytes = PyDataType_ELSIZE(dtype);
    for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
    if (bytes < LEAST_BYTES) return new_array(dtype, rank, shape, strides, model);
    if (!capsule && !(capsule = PyCapsule_New(&handler, "mem_handler", NULL))) return NULL;
    PyObject *before = PyDataMem_SetHandler(capsule);
    if (!before) return NULL;
    const int is_usual = before == PyDataMem_DefaultHandler; /* a handler that the user chose is obeyed */
    PyObject *made = is_usual ? new_array(dtype, rank, shape, strides, model) : NULL, *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyDataMem_SetHandler(before)), Py_DECREF(before);
    PyErr_Restore(type, value, traceback);
    return is_usual ? made : new_array(dtype, rank, shape, strides, model);
}

/* release_results() gives back the memory that is kept for later results. */
PyObject *kr_release_results(PyObject *module, PyObject *unused) {
    keep_at_most(0);
    Py_RETURN_NONE;
}

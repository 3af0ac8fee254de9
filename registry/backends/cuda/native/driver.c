/* Opens NVIDIA's driver, keeps track of contexts, and lets Python call any of its functions. */
#include "backend.h"

#include <dlfcn.h>

#define MOST_ARGUMENTS 6

struct kr_driver kr_driver;
int kr_forked;
static void *library;

/* In a forked child, NVIDIA's own locks and threads are not to be trusted. */
static void note_fork(void) { kr_forked = 1; }

CUresult kr_enter(kr_visit *visit, CUcontext context, int relaxed) {
    if (kr_forked) return CUDA_ERROR_NOT_INITIALIZED;
    CUcontext current;
    CUresult status = kr_driver.cuCtxGetCurrent(&current);
    if (status) return status;
    if ((visit->pushed = current != context) && (status = kr_driver.cuCtxPushCurrent_v2(context))) return status;
    visit->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    visit->relaxed = relaxed && !kr_driver.cuThreadExchangeStreamCaptureMode(&visit->mode);
    return 0;
}

void kr_leave(kr_visit *visit) {
    CUcontext popped;
    if (visit->relaxed) kr_driver.cuThreadExchangeStreamCaptureMode(&visit->mode);
    if (visit->pushed) kr_driver.cuCtxPopCurrent_v2(&popped);
}

int kr_check(kr_queue *queue, CUresult status, const char *what) {
    if (!status) return 0;
    Py_XDECREF(PyObject_CallMethod(queue->gpu, "check", "is", (int)status, what));
    return -1;
}

/* cuda_open(the driver's file name) -> None, or the name of something that is missing */
static PyObject *cuda_open(PyObject *module, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    if (!(library = dlopen(path, RTLD_NOW))) return PyUnicode_DecodeFSDefault(path);
#define FIND(name, ...) \
    if (!(kr_driver.name = dlsym(library, #name))) return PyUnicode_FromString(#name);
    KR_DRIVER_FUNCTIONS(FIND)
    pthread_atfork(NULL, NULL, note_fork);
    Py_RETURN_NONE;
}

/* cuda_call(context or 0, name, *arguments) -> [status, *results]
 * An argument is an int, bytes to point at, or Ellipsis for a pointer to a result of up to 8 bytes.
 * Every parameter of the driver's is an integer or a pointer, and so travels in a whole register. */
static PyObject *cuda_call(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc < 2 || argc > 2 + MOST_ARGUMENTS) return PyErr_Format(PyExc_TypeError, "wrong number of arguments");
    const CUcontext context = PyLong_AsVoidPtr(argv[0]);
    const char *name = PyUnicode_AsUTF8AndSize(argv[1], NULL);
    kr_u64 words[MOST_ARGUMENTS] = {0}, results[MOST_ARGUMENTS] = {0};
    int count = 0;
    for (int k = 0; k < argc - 2 && !PyErr_Occurred(); k++) {
        PyObject *given = argv[2 + k];
        words[k] = given == Py_Ellipsis   ? (kr_u64)&results[count++]
                   : PyBytes_Check(given) ? (kr_u64)PyBytes_AsString(given)
                                          : PyLong_AsUnsignedLongLong(given);
    }
    if (PyErr_Occurred()) return NULL;
    CUresult (*function)(kr_u64, kr_u64, kr_u64, kr_u64, kr_u64, kr_u64) = kr_forked ? NULL : dlsym(library, name);
    CUresult status = kr_forked ? CUDA_ERROR_NOT_INITIALIZED : function ? 0 : CUDA_ERROR_NOT_FOUND;
    kr_visit visit = {0};
    Py_BEGIN_ALLOW_THREADS
    if (!status && !(context && (status = kr_enter(&visit, context, 1)))) {
        status = function(words[0], words[1], words[2], words[3], words[4], words[5]);
        kr_leave(&visit);
    }
    Py_END_ALLOW_THREADS
    PyObject *answer = PyList_New(1 + count);
    for (int k = 0; answer && k <= count; k++) {
        PyObject *number = PyLong_FromUnsignedLongLong(k ? results[k - 1] : status);
        if (number) PyList_SetItem(answer, k, number);
        else Py_CLEAR(answer);
    }
    return answer;
}

static PyObject *cuda_is_forked(PyObject *module, PyObject *unused) { return PyBool_FromLong(kr_forked); }

static PyObject *cuda_sweep(PyObject *module, PyObject *unused) {
    kr_sweep();
    Py_RETURN_NONE;
}

PyMethodDef kr_driver_functions[] = {
    {"cuda_open", cuda_open, METH_VARARGS, NULL},
    {"cuda_call", (PyCFunction)(void (*)(void))cuda_call, METH_FASTCALL, NULL},
    {"cuda_is_forked", cuda_is_forked, METH_NOARGS, NULL},
    {"cuda_sweep", cuda_sweep, METH_NOARGS, NULL},
    {NULL},
};

PyObject *kr_queue_type, *kr_memory_type;

int kr_add_cuda(PyObject *module) {
    PyObject *place = kr_cuda_place();
    const int failed = !place || !(kr_queue_type = PyType_FromSpec(&kr_queue_spec)) ||
                       !(kr_memory_type = PyType_FromSpec(&kr_memory_spec)) ||
                       PyModule_AddObjectRef(module, "CudaQueue", kr_queue_type) < 0 ||
                       PyModule_AddObjectRef(module, "CudaStorage", kr_memory_type) < 0 ||
                       PyModule_AddObjectRef(module, "cuda_place", place) < 0 ||
                       PyModule_AddFunctions(module, kr_driver_functions) < 0 ||
                       PyModule_AddFunctions(module, kr_kernel_functions) < 0 ||
                       PyModule_AddFunctions(module, kr_grid_functions) < 0;
    Py_XDECREF(place);
    return -failed;
}

/* The warm path on a device: from Tensors and other libraries' arrays to views, a stream, and back. */
#include "device.h"

#include "exchange.h"

#define MOST_ARRAYS 256

enum { PLACE, TENSOR_TYPE, SERVE };

/* The slots of a Tensor. It has no details if it is plain and its memory is no torch tensor's. */
static PyObject *array_name, *details_name;

/* What a walk over a call's arguments finds. */
typedef struct {
    const kr_place *place;
    PyObject *tensor_type;
    int number; /* of the device; -1 before the first array */
    int storages, outputs;
    PyObject *storage[MOST_ARRAYS]; /* these are borrowed from the views */
    char is_written[MOST_ARRAYS];
    struct {
        PyObject *view, *given;
    } output[MOST_ARRAYS];
    PyObject *foreign; /* the first array of another library's */
    int is_mixed;      /* there are arrays of two libraries, and so two current streams */
} reading;

PyObject *kr_device_array(PyObject *given, PyArray_Descr *dtype, int rank, const npy_intp *shape, const npy_intp *strides) {
    kr_device *device = (kr_device *)given;
    npy_intp bytes = PyDataType_ELSIZE(dtype);
    for (int axis = 0; axis < rank; axis++)
        if (__builtin_mul_overflow(bytes, shape[axis], &bytes)) return PyErr_NoMemory();
    char *address;
    PyObject *storage = device->place->allocate(device, bytes, &address);
    PyObject *array = storage ? kr_view(kr_view_type, storage, address, dtype, rank, shape, strides) : NULL;
    Py_XDECREF(storage);
    return array;
}

static PyObject *storage_of(const reading *call, PyObject *array) {
    while (array && PyArray_Check(array)) array = PyArray_BASE((PyArrayObject *)array);
    return array && (PyObject *)Py_TYPE(array) == *call->place->storage_type ? array : NULL;
}

static PyObject *tensor_view(reading *call, PyObject *tensor, int writes, int *number) {
    PyObject *details = PyObject_GenericGetAttr(tensor, details_name);
    PyObject *view = details == Py_None ? PyObject_GenericGetAttr(tensor, array_name) : NULL;
    Py_XDECREF(details);
    PyObject *storage = storage_of(call, view);
    if (!storage || call->storages == MOST_ARRAYS) return Py_XDECREF(view), NULL;
    call->is_written[call->storages] = writes, call->storage[call->storages++] = storage;
    *number = ((kr_storage *)storage)->number;
    return view;
}

/* The value with a view in place of each array, or null if one is not on this call's device. */
static PyObject *with_views(reading *call, PyObject *value, int writes, int depth) {
    PyObject *view, *producer;
    int number;
    if ((PyObject *)Py_TYPE(value) == call->tensor_type) {
        view = tensor_view(call, value, writes, &number);
    } else if (PyArray_Check(value)) {
        return NULL;
    } else if ((producer = kr_producer_of(value))) {
        view = kr_foreign_view(producer, value, writes, call->place->dlpack_type, &number);
        if (!call->foreign) call->foreign = value;
        call->is_mixed |= kr_producer_of(call->foreign) != producer && !kr_share_streams(kr_producer_of(call->foreign), producer);
    } else if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
        const int is_list = PyList_CheckExact(value);
        const Py_ssize_t size = PySequence_Size(value);
        PyObject *made = depth ? (is_list ? PyList_New : PyTuple_New)(size) : NULL;
        for (Py_ssize_t k = 0; made && k < size; k++) {
            PyObject *given = (is_list ? PyList_GetItem : PyTuple_GetItem)(value, k);
            PyObject *item = given ? with_views(call, given, writes, depth - 1) : NULL;
            if (item) (is_list ? PyList_SetItem : PyTuple_SetItem)(made, k, item);
            else Py_CLEAR(made);
        }
        return made;
    } else {
        return Py_NewRef(value);
    }
    if (!view || (call->number >= 0 && number != call->number) || call->outputs == MOST_ARRAYS) return Py_XDECREF(view), NULL;
    call->number = number;
    if (writes) call->output[call->outputs].view = view, call->output[call->outputs++].given = Py_NewRef(value);
    return view;
}

/* Work on another library's arrays needs no ordering, and they need no holding, on its current stream. */
static kr_device *choose(const reading *call, PyObject *stream) {
    const kr_place *place = call->place;
    void *handle;
    if (call->is_mixed || (call->foreign && !kr_current_stream(call->foreign, place->dlpack_type, call->number, &handle))) return NULL;
    if (stream && !call->foreign) return place->given(call->number, stream);
    kr_device *device = place->choose(call->number, call->foreign ? &handle : NULL, call->storage, call->storages);
    kr_device *given = device && stream ? place->given(call->number, stream) : NULL;
    if (stream && given != device) Py_CLEAR(device);
    Py_XDECREF(given);
    return device;
}

/* The result as users get it: their own objects for `out`, and Tensors for the rest. */
static PyObject *presented(const reading *call, PyObject *result) {
    if (PyTuple_CheckExact(result) || PyList_CheckExact(result)) {
        const int is_list = PyList_CheckExact(result);
        const Py_ssize_t size = PySequence_Size(result);
        PyObject *made = (is_list ? PyList_New : PyTuple_New)(size);
        for (Py_ssize_t k = 0; made && k < size; k++) {
            PyObject *item = presented(call, (is_list ? PyList_GetItem : PyTuple_GetItem)(result, k));
            if (item) (is_list ? PyList_SetItem : PyTuple_SetItem)(made, k, item);
            else Py_CLEAR(made);
        }
        return made;
    }
    for (int k = 0; k < call->outputs; k++)
        if (call->output[k].view == result) return kr_mark_written(call->output[k].given) < 0 ? NULL : Py_NewRef(call->output[k].given);
    if (!kr_is_array(result)) return Py_NewRef(result);
    if (!storage_of(call, result)) return PyErr_Format(PyExc_SystemError, "an op returned memory that it does not own");
    PyObject *tensor = PyType_GenericAlloc((PyTypeObject *)call->tensor_type, 0);
    if (tensor && (PyObject_GenericSetAttr(tensor, array_name, result) < 0 || PyObject_GenericSetAttr(tensor, details_name, Py_None) < 0))
        Py_CLEAR(tensor);
    return tensor;
}

static PyObject *serve(PyObject *own, PyObject *const *argv, Py_ssize_t argc) {
    if (argc != 2 || !kr_view_type) return kr_decline();
    reading call;
    call.place = PyCapsule_GetPointer(PyTuple_GetItem(own, PLACE), KR_PLACE_CAPSULE);
    call.tensor_type = PyTuple_GetItem(own, TENSOR_TYPE);
    call.number = -1, call.storages = call.outputs = call.is_mixed = 0, call.foreign = NULL;
    PyObject *views = with_views(&call, argv[0], 0, 3), *named = views ? PyDict_New() : NULL, *stream = NULL, *name, *value;
    for (Py_ssize_t position = 0; named && PyDict_Next(argv[1], &position, &name, &value);) {
        if (!PyUnicode_CompareWithASCIIString(name, "stream")) {
            stream = value == Py_None ? NULL : value;
            continue;
        }
        PyObject *view = with_views(&call, value, !PyUnicode_CompareWithASCIIString(name, "out"), 2);
        if (!view || PyDict_SetItem(named, name, view) < 0) Py_CLEAR(named);
        Py_XDECREF(view);
    }
    kr_device *device = named && call.number >= 0 ? choose(&call, stream) : NULL;
    int is_ready = device != NULL;
    for (int k = 0; is_ready && k < call.storages; k++) is_ready = !call.place->claim(device, call.storage[k], call.is_written[k]);
    PyObject *result = is_ready ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(own, SERVE), views, named, device, NULL) : kr_decline();
    if (result && result != Py_NotImplemented) {
        PyObject *arrays = result;
        result = presented(&call, arrays);
        Py_DECREF(arrays);
    }
    while (call.outputs) Py_DECREF(call.output[--call.outputs].given);
    Py_XDECREF(device), Py_XDECREF(views), Py_XDECREF(named);
    return result;
}

/* on_device(a place's capsule, the type Tensor, serve) -> a function of (args, kwargs), which calls
 * serve(views, named views, device) if all the arrays are on one of that place's devices, and else declines. */
PyObject *kr_on_device(PyObject *module, PyObject *args) {
    static PyMethodDef method = {"serve", (PyCFunction)(void (*)(void))serve, METH_FASTCALL, NULL};
    if (!PyCapsule_GetPointer(PyTuple_GetItem(args, PLACE), KR_PLACE_CAPSULE)) return NULL;
    if (!array_name && !(array_name = PyUnicode_InternFromString("_array"))) return NULL;
    if (!details_name && !(details_name = PyUnicode_InternFromString("_details"))) return NULL;
    return PyCFunction_NewEx(&method, args, NULL);
}

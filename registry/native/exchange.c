/* Reads other libraries' arrays, through DLPack's C exchange table or else their attributes, and serves
 * calls on those that are on the host. */
#include "exchange.h"

#include "dlpack.h"

enum { TABLE, GUARDS, MARK_WRITTEN, DTYPES, ATTRIBUTES }; /* the fields of a Producer */
enum { DEVICE_TYPE, READ, CURRENT_STREAM };               /* and of its Attributes */

PyObject *kr_producers;
_Thread_local int kr_is_vouched_for;

PyObject *kr_producer_of(PyObject *value) {
    return PyArray_CheckExact(value) ? NULL : PyDict_GetItem(kr_producers, (PyObject *)Py_TYPE(value));
}

static const dl_exchange *table_of(PyObject *producer) {
    const dl_exchange *table = PyCapsule_GetPointer(PyTuple_GetItem(producer, TABLE), "dlpack_exchange_api");
    return table && table->major == 1 ? table : NULL;
}

static PyObject *view_by_table(PyObject *producer, PyObject *tensor, int device_type, int *number) {
    const dl_exchange *table = table_of(producer);
    dl_tensor own;
    if (!table || !table->describe || table->describe(tensor, &own) || own.device_type != device_type || own.lanes != 1) return NULL;
    if (!own.data || own.rank > NPY_MAXDIMS) return NULL;
    PyObject *code = PyLong_FromLong(own.code * 16 + own.bits / 8);
    PyArray_Descr *dtype = code && own.bits % 8 == 0 ? (PyArray_Descr *)PyDict_GetItem(PyTuple_GetItem(producer, DTYPES), code) : NULL;
    Py_XDECREF(code);
    if (!dtype) return NULL;
    npy_intp strides[NPY_MAXDIMS];
    for (int axis = 0; own.strides && axis < own.rank; axis++) strides[axis] = own.strides[axis] * (own.bits / 8);
    *number = own.device_id;
    return kr_view(device_type == DL_CPU ? (PyObject *)&PyArray_Type : kr_view_type, tensor, (char *)own.data + own.byte_offset, dtype,
                   own.rank, own.shape, own.strides ? strides : NULL);
}

static PyObject *view_by_attributes(PyObject *attributes, PyObject *tensor, int device_type, int *number) {
    if (PyLong_AsLong(PyTuple_GetItem(attributes, DEVICE_TYPE)) != device_type) return NULL;
    PyObject *fields = PyObject_CallFunctionObjArgs(PyTuple_GetItem(attributes, READ), tensor, NULL), *shape, *strides, *view = NULL;
    unsigned long long address;
    PyArray_Descr *dtype;
    if (fields && PyArg_ParseTuple(fields, "KO!O!O!i", &address, &PyTuple_Type, &shape, &PyTuple_Type, &strides, &PyArrayDescr_Type, &dtype, number)) {
        const Py_ssize_t rank = PyTuple_Size(shape);
        npy_intp extents[NPY_MAXDIMS], steps[NPY_MAXDIMS];
        for (int axis = 0; axis < rank && axis < NPY_MAXDIMS; axis++) {
            extents[axis] = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
            steps[axis] = PyLong_AsSsize_t(PyTuple_GetItem(strides, axis));
        }
        if (address && rank <= NPY_MAXDIMS && !PyErr_Occurred()) view = kr_view(kr_view_type, tensor, (char *)address, dtype, rank, extents, steps);
    }
    Py_XDECREF(fields);
    return view;
}

PyObject *kr_foreign_view(PyObject *producer, PyObject *tensor, int writes, int device_type, int *number) {
    if (writes && PyTuple_GetItem(producer, MARK_WRITTEN) == Py_None) return NULL;
    if (!kr_is_vouched_for && !kr_passes(PyTuple_GetItem(producer, GUARDS), tensor)) return NULL;
    PyObject *attributes = PyTuple_GetItem(producer, ATTRIBUTES);
    PyObject *view = attributes == Py_None ? view_by_table(producer, tensor, device_type, number)
                                           : view_by_attributes(attributes, tensor, device_type, number);
    if (view && device_type != DL_CPU && !PyArray_ISALIGNED((PyArrayObject *)view)) Py_CLEAR(view);
    return view;
}

int kr_current_stream(PyObject *tensor, int device_type, int number, void **handle) {
    PyObject *producer = kr_producer_of(tensor), *attributes = PyTuple_GetItem(producer, ATTRIBUTES);
    if (attributes == Py_None) {
        const dl_exchange *table = table_of(producer);
        return table && table->current_stream && !table->current_stream(device_type, number, handle);
    }
    PyObject *stream = PyObject_CallFunction(PyTuple_GetItem(attributes, CURRENT_STREAM), "i", number);
    PyObject *address = stream ? PyObject_GetAttrString(stream, "ptr") : NULL;
    if (address) *handle = PyLong_AsVoidPtr(address);
    Py_XDECREF(stream), Py_XDECREF(address);
    return !PyErr_Occurred();
}

int kr_share_streams(PyObject *producer, PyObject *other) {
    PyObject *table = PyTuple_GetItem(producer, TABLE);
    return table != Py_None && table == PyTuple_GetItem(other, TABLE);
}

/* The function that tells a tensor's library of writes, borrowed. Null if there is no need. */
static PyObject *marker_of(PyObject *tensor) {
    PyObject *producer = kr_is_vouched_for ? NULL : kr_producer_of(tensor);
    return producer ? PyTuple_GetItem(producer, MARK_WRITTEN) : NULL;
}

int kr_mark_written(PyObject *tensor) {
    PyObject *marker = marker_of(tensor), *done = marker ? PyObject_CallFunction(marker, "((O))", tensor) : Py_NewRef(Py_None);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

/* As that, for a tuple. It is one call if they are all one library's. */
static int mark_all_written(PyObject *tensors) {
    const Py_ssize_t size = PyTuple_Size(tensors);
    PyObject *marker = marker_of(PyTuple_GetItem(tensors, 0));
    for (Py_ssize_t k = 1; marker && k < size; k++)
        if (marker_of(PyTuple_GetItem(tensors, k)) != marker) marker = NULL;
    for (Py_ssize_t k = 0; !marker && k < size; k++)
        if (kr_mark_written(PyTuple_GetItem(tensors, k)) < 0) return -1;
    PyObject *done = marker ? PyObject_CallFunctionObjArgs(marker, tensors, NULL) : Py_NewRef(Py_None);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static int is_sequence(PyObject *value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

/* A call's positional arguments, and the views that stand for them. */
typedef struct {
    PyObject *given, *views;
} positional;

/* An output that is also an input, as in a call in place, is read once. */
static PyObject *output_view(PyObject *producer, PyObject *tensor, const positional *inputs) {
    int number;
    for (Py_ssize_t k = 0; PyTuple_GetItem(producer, MARK_WRITTEN) != Py_None && k < PyTuple_Size(inputs->given); k++)
        if (PyTuple_GetItem(inputs->given, k) == tensor) return Py_NewRef(PyTuple_GetItem(inputs->views, k));
    return kr_foreign_view(producer, tensor, 1, DL_CPU, &number);
}

/* The value with a view in place of each tensor, or null if one cannot be read. Counts them in `found`.
 * `writes` is null for an input. */
static PyObject *with_views(PyObject *value, const positional *writes, int depth, int *found) {
    PyObject *producer = kr_producer_of(value);
    int number;
    if (producer) return ++*found, writes ? output_view(producer, value, writes) : kr_foreign_view(producer, value, 0, DL_CPU, &number);
    if (!depth || !is_sequence(value)) return Py_NewRef(value);
    const int is_list = PyList_CheckExact(value);
    const Py_ssize_t size = PySequence_Size(value);
    if (is_list && size && PyFloat_Check(PyList_GetItem(value, 0))) return Py_NewRef(value);
    PyObject *made = (is_list ? PyList_New : PyTuple_New)(size);
    for (Py_ssize_t k = 0; made && k < size; k++) {
        PyObject *given = PySequence_GetItem(value, k), *item = given ? with_views(given, writes, depth - 1, found) : NULL;
        Py_XDECREF(given);
        if (item) (is_list ? PyList_SetItem : PyTuple_SetItem)(made, k, item);
        else Py_CLEAR(made);
    }
    return made;
}

/* The result with the caller's own `out` in place of its `views`. */
static PyObject *with_tensors(PyObject *result, PyObject *out, PyObject *views) {
    const int is_list = PyList_CheckExact(result), has_many = is_sequence(out);
    if (!is_sequence(result)) {
        Py_ssize_t k = 0;
        while (has_many && k < PyTuple_Size(views) && PyTuple_GetItem(views, k) != result) k++;
        if (has_many ? k == PyTuple_Size(views) : views != result) return Py_NewRef(result);
        return has_many ? PySequence_GetItem(out, k) : Py_NewRef(out);
    }
    const Py_ssize_t size = PySequence_Size(result);
    PyObject *made = (is_list ? PyList_New : PyTuple_New)(size);
    for (Py_ssize_t k = 0; made && k < size; k++) {
        PyObject *item = with_tensors((is_list ? PyList_GetItem : PyTuple_GetItem)(result, k), out, views);
        if (item) (is_list ? PyList_SetItem : PyTuple_SetItem)(made, k, item);
        else Py_CLEAR(made);
    }
    return made;
}

PyObject *kr_serve_foreign(PyObject *serve, PyObject *args, PyObject *kwargs) {
    if (!PyDict_Size(kr_producers)) Py_RETURN_NOTIMPLEMENTED;
    int inputs = 0, outputs = 0;
    PyObject *views = with_views(args, NULL, 2, &inputs), *named = views ? PyDict_Copy(kwargs) : NULL, *name, *value;
    PyObject *out = NULL, *out_views = NULL;
    for (Py_ssize_t position = 0; named && PyDict_Next(kwargs, &position, &name, &value);) {
        if (PyFloat_CheckExact(value) || PyLong_CheckExact(value)) continue;
        const int writes = !PyUnicode_CompareWithASCIIString(name, "out");
        PyObject *view = with_views(value, writes ? &(positional){args, views} : NULL, 1, writes ? &outputs : &inputs);
        if (!view || PyDict_SetItem(named, name, view) < 0) Py_CLEAR(named);
        if (writes) out = value, out_views = view;
        Py_XDECREF(view);
    }
    PyObject *result = named && inputs + outputs ? PyObject_CallFunctionObjArgs(serve, views, named, NULL) : kr_decline();
    if (outputs && result && result != Py_NotImplemented) {
        PyObject *written = result, *given = is_sequence(out) ? PySequence_Tuple(out_views) : Py_NewRef(out_views);
        PyObject *tensors = is_sequence(out) ? PySequence_Tuple(out) : PyTuple_Pack(1, out);
        result = given && tensors && !mark_all_written(tensors) ? with_tensors(written, out, given) : NULL;
        Py_DECREF(written), Py_XDECREF(given), Py_XDECREF(tensors);
    }
    Py_XDECREF(views), Py_XDECREF(named);
    return result;
}

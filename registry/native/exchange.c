/* Serves calls on other libraries' host tensors, which it reads through DLPack's C exchange table.
 * registry/tensor/exchange.py says which types may be read so. */
#include "native.h"

#include "dlpack.h"

enum { TABLE, GUARDS, MARK_WRITTEN, DTYPES }; /* the fields of a Producer */

PyObject *kr_producers;

static PyObject *producer_of(PyObject *value) {
    return PyArray_CheckExact(value) ? NULL : PyDict_GetItem(kr_producers, (PyObject *)Py_TYPE(value));
}

/* An array over the tensor's memory whose base is the tensor, or null. */
static PyObject *view_of(PyObject *producer, PyObject *tensor) {
    const dl_exchange *table = PyCapsule_GetPointer(PyTuple_GetItem(producer, TABLE), "dlpack_exchange_api");
    dl_tensor own;
    if (!table || table->major != 1 || !table->describe || !kr_passes(PyTuple_GetItem(producer, GUARDS), tensor)) return NULL;
    if (table->describe(tensor, &own) || own.device_type != DL_CPU || own.lanes != 1) return NULL;
    if (!own.data || own.rank > NPY_MAXDIMS) return NULL;
    PyObject *code = PyLong_FromLong(own.code * 16 + own.bits / 8);
    PyArray_Descr *dtype = code && own.bits % 8 == 0 && own.bits <= 64 ? (PyArray_Descr *)PyDict_GetItem(PyTuple_GetItem(producer, DTYPES), code) : NULL;
    Py_XDECREF(code);
    if (!dtype) return NULL;
    npy_intp strides[NPY_MAXDIMS];
    for (int axis = 0; own.strides && axis < own.rank; axis++) strides[axis] = own.strides[axis] * (own.bits / 8);
    Py_INCREF(dtype);
    PyObject *view = PyArray_NewFromDescr(&PyArray_Type, dtype, own.rank, own.shape, own.strides ? strides : NULL,
                                          (char *)own.data + own.byte_offset, NPY_ARRAY_WRITEABLE, NULL);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(tensor)) < 0) Py_CLEAR(view);
    return view;
}

static int is_sequence(PyObject *value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

/* The value with a view in place of each tensor, or null if one cannot be read. Counts them in `found`. */
static PyObject *with_views(PyObject *value, int writes, int depth, int *found) {
    PyObject *producer = producer_of(value);
    if (producer) return ++*found, writes && PyTuple_GetItem(producer, MARK_WRITTEN) == Py_None ? NULL : view_of(producer, value);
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

/* The result with the caller's own `out` in place of its `views`. Each tensor among them hears of the write. */
static PyObject *with_tensors(PyObject *result, PyObject *out, PyObject *views) {
    const int is_list = PyList_CheckExact(result), has_many = is_sequence(out);
    if (!is_sequence(result)) {
        Py_ssize_t k = 0;
        while (has_many && k < PyTuple_Size(views) && PyTuple_GetItem(views, k) != result) k++;
        if (has_many ? k == PyTuple_Size(views) : views != result) return Py_NewRef(result);
        PyObject *own = has_many ? PySequence_GetItem(out, k) : Py_NewRef(out), *producer = own ? producer_of(own) : NULL;
        PyObject *done = producer ? PyObject_CallFunction(PyTuple_GetItem(producer, MARK_WRITTEN), "((O))", own) : NULL;
        if (producer && !done) Py_CLEAR(own);
        Py_XDECREF(done);
        return own;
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
    PyObject *views = with_views(args, 0, 2, &inputs), *named = views ? PyDict_New() : NULL, *name, *value;
    for (Py_ssize_t position = 0; named && PyDict_Next(kwargs, &position, &name, &value);) {
        const int writes = !PyUnicode_CompareWithASCIIString(name, "out");
        PyObject *view = with_views(value, writes, 1, writes ? &outputs : &inputs);
        if (!view || PyDict_SetItem(named, name, view) < 0) Py_CLEAR(named);
        Py_XDECREF(view);
    }
    PyObject *result = named && inputs + outputs ? PyObject_CallFunctionObjArgs(serve, views, named, NULL) : kr_decline();
    if (outputs && result && result != Py_NotImplemented) {
        PyObject *written = result, *given = PyDict_GetItemString(named, "out");
        given = is_sequence(given) ? PySequence_Tuple(given) : Py_NewRef(given);
        result = given ? with_tensors(written, PyDict_GetItemString(kwargs, "out"), given) : NULL;
        Py_DECREF(written), Py_XDECREF(given);
    }
    Py_XDECREF(views), Py_XDECREF(named);
    return result;
}

/* Arrays as descriptions of memory, which may be a GPU's. Nothing here reads an element. */
#include "native.h"

#include <string.h>

#include "dlpack.h"

PyObject *kr_view_type;

PyObject *kr_view(PyObject *type, PyObject *owner, char *address, PyArray_Descr *dtype, int rank, const npy_intp *shape,
                  const npy_intp *strides) {
    Py_INCREF((PyObject *)dtype);
    /* Given a null address, as an empty array has, NumPy would allocate. */
    PyObject *made = PyArray_NewFromDescr((PyTypeObject *)type, dtype, rank, shape, strides, address ? address : (char *)256,
                                          NPY_ARRAY_WRITEABLE, NULL);
    if (made && PyArray_SetBaseObject((PyArrayObject *)made, Py_NewRef(owner)) < 0) Py_CLEAR(made);
    return made;
}

/* view(type, owner, address, shape, strides or None, dtype) -> an instance of `type` */
static PyObject *view(PyObject *module, PyObject *args) {
    PyObject *type, *owner, *shape, *strides;
    unsigned long long address;
    PyArray_Descr *dtype;
    if (!PyArg_ParseTuple(args, "OOKOOO!", &type, &owner, &address, &shape, &strides, &PyArrayDescr_Type, &dtype))
        return NULL;
    npy_intp extents[NPY_MAXDIMS], steps[NPY_MAXDIMS];
    const int rank = PyArray_IntpFromSequence(shape, extents, NPY_MAXDIMS);
    if (rank < 0 || (strides != Py_None && PyArray_IntpFromSequence(strides, steps, NPY_MAXDIMS) < 0)) return NULL;
    if (!kr_view_type && type != (PyObject *)&PyArray_Type) kr_view_type = Py_NewRef(type);
    return kr_view(type, owner, (char *)address, dtype, rank, extents, strides == Py_None ? NULL : steps);
}

static PyObject *address(PyObject *module, PyObject *array) {
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "expected an array");
    return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)array));
}

/* Writes the leaves of nested tuples as words. Returns how many are then filled, or -1. */
static Py_ssize_t flatten(PyObject *value, const char *codes, kr_scalar *words, Py_ssize_t filled) {
    if (PyTuple_Check(value)) {
        for (Py_ssize_t k = 0; filled >= 0 && k < PyTuple_Size(value); k++)
            filled = flatten(PyTuple_GetItem(value, k), codes, words, filled);
        return filled;
    }
    const char code = codes[filled];
    if (code == 'q') words[filled].i64 = PyLong_AsLongLong(value);
    else if (code == 'd') words[filled].f64 = PyFloat_AsDouble(value);
    else if (code == 'P' && value == Py_None) words[filled].u64 = 0;
    else if (code == 'P' && PyArray_Check(value)) words[filled].u64 = (kr_u64)PyArray_DATA((PyArrayObject *)value);
    else return PyErr_SetString(PyExc_TypeError, "a value does not fit the struct's format"), -1;
    return PyErr_Occurred() ? -1 : filled + 1;
}

/* pack(nested tuples of ints, floats and arrays, their format) -> the bytes of an argument struct */
static PyObject *pack(PyObject *module, PyObject *args) {
    PyObject *values;
    const char *codes;
    if (!PyArg_ParseTuple(args, "Os", &values, &codes)) return NULL;
    const Py_ssize_t count = strlen(codes);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, count * sizeof(kr_scalar));
    if (bytes && flatten(values, codes, (kr_scalar *)PyBytes_AsString(bytes), 0) != count) Py_CLEAR(bytes);
    return bytes || PyErr_Occurred() ? bytes : PyErr_Format(PyExc_TypeError, "too few values for the struct");
}

static PyObject *overlaps_itself(PyObject *module, PyObject *array) {
    return PyBool_FromLong(PyArray_Check(array) && kr_overlaps_itself((PyArrayObject *)array));
}

/* relabel(capsule, device type, device id, old code, new code) -> whether it held the old code.
 * A code is a DLDataTypeCode, plus 256 times the bits of an element, or -1 for none.
 * NumPy does the rest of DLPack for us, but it knows neither GPUs nor the floats of ml_dtypes. */
static PyObject *relabel(PyObject *module, PyObject *args) {
    PyObject *capsule;
    int type, id, old, new;
    if (!PyArg_ParseTuple(args, "Oiiii", &capsule, &type, &id, &old, &new)) return NULL;
    dl_tensor *tensor = NULL;
    if (PyCapsule_IsValid(capsule, "dltensor")) tensor = PyCapsule_GetPointer(capsule, "dltensor");
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        dl_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        if (managed->major == 1) tensor = &managed->tensor;
    }
    if (!tensor) Py_RETURN_FALSE;
    tensor->device_type = type, tensor->device_id = id;
    if (tensor->code + 256 * tensor->bits != old) Py_RETURN_FALSE;
    tensor->code = (kr_u8)new;
    Py_RETURN_TRUE;
}

/* Tells the consumer that nobody else has this memory. The older kind of capsule has no flags. */
static PyObject *mark_copied(PyObject *module, PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        ((dl_versioned *)PyCapsule_GetPointer(capsule, "dltensor_versioned"))->flags |= DL_IS_COPIED;
    return Py_NewRef(capsule);
}

PyMethodDef kr_view_functions[] = {
    {"view", view, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"address", address, METH_O, NULL},
    {"overlaps_itself", overlaps_itself, METH_O, NULL},
    {"relabel", relabel, METH_VARARGS, NULL},
    {"mark_copied", mark_copied, METH_O, NULL},
    {NULL},
};

/* Arrays as descriptions of memory, which may be a GPU's. Nothing here reads an element. */
#include "native.h"

#include "dlpack.h"

PyObject *kr_view_type;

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
    Py_INCREF((PyObject *)dtype);
    /* Given a null address, as an empty array has, NumPy would allocate. */
    PyObject *made = PyArray_NewFromDescr((PyTypeObject *)type, dtype, rank, extents, strides == Py_None ? NULL : steps,
                                          (void *)(address ? address : 256), NPY_ARRAY_WRITEABLE, NULL);
    if (made && PyArray_SetBaseObject((PyArrayObject *)made, Py_NewRef(owner)) < 0) Py_CLEAR(made);
    return made;
}

static PyObject *address(PyObject *module, PyObject *array) {
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "expected an array");
    return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)array));
}

static PyObject *overlaps_itself(PyObject *module, PyObject *array) {
    return PyBool_FromLong(PyArray_Check(array) && kr_overlaps_itself((PyArrayObject *)array));
}

/* relabel(capsule, device type, device id, old code, new code) -> whether it held 16 bits of the old code.
 * NumPy does the rest of DLPack for us, but it knows neither GPUs nor bfloat16. */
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
    if (tensor->code != old || tensor->bits != 16) Py_RETURN_FALSE;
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
    {"address", address, METH_O, NULL},
    {"overlaps_itself", overlaps_itself, METH_O, NULL},
    {"relabel", relabel, METH_VARARGS, NULL},
    {"mark_copied", mark_copied, METH_O, NULL},
    {NULL},
};

/* The warm call of an op with `mutates`, which passes the mutated arrays on as `out`.
 * registry/dispatch/in_place.py does the same for any call. */
#include "native.h"

enum { PURE, GENERAL, POSITIONS, KNOWN }; /* the arguments of in_place */
enum { OWN, RETURNED_OF };                /* what is known of a type of array */

/* What is known of the mutated arrays, borrowed. Null unless Python has met all of their types. */
static PyObject *known_of(PyObject *state, PyObject *args) {
    PyObject *positions = PyTuple_GetItem(state, POSITIONS), *known = Py_None;
    for (Py_ssize_t k = 0; known && k < PyTuple_Size(positions); k++) {
        const Py_ssize_t at = PyLong_AsSsize_t(PyTuple_GetItem(positions, k));
        known = at < PyTuple_Size(args) ? PyDict_GetItem(PyTuple_GetItem(state, KNOWN), (PyObject *)Py_TYPE(PyTuple_GetItem(args, at))) : NULL;
    }
    return known;
}

/* None for each new result, and then the mutated arrays. */
static PyObject *outputs(PyObject *positions, Py_ssize_t own, PyObject *args) {
    const Py_ssize_t count = own + PyTuple_Size(positions);
    PyObject *out = PyTuple_New(count);
    for (Py_ssize_t k = 0; out && k < count; k++)
        PyTuple_SetItem(out, k, Py_NewRef(k < own ? Py_None : PyTuple_GetItem(args, PyLong_AsSsize_t(PyTuple_GetItem(positions, k - own)))));
    return out;
}

static PyObject *call(PyObject *state, PyObject *args, PyObject *kwargs) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("out"))) return NULL;
    PyObject *known = kwargs && PyDict_Contains(kwargs, name) ? NULL : Py_XNewRef(known_of(state, args));
    if (!known) return PyObject_Call(PyTuple_GetItem(state, GENERAL), args, kwargs);
    PyObject *out = outputs(PyTuple_GetItem(state, POSITIONS), PyLong_AsSsize_t(PyTuple_GetItem(known, OWN)), args);
    PyObject *named = !out ? NULL : kwargs ? PyDict_Copy(kwargs) : PyDict_New(), *returned_of = PyTuple_GetItem(known, RETURNED_OF);
    PyObject *results = named && !PyDict_SetItem(named, name, out) ? PyObject_Call(PyTuple_GetItem(state, PURE), args, named) : NULL;
    PyObject *returned = !results ? NULL : returned_of == Py_None ? Py_NewRef(Py_None) : PyObject_CallFunctionObjArgs(returned_of, results, NULL);
    Py_XDECREF(results), Py_XDECREF(named), Py_XDECREF(out), Py_DECREF(known);
    return returned;
}

/* in_place(pure, general, positions, known) -> a function that calls `pure` if `known` has the type of the array at each
 * of `positions`, and otherwise `general`. For each type it has how many results come before the new values, and a
 * function from the results to what the user's function returns, or None if that is None. */
PyObject *kr_in_place(PyObject *module, PyObject *state) {
    static PyMethodDef method = {"call", (PyCFunction)(void (*)(void))call, METH_VARARGS | METH_KEYWORDS, NULL};
    return PyCFunction_NewEx(&method, state, NULL);
}

/* From a call's numbers to a kernel's scalars. Python derives some, such as `1 - beta**step`. */
#include "native.h"

#include <string.h>

int kr_pack(PyArray_Descr *dtype, kr_scalar *slot, PyObject *number) {
    if (PyDataType_ELSIZE(dtype) > (npy_intp)sizeof *slot) return PyErr_SetString(PyExc_TypeError, "a complex128 must be an array"), -1;
    slot->u64 = 0;
    return PyArray_Pack(dtype, slot, number);
}

/* With `numbers_only`, None stands for each array, so that the tuple keeps none alive. */
static PyObject *as_tuple(const kr_launcher *launcher, PyObject *const *parameters, int numbers_only) {
    PyObject *made = PyTuple_New(launcher->parameters);
    for (int i = 0; made && i < launcher->parameters; i++)
        PyTuple_SetItem(made, i, Py_NewRef(numbers_only && PyArray_Check(parameters[i]) ? Py_None : parameters[i]));
    return made;
}

/* Floats are compared by their bits, since 0.0 equals -0.0. */
static int is_same_number(PyObject *given, PyObject *kept) {
    if (given == kept || PyArray_Check(given)) return given == kept || kept == Py_None;
    if (PyFloat_CheckExact(given) && PyFloat_CheckExact(kept)) {
        const kr_scalar a = {.f64 = PyFloat_AsDouble(given)}, b = {.f64 = PyFloat_AsDouble(kept)};
        return a.u64 == b.u64;
    }
    return PyLong_CheckExact(given) && PyLong_CheckExact(kept) && PyObject_RichCompareBool(given, kept, Py_EQ) == 1;
}

static int has_last_numbers(const kr_launcher *launcher, PyObject *const *parameters) {
    int same = launcher->last_numbers != NULL;
    for (int i = 0; same && i < launcher->parameters; i++)
        same = is_same_number(parameters[i], PyTuple_GetItem(launcher->last_numbers, i));
    return same;
}

/* An optimizer calls with the same numbers for each of a model's arrays, so the last result is kept. */
static int derive(kr_scalar *slots, kr_launcher *launcher, PyObject *const *parameters) {
    const size_t size = launcher->scalars * sizeof(kr_scalar);
    if (has_last_numbers(launcher, parameters)) return memcpy(slots, launcher->last_scalars, size), 0;
    PyObject *numbers = as_tuple(launcher, parameters, 1);
    PyObject *derived = numbers ? PyObject_CallFunctionObjArgs(launcher->derive, numbers, NULL) : NULL;
    int failed = !derived;
    for (int i = 0; i < launcher->scalars && !failed; i++) {
        PyObject *number = PyTuple_GetItem(derived, i);
        failed = !number || kr_pack(launcher->dtype[launcher->inputs + launcher->outputs + i], &slots[i], number) < 0;
    }
    if (!failed) { /* no Python runs here, so another thread sees both or neither */
        PyObject *earlier = launcher->last_numbers;
        memcpy(launcher->last_scalars, slots, size);
        launcher->last_numbers = numbers, numbers = earlier;
    }
    Py_XDECREF(numbers), Py_XDECREF(derived);
    return -failed;
}

int kr_fill_scalars(kr_scalar *slots, kr_launcher *launcher, PyObject *const *parameters) {
    if (launcher->check != Py_None) {
        PyObject *given = as_tuple(launcher, parameters, 0);
        PyObject *checked = given ? PyObject_CallFunctionObjArgs(launcher->check, given, NULL) : NULL;
        Py_XDECREF(given), Py_XDECREF(checked);
        if (!checked) return -1;
    }
    const int derives = launcher->derive != Py_None;
    if (derives && derive(slots, launcher, parameters) < 0) return -1;
    for (int i = 0, k = launcher->inputs + launcher->outputs; i < launcher->scalars; i++, k++) {
        const int source = launcher->source[k];
        PyObject *given = parameters[source < 0 ? ~source : source];
        if (source < 0) slots[i].u64 = !PyArray_Check(given) || !PyArray_NDIM((PyArrayObject *)given); /* Scalar.has_rank_0 */
        else if (!derives && kr_pack(launcher->dtype[k], &slots[i], given) < 0) return -1;
    }
    return 0;
}

/* The warm path of an op with a shape rule. registry/dispatch/arranged.py is the general path. */
#include "native.h"

enum { INPUTS, RESULTS };             /* the fields of an Arrangement */
enum { SHAPE, VIEW, OUTPUT, LAUNCH }; /* and of a Result */

static long number_at(PyObject *tuple, int index) { return PyLong_AsLong(PyTuple_GetItem(tuple, index)); }

static PyArray_Dims read_shape(PyObject *shape, npy_intp *extents) {
    const PyArray_Dims dims = {extents, (int)PyTuple_Size(shape)};
    for (int axis = 0; axis < dims.len; axis++) extents[axis] = number_at(shape, axis);
    return dims;
}

static int has_shape(PyObject *array, PyArray_Dims shape) {
    return kr_is_array(array) && PyArray_NDIM((PyArrayObject *)array) == shape.len &&
           PyArray_CompareLists(PyArray_DIMS((PyArrayObject *)array), shape.ptr, shape.len);
}

static PyObject *viewed(PyObject *operand, PyObject *view) {
    if (view == Py_None || !kr_is_array(operand)) return Py_NewRef(operand);
    npy_intp extents[NPY_MAXDIMS];
    PyArray_Dims shape = read_shape(view, extents);
    return has_shape(operand, shape) ? Py_NewRef(operand) : PyArray_Newshape((PyArrayObject *)operand, &shape, NPY_CORDER);
}

/* Calls the rule with a shape in place of each array. */
static PyObject *apply_rule(const kr_table *op, PyObject *rule, PyObject *const *parameters) {
    PyObject *given = PyTuple_New(op->parameters);
    for (int i = 0; given && i < op->parameters; i++) {
        PyObject *value = parameters[i];
        if (i >= op->arrays) Py_INCREF(value);
        else if (kr_is_array(value))
            value = PyArray_IntTupleFromIntp(PyArray_NDIM((PyArrayObject *)value), PyArray_DIMS((PyArrayObject *)value));
        else value = PyFloat_Check(value) || PyLong_Check(value) || PyArray_IsScalar(value, Number) ? PyTuple_New(0) : NULL;
        if (value) PyTuple_SetItem(given, i, value);
        else Py_CLEAR(given);
    }
    PyObject *arrangement = given ? PyObject_CallObject(rule, given) : NULL;
    Py_XDECREF(given);
    return arrangement;
}

/* The caller's array for a result, else a new one, else None for the launch to allocate it. */
static PyObject *result_array(PyObject *result, PyObject *given, const kr_launcher *launcher, PyObject *device) {
    npy_intp extents[NPY_MAXDIMS];
    const PyArray_Dims shape = read_shape(PyTuple_GetItem(result, SHAPE), extents);
    if (number_at(result, LAUNCH)) return NULL;
    if (given != Py_None) return has_shape(given, shape) ? Py_NewRef(given) : NULL;
    if (PyTuple_GetItem(result, VIEW) == Py_None) Py_RETURN_NONE;
    PyArray_Descr *dtype = launcher->dtype[launcher->inputs + number_at(result, OUTPUT)];
    return kr_allocate(device, shape.len, shape.ptr, dtype, NULL);
}

static PyObject *serve_results(PyObject *launcher, PyObject *const *inputs, PyObject *results, PyObject *out,
                               PyObject *device) {
    const int count = (int)PyTuple_Size(results), outputs = ((kr_launcher *)launcher)->outputs;
    const int listed = PyTuple_CheckExact(out);
    if (listed ? PyTuple_Size(out) != count : out != Py_None && count != 1) return kr_decline();
    PyObject *arrays = PyTuple_New(count), *outs = PyTuple_New(outputs);
    int ready = arrays && outs;
    for (int k = 0; ready && k < outputs; k++) PyTuple_SetItem(outs, k, Py_NewRef(Py_Ellipsis));
    for (int k = 0; ready && k < count; k++) {
        PyObject *result = PyTuple_GetItem(results, k), *view = NULL;
        PyObject *array = result_array(result, listed ? PyTuple_GetItem(out, k) : out, (kr_launcher *)launcher, device);
        if (array) PyTuple_SetItem(arrays, k, array), view = viewed(array, PyTuple_GetItem(result, VIEW));
        ready = view && !PyTuple_SetItem(outs, number_at(result, OUTPUT), view);
    }
    PyObject *made = ready ? kr_serve(launcher, inputs, outputs == 1 ? PyTuple_GetItem(outs, 0) : outs, device) : kr_decline();
    if (made && made != Py_NotImplemented) {
        for (int k = 0; k < count; k++) {
            PyObject *own = outputs > 1 ? PyTuple_GetItem(made, number_at(PyTuple_GetItem(results, k), OUTPUT)) : made;
            if (PyTuple_GetItem(arrays, k) == Py_None) PyTuple_SetItem(arrays, k, Py_NewRef(own));
        }
        Py_DECREF(made);
        made = Py_NewRef(count > 1 ? arrays : PyTuple_GetItem(arrays, 0));
    }
    Py_XDECREF(arrays);
    Py_XDECREF(outs);
    return made;
}

/* call_arranged(the op's Table, the formula's Table, rule, args, kwargs[, device]) -> as Table.call. */
PyObject *kr_call_arranged(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc < 5 || (PyObject *)Py_TYPE(argv[0]) != kr_table_type || (PyObject *)Py_TYPE(argv[1]) != kr_table_type)
        return kr_decline();
    const kr_table *op = (kr_table *)argv[0], *formula = (kr_table *)argv[1];
    PyObject *parameters[KR_MAX_PARAMETERS], *inputs[KR_MAX_PARAMETERS], *out;
    PyObject *arrangement = kr_match(op, argv[3], argv[4], parameters, &out) ? apply_rule(op, argv[2], parameters) : NULL;
    if (!arrangement) return kr_decline();

    int ready = 0;
    for (; ready < formula->parameters; ready++) {
        PyObject *input = PyTuple_GetItem(PyTuple_GetItem(arrangement, INPUTS), ready);
        if (!(inputs[ready] = viewed(parameters[number_at(input, 0)], PyTuple_GetItem(input, 1)))) break;
    }
    PyObject *launcher = ready == formula->parameters ? kr_find_launcher(formula, inputs) : NULL;
    PyObject *results = PyTuple_GetItem(arrangement, RESULTS), *device = argc > 5 ? argv[5] : NULL;
    PyObject *result = launcher ? serve_results(launcher, inputs, results, out, device) : kr_decline();
    Py_XDECREF(launcher);
    while (ready) Py_DecRef(inputs[--ready]);
    Py_DECREF(arrangement);
    return result;
}

/* Table: from a call's arguments to the launcher that has served such arguments before. */
#include "native.h"

/* A key holds, for each parameter, an option's value or one of these codes. They are small enough
 * for Python to keep ready-made, and clear of False and True. */
enum { PYTHON_INT = 2, PYTHON_FLOAT, PYTHON_COMPLEX, FIRST_DTYPE };

static PyObject *array_code(PyObject *value) {
    int number;
    if (kr_is_array(value)) {
        if (!PyArray_ISNOTSWAPPED((PyArrayObject *)value)) return NULL;
        number = PyArray_TYPE((PyArrayObject *)value);
    } else if (PyArray_IsScalar(value, Generic) && !PyArray_IsScalar(value, CDouble)) { /* that overflows a kr_scalar */
        PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
        if (!dtype) return NULL;
        number = dtype->type_num;
        Py_DECREF((PyObject *)dtype);
    } else {
        return NULL;
    }
    return PyLong_FromLong(FIRST_DTYPE + number);
}

static PyObject *number_code(const kr_table *self, PyObject *value, long code) {
    PyObject *special = PyDict_Size(self->special) ? PyDict_GetItemWithError(self->special, value) : NULL;
    return PyLong_FromLong(special ? -(PyLong_AsLong(special) * FIRST_DTYPE + code) : code);
}

static int is_option(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyUnicode_Check(value) || PyType_Check(value) ||
           PyArray_DescrCheck(value);
}

/* Returns null for parameters that only Python knows what to do with. */
static PyObject *make_key(const kr_table *self, PyObject *const *parameters) {
    PyObject *key = PyTuple_New(self->parameters);
    for (int i = 0; key && i < self->parameters; i++) {
        PyObject *value = parameters[i];
        PyObject *part = PyFloat_CheckExact(value)  ? number_code(self, value, PYTHON_FLOAT)
                         : PyLong_CheckExact(value) ? number_code(self, value, PYTHON_INT)
                         : PyComplex_CheckExact(value) ? PyLong_FromLong(PYTHON_COMPLEX)
                         : i < self->arrays && kr_is_array(value) ? array_code(value)
                         : is_option(value)         ? Py_NewRef(value)
                         : i < self->arrays         ? array_code(value)
                                                    : NULL;
        if (part) PyTuple_SetItem(key, i, part);
        else Py_CLEAR(key);
    }
    return key;
}

PyObject *kr_find_launcher(const kr_table *self, PyObject *const *parameters) {
    PyObject *key = make_key(self, parameters);
    PyObject *launcher = key ? Py_XNewRef(PyDict_GetItemWithError(self->launchers, key)) : NULL;
    Py_XDECREF(key);
    return launcher;
}

int kr_match(const kr_table *self, PyObject *args, PyObject *kwargs, PyObject **parameters, PyObject **out) {
    const Py_ssize_t given = PyTuple_Size(args);
    if (given < 0 || given > self->positional) return 0;
    for (int i = 0; i < self->parameters; i++) parameters[i] = PyTuple_GetItem(i < given ? args : self->defaults, i);
    *out = Py_None;
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(kwargs, &position, &name, &value);) {
        PyObject *index = PyDict_GetItemWithError(self->names, name);
        if (!index) return 0;
        const long i = PyLong_AsLong(index);
        if (i == self->parameters) *out = value; /* `out` and `stream` come last in `names` */
        else if (i > self->parameters ? value != Py_None : i < given) return 0;
        else if (i < self->parameters) parameters[i] = value;
    }
    return 1;
}

PyObject *kr_decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear(); /* the slow path meets the same fault and explains it */
    Py_RETURN_NOTIMPLEMENTED;
}

PyObject *kr_serve(PyObject *launcher, PyObject *const *parameters, PyObject *out, PyObject *device) {
    kr_frame frame;
    PyObject *result = kr_fill_frame(&frame, (kr_launcher *)launcher, parameters, out, 0, device);
    if (!result) return kr_decline();
    if (result != Py_NotImplemented && kr_launch((kr_launcher *)launcher, &frame, device) < 0) Py_CLEAR(result);
    return result;
}

/* A run-time scalar is a Python number, whatever its NumPy type was. */
static PyObject *python_number(PyObject *value) {
    if (PyFloat_CheckExact(value)) return Py_NewRef(value);
    if (PyArray_IsScalar(value, Floating)) return PyNumber_Float(value);
    return PyArray_IsScalar(value, Integer) ? PyNumber_Index(value) : Py_NewRef(value);
}

/* call(args, kwargs[, device]) -> the result, or NotImplemented with nothing written. */
static PyObject *table_call(kr_table *self, PyObject *const *argv, Py_ssize_t argc) {
    PyObject *parameters[KR_MAX_PARAMETERS], *out;
    if (argc < 2 || !kr_match(self, argv[0], argv[1], parameters, &out)) return kr_decline();
    int ready = self->arrays;
    while (ready < self->parameters && (parameters[ready] = python_number(parameters[ready]))) ready++;
    PyObject *launcher = ready == self->parameters ? kr_find_launcher(self, parameters) : NULL;
    PyObject *result = launcher ? kr_serve(launcher, parameters, out, argc > 2 ? argv[2] : NULL) : kr_decline();
    Py_XDECREF(launcher);
    while (ready > self->arrays) Py_DecRef(parameters[--ready]);
    return result;
}

/* learn(parameters, launcher) */
static PyObject *table_learn(kr_table *self, PyObject *args) {
    PyObject *given, *launcher, *parameters[KR_MAX_PARAMETERS];
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &given, kr_launcher_type, &launcher)) return NULL;
    for (int i = 0; i < self->parameters; i++)
        if (!(parameters[i] = PyTuple_GetItem(given, i))) return NULL;
    PyObject *key = make_key(self, parameters);
    if (key) PyDict_SetItem(self->launchers, key, launcher);
    Py_XDECREF(key);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void table_free(kr_table *self) {
    Py_XDECREF(self->owned);
    Py_XDECREF(self->launchers);
    kr_free_object((PyObject *)self);
}

/* Table(names, defaults, special, arrays, positional) */
static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    kr_table *self = (kr_table *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owned = Py_NewRef(args);
    if (PyArg_ParseTuple(args, "O!O!O!ii", &PyDict_Type, &self->names, &PyTuple_Type, &self->defaults, &PyDict_Type,
                         &self->special, &self->arrays, &self->positional)) {
        self->parameters = (int)PyTuple_Size(self->defaults);
        if (self->parameters > KR_MAX_PARAMETERS) PyErr_SetString(PyExc_ValueError, "too many parameters");
        else if ((self->launchers = PyDict_New())) return (PyObject *)self;
    }
    Py_DECREF((PyObject *)self);
    return NULL;
}

static PyMethodDef table_methods[] = {
    {"call", (PyCFunction)(void (*)(void))table_call, METH_FASTCALL, NULL},
    {"learn", (PyCFunction)table_learn, METH_VARARGS, NULL},
    {NULL},
};

PyType_Spec kr_table_spec = {
    "registry.Table", sizeof(kr_table), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, table_new}, {Py_tp_dealloc, table_free}, {Py_tp_methods, table_methods}, {0}},
};

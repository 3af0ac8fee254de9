/* Launcher: a formula's kernel, ready for one combination of argument types. */
#include "plan.h"

#include <stddef.h>
#include <string.h>

/* bind(parameters, out, device or None) -> a plan, or NotImplemented. The caller has dealt with overlap. */
static PyObject *launcher_bind(kr_launcher *self, PyObject *args) {
    PyObject *given, *out, *device, *parameters[KR_MAX_PARAMETERS];
    if (!PyArg_ParseTuple(args, "O!OO", &PyTuple_Type, &given, &out, &device)) return NULL;
    for (int i = 0; i < self->parameters; i++)
        if (!(parameters[i] = PyTuple_GetItem(given, i))) return NULL;
    if (device == Py_None) device = NULL;

    const int operands = self->inputs + self->outputs;
    const size_t size = offsetof(kr_frame, operands) + operands * sizeof(kr_operand) + (self->scalars + 1) * sizeof(kr_scalar);
    PyObject *storage = PyBytes_FromStringAndSize(NULL, size);
    if (!storage) return NULL;
    kr_frame *frame = memset(PyBytes_AsString(storage), 0, size);
    PyObject *result = kr_fill_frame(frame, self, parameters, out, 1, device);
    if (!result || result == Py_NotImplemented) {
        Py_DECREF(storage);
        return result;
    }
    const kr_step step = {.entry = self->entry,
                          .symbol = self->symbol,
                          .storage = storage,
                          .arguments = frame->elements ? (kr_i64 *)&frame->space : NULL,
                          .words = (size - offsetof(kr_frame, space)) / sizeof(kr_i64),
                          .operands = operands,
                          .length = kr_length_of(self, frame)};
    PyObject *held = PyTuple_Pack(3, self, given, result);
    kr_plan *plan = held ? kr_plan_of(step, held, device) : NULL;
    if (plan) plan->result = Py_NewRef(result);
    Py_XDECREF(held);
    Py_DECREF(result);
    Py_DECREF(storage);
    return (PyObject *)plan;
}

static void launcher_free(kr_launcher *self) {
    Py_XDECREF(self->owned), Py_XDECREF(self->last_numbers);
    kr_free_object((PyObject *)self);
}

/* Launcher(address, symbol, (parameters, inputs, outputs), slots, captured, check, derive, summed,
 * returns_tuple, mutates, loops), where slots holds a (dtype, parameter index) for each input, output and scalar. */
static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    kr_launcher *self = (kr_launcher *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owned = Py_NewRef(args);
    unsigned long long address;
    PyObject *slots;
    if (!PyArg_ParseTuple(args, "KU(iii)O!O!OOpppp", &address, &self->symbol, &self->parameters, &self->inputs,
                          &self->outputs, &PyTuple_Type, &slots, &PyTuple_Type, &self->captured, &self->check,
                          &self->derive, &self->summed, &self->returns_tuple, &self->mutates, &self->loops))
        goto fail;
    self->entry = (kr_entry)address;
    self->scalars = (int)PyTuple_Size(slots) - self->inputs - self->outputs;
    if (self->inputs + self->outputs > KR_MAX_OPERANDS || self->scalars > KR_MAX_SCALARS ||
        self->parameters > KR_MAX_PARAMETERS) {
        PyErr_SetString(PyExc_ValueError, "too many operands");
        goto fail;
    }
    for (int k = 0; k < PyTuple_Size(slots); k++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(slots, k), "O!i", &PyArrayDescr_Type, &self->dtype[k], &self->source[k]))
            goto fail;
    return (PyObject *)self;
fail:
    Py_DECREF((PyObject *)self);
    return NULL;
}

static PyMethodDef launcher_methods[] = {{"bind", (PyCFunction)launcher_bind, METH_VARARGS, NULL}, {NULL}};

PyType_Spec kr_launcher_spec = {
    "registry.Launcher", sizeof(kr_launcher), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, launcher_new}, {Py_tp_dealloc, launcher_free}, {Py_tp_methods, launcher_methods}, {0}},
};

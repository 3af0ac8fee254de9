/* The Python type of a launch plan, and the ways to make one. */
#include "plan.h"

#include <string.h>
#include <structmember.h>

kr_plan *kr_new_plan(PyObject *symbol, PyObject *held, Py_ssize_t steps) {
    kr_plan *plan = (kr_plan *)PyType_GenericAlloc((PyTypeObject *)kr_plan_type, 0);
    if (!plan) return NULL;
    plan->symbol = Py_NewRef(symbol), plan->held = Py_NewRef(held);
    if ((plan->steps = PyMem_Calloc(steps, sizeof(kr_step)))) return plan;
    Py_DECREF(plan);
    return (kr_plan *)PyErr_NoMemory();
}

void kr_append_step(kr_plan *plan, const kr_step *step) {
    plan->steps[plan->count++] = *step;
    Py_INCREF(step->symbol), Py_INCREF(step->storage), Py_XINCREF(step->format);
}

static void plan_free(kr_plan *self) {
    for (kr_step *step = self->steps; self->count--; step++)
        Py_DECREF(step->symbol), Py_DECREF(step->storage), Py_XDECREF(step->format);
    PyMem_Free(self->steps);
    Py_XDECREF(self->symbol), Py_XDECREF(self->held), Py_XDECREF(self->device), Py_XDECREF(self->claims);
    Py_XDECREF(self->result);
    kr_free_object((PyObject *)self);
}

kr_plan *kr_plan_of(kr_step step, PyObject *held, PyObject *device) {
    kr_plan *plan = kr_new_plan(step.symbol, held, 1);
    if (!plan) return NULL;
    if (step.arguments) kr_append_step(plan, &step);
    plan->length = step.length;
    plan->device = Py_XNewRef(device);
    return plan;
}

/* bind_packed(address, symbol, an argument struct, its format, what to keep alive, device or None) -> a plan */
PyObject *kr_bind_packed(PyObject *module, PyObject *args) {
    unsigned long long address;
    kr_step step = {0};
    PyObject *held, *device;
    if (!PyArg_ParseTuple(args, "KUSUOO", &address, &step.symbol, &step.storage, &step.format, &held, &device)) return NULL;
    step.entry = (kr_entry)address;
    step.arguments = (const kr_i64 *)PyBytes_AsString(step.storage);
    step.words = (int)(PyBytes_Size(step.storage) / sizeof(kr_i64));
    return (PyObject *)kr_plan_of(step, held, device == Py_None ? NULL : device);
}

/* sequence(plans, symbol, result[, device, claims]) -> one plan with all their steps, or NotImplemented
 * unless each is a plan. */
PyObject *kr_sequence(PyObject *module, PyObject *args) {
    PyObject *parts, *symbol, *result, *device = NULL, *claims = NULL;
    if (!PyArg_ParseTuple(args, "O!UO|OO!", &PyTuple_Type, &parts, &symbol, &result, &device, &PyTuple_Type, &claims)) return NULL;
    Py_ssize_t steps = 0;
    for (Py_ssize_t k = 0; k < PyTuple_Size(parts); k++) {
        const kr_plan *part = (kr_plan *)PyTuple_GetItem(parts, k);
        if ((PyObject *)Py_TYPE((PyObject *)part) != kr_plan_type || !part->device != !device) Py_RETURN_NOTIMPLEMENTED;
        steps += part->count;
    }
    kr_plan *whole = kr_new_plan(symbol, parts, steps);
    if (!whole) return NULL;
    whole->result = Py_NewRef(result), whole->device = Py_XNewRef(device), whole->claims = Py_XNewRef(claims);
    for (Py_ssize_t k = 0; k < PyTuple_Size(parts); k++) {
        const kr_plan *part = (kr_plan *)PyTuple_GetItem(parts, k);
        for (Py_ssize_t j = 0; j < part->count; j++) kr_append_step(whole, &part->steps[j]);
        if (PyTuple_Size(parts) == 1) whole->length = part->length;
    }
    return (PyObject *)whole;
}

static PyObject *format_of(const kr_step *step) {
    if (step->format) return Py_NewRef(step->format);
    char codes[sizeof(kr_frame) / sizeof(kr_i64) + 1];
    memset(codes, 'q', step->words);
    const kr_operand *operands = (const kr_operand *)((const kr_space *)step->arguments + 1);
    for (const kr_operand *each = operands; each < operands + step->operands; each++)
        if (each->data != (const char *)&each->number) codes[(const kr_i64 *)&each->data - step->arguments] = 'P';
    return PyUnicode_FromStringAndSize(codes, step->words);
}

/* launches(plan) -> for each step, its entry, the address of its struct, that struct's bytes and its format.
 * NotImplemented if it is not a plan. */
PyObject *kr_launches(PyObject *module, PyObject *given) {
    if ((PyObject *)Py_TYPE(given) != kr_plan_type) Py_RETURN_NOTIMPLEMENTED;
    const kr_plan *plan = (kr_plan *)given;
    PyObject *launches = PyList_New(plan->count);
    for (Py_ssize_t k = 0; launches && k < plan->count; k++) {
        const kr_step *step = &plan->steps[k];
        PyObject *bytes = PyBytes_FromStringAndSize((const char *)step->arguments, step->words * sizeof(kr_i64));
        PyObject *launch = Py_BuildValue("KKNN", (kr_u64)step->entry, (kr_u64)step->arguments, bytes, format_of(step));
        if (launch) PyList_SetItem(launches, k, launch);
        else Py_CLEAR(launches);
    }
    return launches;
}

/* result(plan) -> what a run of it returns */
PyObject *kr_result(PyObject *module, PyObject *plan) {
    if ((PyObject *)Py_TYPE(plan) != kr_plan_type) return PyErr_Format(PyExc_TypeError, "expected a launch plan");
    PyObject *result = ((kr_plan *)plan)->result;
    return Py_NewRef(result ? result : Py_None);
}

/* make_relocatable(plan, the bytes of its patches, the constants that it points into) */
PyObject *kr_make_relocatable(PyObject *module, PyObject *args) {
    kr_plan *plan;
    PyObject *patches, *constants;
    if (!PyArg_ParseTuple(args, "O!SO", kr_plan_type, &plan, &patches, &constants)) return NULL;
    const kr_patch *first = (const kr_patch *)PyBytes_AsString(patches);
    for (const kr_patch *each = first; each < first + PyBytes_Size(patches) / sizeof(kr_patch); each++)
        if (!plan->steps[each->step].patch_count++) plan->steps[each->step].patches = each;
    Py_DECREF(plan->held);
    plan->held = PyTuple_Pack(2, patches, constants);
    return plan->held ? Py_NewRef(Py_None) : NULL;
}

/* run_on(plan, device): runs a device's plan on another of the same number. */
PyObject *kr_run_on(PyObject *module, PyObject *args) {
    kr_plan *plan;
    PyObject *device;
    if (!PyArg_ParseTuple(args, "O!O", kr_plan_type, &plan, &device)) return NULL;
    return kr_run_plan(plan, NULL, device) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *plan_call(kr_plan *self, PyObject *args, PyObject *kwargs) {
    if (PyTuple_Size(args) || (kwargs && PyDict_Size(kwargs)))
        return PyErr_Format(PyExc_TypeError, "a bound call takes no arguments");
    return kr_run_plan(self, NULL, NULL) < 0 ? NULL : Py_NewRef(self->result ? self->result : Py_None);
}

static PyMemberDef plan_members[] = {
    {"symbol", T_OBJECT, offsetof(kr_plan, symbol), READONLY, "The exported name of the kernel that this call runs."},
    {NULL},
};

PyType_Spec kr_plan_spec = {
    "registry.BoundCall", sizeof(kr_plan), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_call, plan_call}, {Py_tp_dealloc, plan_free}, {Py_tp_members, plan_members}, {0}},
};

/* What a new size costs: playing tapes (backends/playback.py), and filling in launch templates
 * (tensor/taped_site.py). */
#include "plan.h"

#include <string.h>

/* In the order of _OPERATORS in backends/playback.py. Python's six comparisons come first. */
enum { ADD = 6, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, REMAINDER, ITEM, GREATEST, BRANCH, CALL };

/* A step is its operator, its result, its number of operands and those. A call's first is the function. */
static PyObject *computed(const kr_i32 *step, PyObject *registers) {
    PyObject *a = PyList_GetItem(registers, step[3]), *b = PyList_GetItem(registers, step[4]);
    switch (step[0]) {
    case ADD: return PyNumber_Add(a, b);
    case SUBTRACT: return PyNumber_Subtract(a, b);
    case MULTIPLY: return PyNumber_Multiply(a, b);
    case FLOOR_DIVIDE: return PyNumber_FloorDivide(a, b);
    case REMAINDER: return PyNumber_Remainder(a, b);
    case ITEM: return PyObject_GetItem(a, b);
    case GREATEST: {
        const int is_greater = PyObject_RichCompareBool(b, a, Py_GT);
        return is_greater < 0 ? NULL : Py_NewRef(is_greater ? b : a);
    }
    case CALL: {
        PyObject *args = PyTuple_New(step[2] - 1);
        if (!args) return NULL;
        for (int k = 1; k < step[2]; k++) PyTuple_SetItem(args, k - 1, Py_NewRef(PyList_GetItem(registers, step[3 + k])));
        PyObject *result = PyObject_CallObject(a, args);
        Py_DECREF(args);
        return result;
    }
    default: return PyObject_RichCompare(a, b, step[0]);
    }
}

/* play(the bytes of some steps, registers) -> whether each branch went as it was recorded. It sets the registers. */
PyObject *kr_play(PyObject *module, PyObject *args) {
    PyObject *code, *registers;
    if (!PyArg_ParseTuple(args, "SO!", &code, &PyList_Type, &registers)) return NULL;
    const kr_i32 *step = (const kr_i32 *)PyBytes_AsString(code), *end = step + PyBytes_Size(code) / sizeof *step;
    for (; step < end; step += 3 + step[2]) {
        if (step[0] == BRANCH) {
            const int holds = PyObject_RichCompareBool(PyList_GetItem(registers, step[3]), PyList_GetItem(registers, step[4]), Py_EQ);
            if (holds <= 0) return holds ? NULL : Py_NewRef(Py_False);
            continue;
        }
        PyObject *result = computed(step, registers);
        if (!result || PyList_SetItem(registers, step[1], result) < 0) return NULL;
    }
    Py_RETURN_TRUE;
}

/* An address: the arena's start if it `moves`, plus a number, plus one of the graph's registers. */
typedef struct {
    kr_i64 moves, number, index;
} pointer;

/* Sets a word to the sum of a pointer, one of the template's registers and a number. -1 stands for none. */
typedef struct {
    kr_i64 word, pointer, index, number;
} patch;

static kr_i64 number_in(PyObject *registers, kr_i64 index) {
    PyObject *found = index < 0 ? NULL : PyList_GetItem(registers, index);
    return found ? PyLong_AsLongLong(found) : 0;
}

static void fill(kr_i64 *words, PyObject *part, kr_i64 arena, PyObject *registers, PyObject *templates) {
    PyObject *patches = PyTuple_GetItem(part, 1), *own = PyList_GetItem(templates, PyLong_AsSsize_t(PyTuple_GetItem(part, 3)));
    const pointer *pointers = (const pointer *)PyBytes_AsString(PyTuple_GetItem(part, 2));
    const patch *each = (const patch *)PyBytes_AsString(patches), *end = each + PyBytes_Size(patches) / sizeof *each;
    for (; each < end; each++) {
        words[each->word] = number_in(own, each->index) + each->number;
        if (each->pointer < 0) continue;
        const pointer *to = &pointers[each->pointer];
        words[each->word] += arena * to->moves + to->number + number_in(registers, to->index);
    }
}

/* filled(parts, the arena's address, the graph's registers, each template's registers) -> a plan.
 * There is at least one part. Each is a plan of at most one step, the bytes of its patches and of its
 * pointers, and its template's position. */
PyObject *kr_filled(PyObject *module, PyObject *args) {
    PyObject *parts, *registers, *templates;
    long long arena;
    if (!PyArg_ParseTuple(args, "O!LO!O!", &PyTuple_Type, &parts, &arena, &PyList_Type, &registers, &PyList_Type, &templates))
        return NULL;
    const Py_ssize_t count = PyTuple_Size(parts);
    const kr_plan *model = NULL;
    Py_ssize_t size = 0;
    for (Py_ssize_t k = 0; k < count; k++) {
        model = (kr_plan *)PyTuple_GetItem(PyTuple_GetItem(parts, k), 0);
        size += model->count ? model->steps->words : 0;
    }
    PyObject *storage = PyBytes_FromStringAndSize(NULL, size * sizeof(kr_i64));
    kr_plan *plan = storage ? kr_new_plan(model->symbol, parts, count) : NULL;
    if (plan) plan->device = Py_XNewRef(model->device);
    kr_i64 *words = plan ? (kr_i64 *)PyBytes_AsString(storage) : NULL;
    for (Py_ssize_t k = 0; plan && k < count; k++) {
        PyObject *part = PyTuple_GetItem(parts, k);
        if (!(model = (kr_plan *)PyTuple_GetItem(part, 0))->count) continue;
        kr_step step = *model->steps;
        kr_keep_numbers_inside(&step, memcpy(words, step.arguments, step.words * sizeof *words));
        fill(words, part, arena, registers, templates);
        step.storage = storage, step.arguments = words, step.length = KR_LONG;
        kr_append_step(plan, &step);
        words += step.words;
    }
    Py_XDECREF(storage);
    if (PyErr_Occurred()) Py_CLEAR(plan);
    return (PyObject *)plan;
}

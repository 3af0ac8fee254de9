/* Makes a launch for given sizes and addresses from a template's (tensor/taped_site.py). */
#include "plan.h"

#include <string.h>

/* Sets a word to the sum of a pointer, a register and a number. An index of -1 stands for none. */
typedef struct {
    kr_i64 word, pointer, reg, number;
} patch;

static kr_i64 item(PyObject *list, kr_i64 index) {
    PyObject *found = index < 0 ? NULL : PyList_GetItem(list, index);
    return found ? PyLong_AsLongLong(found) : 0;
}

/* filled(a plan of at most one step, the bytes of its patches, pointers, registers) -> a patched copy */
PyObject *kr_filled(PyObject *module, PyObject *args) {
    kr_plan *model;
    PyObject *patches, *pointers, *registers;
    if (!PyArg_ParseTuple(args, "O!SO!O!", kr_plan_type, &model, &patches, &PyList_Type, &pointers, &PyList_Type, &registers))
        return NULL;
    if (!model->count) return Py_NewRef((PyObject *)model);
    kr_step step = model->steps[0];
    if (!(step.storage = PyBytes_FromStringAndSize(NULL, step.words * sizeof(kr_i64)))) return NULL;
    kr_i64 *words = memcpy(PyBytes_AsString(step.storage), step.arguments, step.words * sizeof(kr_i64));
    kr_keep_numbers_inside(&step, words);
    const patch *first = (const patch *)PyBytes_AsString(patches);
    for (const patch *each = first; each < first + PyBytes_Size(patches) / sizeof(patch); each++)
        words[each->word] = item(pointers, each->pointer) + item(registers, each->reg) + each->number;
    step.arguments = words, step.length = KR_LONG;
    kr_plan *plan = PyErr_Occurred() ? NULL : kr_plan_of(step, (PyObject *)model, model->device);
    Py_DECREF(step.storage);
    return (PyObject *)plan;
}

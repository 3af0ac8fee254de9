/* The warm path of registry.torch: a call's signature, and a launch whose results torch allocates.
 * registry/torch/launches.py fills the tuples that are read here. */
#include "exchange.h"

#include <string.h>

#include "dlpack.h"
#include "pool.h"

#define MOST_WORDS 512
#define DL_COMPLEX 5

enum { GUARDS, IS_GRAD_ENABLED, TENSOR, PARAMETER, TABLE, IS_NEG, IS_CONJ, REQUIRES_GRAD }; /* the fields of a Torch */
enum { MAKERS, CONSTANTS, CALLS, WRITTEN, RETURNED, IN_PYTHON, EMPTY_LIKE, TEAM, IS_ON_HOST }; /* of a Plan */
enum { RUNNER, ARGS, KWARGS };                                                                 /* and of each call */
enum { ARRAY = 1, INT, FLOAT, SINGLETON, STRING };

typedef struct {
    PyObject *torch;
    int by_value, records, count;
    kr_i64 words[MOST_WORDS];
} signature;

static int gives(PyObject *function, PyObject *argument, PyObject *expected) {
    PyObject *found = PyObject_CallFunctionObjArgs(function, argument, NULL);
    Py_XDECREF(found);
    return found == expected;
}

static int add_tensor(signature *call, PyObject *tensor) {
    const dl_exchange *table = PyCapsule_GetPointer(PyTuple_GetItem(call->torch, TABLE), "dlpack_exchange_api");
    dl_tensor own;
    if (!table || table->major != 1 || !table->describe || table->describe(tensor, &own)) return 0;
    if (!own.data || (own.rank && !own.strides) || call->count + 2 + 2 * own.rank > MOST_WORDS) return 0;
    if (!gives(PyTuple_GetItem(call->torch, IS_NEG), tensor, Py_False)) return 0;
    if (own.code == DL_COMPLEX && !gives(PyTuple_GetItem(call->torch, IS_CONJ), tensor, Py_False)) return 0;
    PyObject *requires_grad = call->records ? PyObject_GetAttr(tensor, PyTuple_GetItem(call->torch, REQUIRES_GRAD)) : NULL;
    Py_XDECREF(requires_grad);
    call->words[call->count++] = ARRAY | (requires_grad == Py_True) << 4 | own.code << 8 | own.bits << 16 | (kr_i64)own.rank << 32;
    call->words[call->count++] = own.device_type | (kr_i64)own.device_id << 32;
    for (int axis = 0; axis < own.rank; axis++) call->words[call->count++] = own.shape[axis], call->words[call->count++] = own.strides[axis];
    return 1;
}

static int add_string(signature *call, PyObject *string) {
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(string, &size);
    if (!text || call->count + 2 + size / 8 > MOST_WORDS) return 0;
    kr_i64 *to = call->words + call->count;
    to[0] = STRING | size << 8, to[1 + size / 8] = 0;
    memcpy(to + 1, text, size);
    return call->count += 2 + size / 8;
}

static int add_value(signature *call, PyObject *value) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (type == PyTuple_GetItem(call->torch, TENSOR) || type == PyTuple_GetItem(call->torch, PARAMETER)) return add_tensor(call, value);
    if (PyUnicode_CheckExact(value)) return add_string(call, value);
    kr_scalar bits = {0};
    int tag = SINGLETON, overflows = 0;
    if (PyLong_CheckExact(value)) tag = INT, bits.i64 = PyLong_AsLongLongAndOverflow(value, &overflows);
    else if (PyFloat_CheckExact(value)) tag = FLOAT, bits.f64 = PyFloat_AsDouble(value);
    else if (value == Py_None || PyBool_Check(value)) bits.i64 = (kr_i64)value;
    else return 0;
    if (overflows || call->count + 2 > MOST_WORDS) return 0;
    call->words[call->count++] = tag;
    call->words[call->count++] = tag == SINGLETON || call->by_value ? bits.i64 : 0;
    return 1;
}

/* torch_signature(a Torch, whether numbers count by their values, args[, kwargs]) -> bytes that hold all that a
 * launch and its autograd node depend on; or None if torch's dispatcher must see the call. */
PyObject *kr_torch_signature(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc < 3 || !PyTuple_Check(argv[2])) return PyErr_BadArgument(), NULL;
    signature call;
    call.torch = argv[0], call.by_value = argv[1] == Py_True, call.count = 0;
    int known = kr_passes(PyTuple_GetItem(call.torch, GUARDS), NULL);
    call.records = known && gives(PyTuple_GetItem(call.torch, IS_GRAD_ENABLED), NULL, Py_True);
    call.words[call.count++] = call.by_value | PyTuple_Size(argv[2]) << 8;
    for (Py_ssize_t k = 0; known && k < PyTuple_Size(argv[2]); k++) known = add_value(&call, PyTuple_GetItem(argv[2], k));
    PyObject *name, *value;
    for (Py_ssize_t position = 0; known && argc > 3 && PyDict_Next(argv[3], &position, &name, &value);)
        known = add_string(&call, name) && add_value(&call, value);
    if (known) return PyBytes_FromStringAndSize((char *)call.words, call.count * sizeof(kr_i64));
    PyObject *declined = kr_decline();
    Py_XDECREF(declined);
    return declined ? Py_NewRef(Py_None) : NULL;
}

/* A pattern of nested tuples, lists and dicts, with the pool's item in the place of each position. */
static PyObject *filled(PyObject *pattern, PyObject *pool) {
    if (PyLong_CheckExact(pattern)) return Py_XNewRef(PyTuple_GetItem(pool, PyLong_AsSsize_t(pattern)));
    if (PyDict_CheckExact(pattern)) {
        PyObject *made = PyDict_New(), *name, *own;
        for (Py_ssize_t position = 0; made && PyDict_Next(pattern, &position, &name, &own);) {
            PyObject *item = filled(own, pool);
            if (!item || PyDict_SetItem(made, name, item) < 0) Py_CLEAR(made);
            Py_XDECREF(item);
        }
        return made;
    }
    const int is_list = PyList_CheckExact(pattern);
    const Py_ssize_t size = is_list ? PyList_Size(pattern) : PyTuple_Size(pattern);
    PyObject *made = (is_list ? PyList_New : PyTuple_New)(size);
    for (Py_ssize_t k = 0; made && k < size; k++) {
        PyObject *item = filled((is_list ? PyList_GetItem : PyTuple_GetItem)(pattern, k), pool);
        if (item) (is_list ? PyList_SetItem : PyTuple_SetItem)(made, k, item);
        else Py_CLEAR(made);
    }
    return made;
}

/* The call's values, then its new results, then the plan's constants. */
static PyObject *make_pool(PyObject *plan, PyObject *values) {
    PyObject *makers = PyTuple_GetItem(plan, MAKERS), *constants = PyTuple_GetItem(plan, CONSTANTS);
    const Py_ssize_t given = PyTuple_Size(values), made = given + PyTuple_Size(makers), all = made + PyTuple_Size(constants);
    PyObject *pool = given < 0 ? NULL : PyTuple_New(all);
    for (Py_ssize_t k = 0; pool && k < all; k++) {
        PyObject *item = k < given ? PyTuple_GetItem(values, k) : k < made ? PyTuple_GetItem(makers, k - given) : PyTuple_GetItem(constants, k - made);
        if (k < given || k >= made) Py_INCREF(item);
        else if (!PyLong_CheckExact(item)) item = PyObject_CallNoArgs(item);
        else item = PyObject_CallFunctionObjArgs(PyTuple_GetItem(plan, EMPTY_LIKE), PyTuple_GetItem(values, PyLong_AsSsize_t(item)), NULL);
        if (item) PyTuple_SetItem(pool, k, item);
        else Py_CLEAR(pool);
    }
    return pool;
}

/* Returns 1 if the runner's warm path has served the call, 0 if it has declined, and -1 for an error. */
static int serve(PyObject *call, PyObject *pool, int is_on_host) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("fast"))) return -1;
    PyObject *fast = PyObject_GetAttr(PyTuple_GetItem(call, RUNNER), name);
    PyObject *args = fast ? filled(PyTuple_GetItem(call, ARGS), pool) : NULL;
    PyObject *kwargs = args ? filled(PyTuple_GetItem(call, KWARGS), pool) : NULL, *result = NULL;
    const int was_vouched_for = kr_is_vouched_for;
    kr_is_vouched_for = 1;
    if (kwargs) result = is_on_host ? kr_serve_foreign(fast, args, kwargs) : PyObject_CallFunctionObjArgs(fast, args, kwargs, NULL);
    kr_is_vouched_for = was_vouched_for;
    Py_XDECREF(fast), Py_XDECREF(args), Py_XDECREF(kwargs), Py_XDECREF(result);
    return result ? result != Py_NotImplemented : -1;
}

/* torch_launch(a Plan, the call's values) -> what the plan returns. The kernels run on torch's threads. */
PyObject *kr_torch_launch(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc != 2) return PyErr_BadArgument(), NULL;
    PyObject *plan = argv[0], *pool = make_pool(plan, argv[1]);
    if (!pool) return NULL;
    PyObject *calls = PyTuple_GetItem(plan, CALLS), *team = PyTuple_GetItem(plan, TEAM), *written = PyTuple_GetItem(plan, WRITTEN);
    const kr_team *const before = kr_current_team;
    kr_current_team = team == Py_None ? NULL : (const kr_team *)PyBytes_AsString(team);
    int served = PyTuple_Size(calls) > 0;
    for (Py_ssize_t k = 0; served > 0 && k < PyTuple_Size(calls); k++)
        served = serve(PyTuple_GetItem(calls, k), pool, PyTuple_GetItem(plan, IS_ON_HOST) == Py_True);
    for (Py_ssize_t k = 0; served > 0 && k < PyTuple_Size(written); k++)
        if (kr_mark_written(PyTuple_GetItem(pool, PyLong_AsSsize_t(PyTuple_GetItem(written, k)))) < 0) served = -1;
    if (!served) served = gives(PyTuple_GetItem(plan, IN_PYTHON), pool, Py_None) ? 1 : -1;
    kr_current_team = before;
    PyObject *result = served > 0 ? filled(PyTuple_GetItem(plan, RETURNED), pool) : NULL;
    Py_DECREF(pool);
    return result;
}

/* The warm path of registry.torch: a call's signature, and a launch whose results torch allocates.
 * registry/torch/launches.py fills the tuples that are read here. */
#include "exchange.h"

#include <string.h>
#include <sys/mman.h>

#include "dlpack.h"
#include "pool.h"

#define MOST_WORDS 512
#define DL_COMPLEX 5
#define PAGE 4096

/* The fields of a _Torch, of a _Plan, and of each of its calls. */
enum { GUARDS, IS_GRAD_ENABLED, TENSOR, PARAMETER, TABLE, IS_NEG, IS_CONJ, REQUIRES_GRAD, EMPTY_LIKE, TEAM };
enum { MAKERS, LARGE, CONSTANTS, CALLS, WRITTEN, RETURNED, IN_PYTHON, SPARE_VIEWS, TORCH };
enum { RUNNER, ARGS, KWARGS };

enum { ARRAY = 1, INT, FLOAT, SINGLETON, STRING };

typedef struct {
    PyObject *torch;
    const dl_exchange *table;
    int by_value, records, count;
    kr_i64 words[MOST_WORDS];
} signature;

static int gives(PyObject *function, PyObject *argument, PyObject *expected) {
    PyObject *found = PyObject_CallFunctionObjArgs(function, argument, NULL);
    Py_XDECREF(found);
    return found == expected;
}

/* Null, perhaps with an exception set, if this torch has no exchange table that will do. */
static const dl_exchange *table_of(PyObject *torch) {
    const dl_exchange *table = PyCapsule_GetPointer(PyTuple_GetItem(torch, TABLE), "dlpack_exchange_api");
    return table && table->major == 1 && table->describe ? table : NULL;
}

static int add_tensor(signature *call, PyObject *tensor) {
    dl_tensor own;
    if (call->table->describe(tensor, &own)) return 0;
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

/* torch_signature(a _Torch, whether numbers count by their values, args[, kwargs]) -> bytes that hold all that a
 * launch and its autograd node depend on; or None if torch's dispatcher must see the call. */
PyObject *kr_torch_signature(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc < 3 || !PyTuple_Check(argv[2])) return PyErr_BadArgument(), NULL;
    signature call;
    call.torch = argv[0], call.by_value = argv[1] == Py_True, call.count = 0;
    int known = (call.table = table_of(call.torch)) && kr_passes(PyTuple_GetItem(call.torch, GUARDS), NULL);
    call.records = known && gives(PyTuple_GetItem(call.torch, IS_GRAD_ENABLED), NULL, Py_True);
    call.words[call.count++] = call.by_value | call.records << 1 | PyTuple_Size(argv[2]) << 8;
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

/* As NumPy does for its own large arrays. Small pages would take longer to fault in than the kernel takes to fill them. */
static void advise_huge_pages(PyObject *plan, PyObject *pool) {
    PyObject *large = PyTuple_GetItem(plan, LARGE);
    const dl_exchange *table = PyTuple_Size(large) ? table_of(PyTuple_GetItem(plan, TORCH)) : NULL;
    for (Py_ssize_t k = 0; table && k < PyTuple_Size(large); k++) {
        dl_tensor own;
        if (table->describe(PyTuple_GetItem(pool, PyLong_AsSsize_t(PyTuple_GetItem(large, k))), &own)) break;
        kr_u64 bytes = own.bits / 8, skipped = -(kr_u64)own.data % PAGE;
        for (int axis = 0; axis < own.rank; axis++) bytes *= own.shape[axis];
        madvise((char *)own.data + skipped, bytes - skipped, MADV_HUGEPAGE);
    }
    PyErr_Clear();
}

/* The call's values, then its new results, then the plan's constants. */
static PyObject *make_pool(PyObject *plan, PyObject *const *values, Py_ssize_t given) {
    PyObject *makers = PyTuple_GetItem(plan, MAKERS), *constants = PyTuple_GetItem(plan, CONSTANTS);
    const Py_ssize_t made = given + PyTuple_Size(makers), all = made + PyTuple_Size(constants);
    PyObject *pool = PyTuple_New(all), *empty_like = PyTuple_GetItem(PyTuple_GetItem(plan, TORCH), EMPTY_LIKE);
    for (Py_ssize_t k = 0; pool && k < all; k++) {
        PyObject *item = k < given ? values[k] : k < made ? PyTuple_GetItem(makers, k - given) : PyTuple_GetItem(constants, k - made);
        if (k < given || k >= made) Py_INCREF(item);
        else if (!PyLong_CheckExact(item)) item = PyObject_CallNoArgs(item);
        else item = PyObject_CallFunctionObjArgs(empty_like, values[PyLong_AsSsize_t(item)], NULL);
        if (item) PyTuple_SetItem(pool, k, item);
        else Py_CLEAR(pool);
    }
    return pool;
}

/* Points an earlier call's view at this tensor's memory. Returns 0 if their types, shapes or strides differ. */
static int moved_to(PyArrayObject *view, const dl_exchange *table, PyObject *tensor) {
    dl_tensor own;
    if (table->describe(tensor, &own) || !own.data || own.device_type != DL_CPU || own.rank != PyArray_NDIM(view)) return 0;
    const npy_intp size = PyArray_ITEMSIZE(view);
    char *address = (char *)own.data + own.byte_offset;
    int is_alike = own.bits == 8 * size && !((kr_u64)address % size) && PyArray_ISALIGNED(view) && (own.strides || !own.rank);
    for (int axis = 0; is_alike && axis < own.rank; axis++)
        is_alike = own.shape[axis] == PyArray_DIM(view, axis) && own.strides[axis] * size == PyArray_STRIDE(view, axis);
    if (is_alike) ((PyArrayObject_fields *)view)->data = address;
    return is_alike;
}

/* The pool with a NumPy array over each tensor's memory, or null if one cannot be read. The arrays hold no tensor, so
 * that a later call can use them again: `earlier` is null, or what this function gave for the same plan. */
static PyObject *with_views(PyObject *pool, const dl_exchange *table, PyObject *earlier) {
    const Py_ssize_t size = PyTuple_Size(pool);
    PyObject *views = PyTuple_New(size);
    for (Py_ssize_t k = 0; views && k < size; k++) {
        PyObject *value = PyTuple_GetItem(pool, k), *view = earlier ? PyTuple_GetItem(earlier, k) : Py_None;
        PyObject *producer = kr_producer_of(value);
        int number;
        if (!producer) view = PyArray_CheckExact(view) ? NULL : Py_NewRef(value);
        else if (table && PyArray_CheckExact(view) && moved_to((PyArrayObject *)view, table, value)) Py_INCREF(view);
        else if ((view = kr_foreign_view(producer, value, 0, DL_CPU, &number))) Py_CLEAR(((PyArrayObject_fields *)view)->base);
        if (view) PyTuple_SetItem(views, k, view);
        else Py_CLEAR(views);
    }
    return views;
}

/* Returns 1 if the runner's warm path has served the call, 0 if it has declined, and -1 for an error. */
static int serve(PyObject *call, PyObject *pool) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("fast"))) return -1;
    PyObject *fast = PyObject_GetAttr(PyTuple_GetItem(call, RUNNER), name);
    PyObject *args = fast ? filled(PyTuple_GetItem(call, ARGS), pool) : NULL;
    PyObject *kwargs = args ? filled(PyTuple_GetItem(call, KWARGS), pool) : NULL;
    PyObject *result = kwargs ? PyObject_CallFunctionObjArgs(fast, args, kwargs, NULL) : NULL;
    Py_XDECREF(fast), Py_XDECREF(args), Py_XDECREF(kwargs), Py_XDECREF(result);
    return result ? result != Py_NotImplemented : -1;
}

/* Makes all of a plan's calls, by way of Python if one is not warm. Returns -1 for an error. It takes the spare views out
 * meanwhile, since another thread may come. */
static int serve_all(PyObject *plan, PyObject *pool) {
    PyObject *calls = PyTuple_GetItem(plan, CALLS), *spare = PyTuple_GetItem(plan, SPARE_VIEWS), *arrays;
    const int was_vouched_for = kr_is_vouched_for;
    kr_is_vouched_for = 1;
    if (spare == Py_None) {
        arrays = Py_NewRef(pool);
    } else {
        PyObject *earlier = PyList_GetItem(spare, 0);
        arrays = with_views(pool, table_of(PyTuple_GetItem(plan, TORCH)), earlier == Py_None ? NULL : earlier);
        PyList_SetItem(spare, 0, Py_NewRef(Py_None));
    }
    int served = arrays && PyTuple_Size(calls);
    PyErr_Clear(); /* Python meets the same fault, and explains it */
    for (Py_ssize_t k = 0; served > 0 && k < PyTuple_Size(calls); k++) served = serve(PyTuple_GetItem(calls, k), arrays);
    kr_is_vouched_for = was_vouched_for;
    if (served > 0 && spare != Py_None) PyList_SetItem(spare, 0, Py_NewRef(arrays));
    if (!served) {
        PyObject *views = arrays && spare != Py_None ? arrays : Py_None;
        PyObject *done = PyObject_CallFunctionObjArgs(PyTuple_GetItem(plan, IN_PYTHON), pool, views, NULL);
        served = done ? 1 : -1;
        Py_XDECREF(done);
    }
    Py_XDECREF(arrays);
    return served;
}

/* torch_launch(a _Plan, *the call's values) -> what the plan returns. The kernels run on torch's threads. */
PyObject *kr_torch_launch(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc < 1) return PyErr_BadArgument(), NULL;
    PyObject *plan = argv[0], *pool = make_pool(plan, argv + 1, argc - 1);
    if (!pool) return NULL;
    advise_huge_pages(plan, pool);
    PyObject *team = PyTuple_GetItem(PyTuple_GetItem(plan, TORCH), TEAM), *written = PyTuple_GetItem(plan, WRITTEN);
    const kr_team *const before = kr_current_team;
    kr_current_team = team == Py_None ? NULL : (const kr_team *)PyBytes_AsString(team);
    int served = serve_all(plan, pool);
    for (Py_ssize_t k = 0; served > 0 && k < PyTuple_Size(written); k++)
        if (kr_mark_written(PyTuple_GetItem(pool, PyLong_AsSsize_t(PyTuple_GetItem(written, k)))) < 0) served = -1;
    kr_current_team = before;
    PyObject *result = served > 0 ? filled(PyTuple_GetItem(plan, RETURNED), pool) : NULL;
    Py_DECREF(pool);
    return result;
}

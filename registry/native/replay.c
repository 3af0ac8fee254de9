/* The warm path of a template op or an array formula: from a call's signature to the plan that was recorded for it.
 * registry/dispatch/launch_plans.py records the plans, and walks the arguments in the same order. */
#include "plan.h"

#include <stdlib.h>
#include <string.h>

#include "pool.h"

/* A long list of numbers is data, and would make a signature that never comes again. */
#define MOST_NUMBERS 256
#define DEEPEST 3
#define ARENA_ALIGNMENT 64

enum { PLAN, ARENA_BYTES, CONTAINER, RESULTS, CONSTANTS, DERIVED }; /* the fields of a Recorded */
enum { ARRAY = 1, NONE, BOOL, INT, FLOAT, NUMPY_SCALAR, STRING, TUPLE, LIST, RUN_TIME, IN_PLACE };

/* A growing list of words, which starts on the stack. */
typedef struct {
    kr_i64 *at;
    size_t count, room;
    kr_i64 first[96];
} words;

static void start(words *list) { list->at = list->first, list->count = 0, list->room = sizeof list->first / sizeof(kr_i64); }

static void release(words *list) {
    if (list->at != list->first) free(list->at);
}

/* Returns the next `count` words to fill, or null if there is no memory. */
static inline kr_i64 *extend(words *list, size_t count) {
    if (list->count + count > list->room) {
        kr_i64 *larger = malloc(4 * (list->count + count) * sizeof(kr_i64));
        if (!larger) return NULL;
        memcpy(larger, list->at, list->count * sizeof(kr_i64));
        release(list);
        list->at = larger, list->room = 4 * (list->count + count);
    }
    list->count += count;
    return list->at + list->count - count;
}

static inline int push(words *list, kr_i64 word) {
    kr_i64 *to = extend(list, 1);
    return to && (*to = word, 1);
}

/* What a walk over a call's arguments finds. It holds each array, since a caller's list can change. */
typedef struct {
    words signature; /* all that planning can depend on */
    words slots;     /* each array's address and each run-time scalar's bits */
    words arrays;
    words loose, loose_bits;   /* the numbers that are arguments themselves; their bits end the signature */
    size_t first_out, end_out; /* the arrays of `out` */
    int in_out;
    int numbers;
    PyObject *device;
} reading;

static PyArrayObject *array_at(const reading *call, size_t k) { return (PyArrayObject *)call->arrays.at[k]; }

static int hold(reading *call, PyObject *array) {
    if (!push(&call->arrays, (kr_i64)array)) return 0;
    Py_INCREF(array);
    return push(&call->slots, (kr_i64)PyArray_DATA((PyArrayObject *)array));
}

/* The position of the first input that is this very array, or -1. */
static kr_i64 same_input(const reading *call, PyArrayObject *array) {
    const size_t bytes = PyArray_NDIM(array) * sizeof(npy_intp);
    for (size_t k = 0; k < call->first_out; k++) {
        PyArrayObject *other = array_at(call, k);
        if (PyArray_DATA(other) == PyArray_DATA(array) && PyArray_TYPE(other) == PyArray_TYPE(array) &&
            PyArray_NDIM(other) == PyArray_NDIM(array) && PyArray_SIZE(array) &&
            (!bytes || (!memcmp(PyArray_DIMS(other), PyArray_DIMS(array), bytes) &&
                        !memcmp(PyArray_STRIDES(other), PyArray_STRIDES(array), bytes))))
            return k;
    }
    return -1;
}

static int read_array(reading *call, PyArrayObject *array) {
    const int rank = PyArray_NDIM(array);
    const kr_i64 input = call->in_out ? same_input(call, array) : -1;
    if (input >= 0 && !push(&call->signature, IN_PLACE | input << 8)) return 0;
    kr_i64 *to = PyArray_ISALIGNED(array) && PyArray_ISNOTSWAPPED(array) ? extend(&call->signature, 1 + 2 * rank) : NULL;
    if (!to) return 0;
    *to++ = ARRAY | rank << 8 | (kr_i64)PyArray_TYPE(array) << 16;
    for (int axis = 0; axis < rank; axis++) *to++ = PyArray_DIM(array, axis), *to++ = PyArray_STRIDE(array, axis);
    return hold(call, (PyObject *)array);
}

static int read_string(reading *call, PyObject *string) {
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(string, &size);
    kr_i64 *to = text ? extend(&call->signature, 2 + size / 8) : NULL;
    if (!to) return 0;
    to[0] = STRING | size << 8, to[1 + size / 8] = 0;
    memcpy(to + 1, text, size);
    return 1;
}

/* Returns the number's tag, or 0 if it is none that fits in a word. */
static kr_i64 read_number(PyObject *value, kr_scalar *bits) {
    int overflows = 0;
    bits->i64 = 0;
    if (PyLong_CheckExact(value)) return bits->i64 = PyLong_AsLongLongAndOverflow(value, &overflows), overflows ? 0 : INT;
    if (PyFloat_CheckExact(value)) return bits->f64 = PyFloat_AsDouble(value), FLOAT;
    if (value == Py_None) return NONE;
    if (PyBool_Check(value)) return bits->i64 = value == Py_True, BOOL;
    PyArray_Descr *dtype = PyArray_CheckAnyScalarExact(value) ? PyArray_DescrFromScalar(value) : NULL;
    const int fits = dtype && PyDataType_ISNUMBER(dtype) && PyDataType_ELSIZE(dtype) <= 8;
    const kr_i64 tag = fits ? (PyArray_ScalarAsCtype(value, bits), NUMPY_SCALAR | dtype->type_num << 8) : 0;
    Py_XDECREF(dtype);
    return tag;
}

/* Returns 0 for a value that only Python knows what to do with. */
static int read_value(reading *call, PyObject *value, int depth) {
    if ((PyObject *)Py_TYPE(value) == (call->device ? kr_view_type : (PyObject *)&PyArray_Type)) return read_array(call, (PyArrayObject *)value);
    if (PyUnicode_CheckExact(value)) return read_string(call, value);
    const int is_list = PyList_CheckExact(value);
    if (!is_list && !PyTuple_CheckExact(value)) {
        kr_scalar bits;
        const kr_i64 tag = ++call->numbers <= MOST_NUMBERS ? read_number(value, &bits) : 0;
        if (!tag || !push(&call->signature, tag)) return 0;
        if (depth || tag == NONE || tag == BOOL) return push(&call->signature, bits.i64);
        return push(&call->loose, (kr_i64)value) && push(&call->loose_bits, bits.i64);
    }
    const Py_ssize_t size = is_list ? PyList_Size(value) : PyTuple_Size(value);
    int known = depth < DEEPEST && push(&call->signature, (is_list ? LIST : TUPLE) | size << 8);
    for (Py_ssize_t k = 0; known && k < size; k++)
        known = read_value(call, is_list ? PyList_GetItem(value, k) : PyTuple_GetItem(value, k), depth + 1);
    return known;
}

/* A run-time scalar goes to the kernel as the int or float that `kind` names, and its value makes no plan. */
static int read_run_time(reading *call, PyObject *value, PyObject *kind) {
    kr_scalar bits;
    kr_i64 tag = read_number(value, &bits);
    const int wants_float = kind == (PyObject *)&PyFloat_Type;
    if (wants_float && (tag == INT || (tag && PyArray_IsScalar(value, Floating))))
        bits.f64 = PyFloat_AsDouble(value), tag = FLOAT;
    if (!wants_float && tag && PyArray_IsScalar(value, SignedInteger)) bits.i64 = PyLong_AsLongLong(value), tag = INT;
    return tag == (wants_float ? FLOAT : INT) && !PyErr_Occurred() && push(&call->signature, RUN_TIME) &&
           push(&call->slots, bits.i64);
}

static void finish(reading *call) {
    for (size_t k = 0; k < call->arrays.count; k++) Py_DECREF(array_at(call, k));
    release(&call->signature), release(&call->slots), release(&call->arrays), release(&call->loose), release(&call->loose_bits);
}

/* Returns the signature, or null. Either way, `finish` must follow. */
static PyObject *read_call(reading *call, PyObject *run_time, PyObject *args, PyObject *kwargs, PyObject *device) {
    start(&call->signature), start(&call->slots), start(&call->arrays), start(&call->loose), start(&call->loose_bits);
    call->first_out = call->end_out = call->numbers = call->in_out = 0;
    call->device = device == Py_None ? NULL : device;
    int known = push(&call->signature, call->device ? ((kr_device *)device)->number : kr_threads()) && read_value(call, args, -1);
    PyObject *name, *value;
    for (Py_ssize_t position = 0; known && PyDict_Next(kwargs, &position, &name, &value);) {
        PyObject *kind = PyDict_GetItem(run_time, name);
        if ((call->in_out = !PyUnicode_CompareWithASCIIString(name, "out"))) call->first_out = call->arrays.count;
        known = read_string(call, name) && (kind ? read_run_time(call, value, kind) : read_value(call, value, 0));
        if (call->in_out) call->end_out = call->arrays.count;
    }
    for (size_t k = 0; known && k < call->loose.count; k++) known = push(&call->signature, call->loose_bits.at[k]);
    return known ? PyBytes_FromStringAndSize((char *)call->signature.at, call->signature.count * sizeof(kr_i64)) : NULL;
}

/* A plan is recorded on outputs that are writable, and apart from all but an input that is the same array. */
static int can_write_outputs(const reading *call, PyObject *constants) {
    for (size_t k = call->first_out; k < call->end_out; k++) {
        if (!PyArray_ISWRITEABLE(array_at(call, k))) return 0;
        const size_t input = same_input(call, array_at(call, k));
        for (size_t j = 0; j < call->arrays.count; j++)
            if (j != k && j != input && kr_may_overlap(array_at(call, k), array_at(call, j))) return 0;
        for (Py_ssize_t j = 0; j < PyTuple_Size(constants); j++)
            if (kr_may_overlap(array_at(call, k), (PyArrayObject *)PyTuple_GetItem(constants, j))) return 0;
    }
    return 1;
}

/* A result is recorded as None, as its index among the call's arrays, or as a dtype and the bytes of a shape and strides. */
static PyObject *make_result(reading *call, PyObject *recorded) {
    if (recorded == Py_None) return Py_NewRef(Py_None);
    if (PyLong_CheckExact(recorded)) return Py_NewRef(array_at(call, PyLong_AsSsize_t(recorded)));
    PyObject *dtype = PyTuple_GetItem(recorded, 0), *geometry = PyTuple_GetItem(recorded, 1);
    const int rank = (int)(PyBytes_Size(geometry) / (2 * sizeof(npy_intp)));
    const npy_intp *shape = (npy_intp *)PyBytes_AsString(geometry);
    PyObject *made = call->device ? kr_device_array(call->device, (PyArray_Descr *)dtype, rank, shape, shape + rank)
                                  : kr_host_array((PyArray_Descr *)dtype, rank, shape, shape + rank, NULL);
    if (made && !hold(call, made)) Py_CLEAR(made);
    return made;
}

/* The last slots are those of the new results, and then the arena's. */
static PyObject *allocate(reading *call, PyObject *recorded) {
    PyObject *container = PyTuple_GetItem(recorded, CONTAINER), *items = PyTuple_GetItem(recorded, RESULTS), *result;
    if (container == Py_None) {
        result = make_result(call, PyTuple_GetItem(items, 0));
    } else {
        const int is_list = container == (PyObject *)&PyList_Type;
        result = (is_list ? PyList_New : PyTuple_New)(PyTuple_Size(items));
        for (Py_ssize_t k = 0; result && k < PyTuple_Size(items); k++) {
            PyObject *item = make_result(call, PyTuple_GetItem(items, k));
            if (item) (is_list ? PyList_SetItem : PyTuple_SetItem)(result, k, item);
            else Py_CLEAR(result);
        }
    }
    npy_intp bytes = PyLong_AsSsize_t(PyTuple_GetItem(recorded, ARENA_BYTES));
    if (!result || !bytes) return result;
    bytes += ARENA_ALIGNMENT;
    PyArray_Descr *byte = PyArray_DescrFromType(NPY_UINT8);
    PyObject *arena = kr_allocate(call->device, 1, &bytes, byte, NULL);
    Py_DECREF(byte);
    if (arena && hold(call, arena)) call->slots.at[call->slots.count - 1] += -(kr_u64)PyArray_DATA((PyArrayObject *)arena) % ARENA_ALIGNMENT;
    else Py_CLEAR(result);
    Py_XDECREF(arena);
    return result;
}

/* A plan that serves many values of the call's numbers, or null. What is derived from them takes the next slots. */
static PyObject *chosen_by(PyObject *choose, reading *call, PyObject *signature) {
    PyObject *given = choose != Py_None && call->loose.count ? PyTuple_New(1 + call->loose.count) : NULL;
    if (!given) return NULL;
    PyTuple_SetItem(given, 0, Py_NewRef(signature));
    for (size_t k = 0; k < call->loose.count; k++) PyTuple_SetItem(given, 1 + k, Py_NewRef((PyObject *)call->loose.at[k]));
    PyObject *found = PyObject_CallObject(choose, given);
    PyObject *recorded = found && found != Py_None ? Py_NewRef(PyTuple_GetItem(found, 0)) : NULL;
    for (Py_ssize_t k = 1; recorded && k < PyTuple_Size(found); k++) {
        PyArray_Descr *dtype = (PyArray_Descr *)PyTuple_GetItem(PyTuple_GetItem(recorded, DERIVED), k - 1);
        kr_scalar bits;
        if (kr_pack(dtype, &bits, PyTuple_GetItem(found, k)) < 0 || !push(&call->slots, bits.i64)) Py_CLEAR(recorded);
    }
    Py_DECREF(given), Py_XDECREF(found);
    return recorded;
}

/* replay(plans by signature, choose, kinds of the run-time scalars by name, args, kwargs[, device]) -> as Table.call
 * `choose` is None, or takes a signature that has no plan and its numbers to None or (a plan, *its derived numbers). */
PyObject *kr_replay(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc < 5) return kr_decline();
    reading call;
    PyObject *signature = read_call(&call, argv[2], argv[3], argv[4], argc > 5 ? argv[5] : NULL);
    PyObject *recorded = signature ? Py_XNewRef(PyDict_GetItemWithError(argv[0], signature)) : NULL;
    if (signature && !recorded) recorded = chosen_by(argv[1], &call, signature);
    const int serves = recorded && recorded != Py_None && can_write_outputs(&call, PyTuple_GetItem(recorded, CONSTANTS));
    PyObject *result = serves ? allocate(&call, recorded) : NULL;
    const int outcome = result ? kr_run_plan((kr_plan *)PyTuple_GetItem(recorded, PLAN), call.slots.at, call.device) : KR_DECLINED;
    if (outcome) Py_CLEAR(result);
    if (outcome == KR_DECLINED) result = kr_decline();
    Py_XDECREF(recorded), Py_XDECREF(signature);
    finish(&call);
    return result;
}

typedef struct {
    const char *flags;
    kr_i64 count;
} flag_list;

static int decline_if_flagged(const void *arguments, const kr_context *context) {
    const flag_list *list = arguments;
    for (kr_i64 k = 0; k < list->count; k++)
        if (list->flags[k]) return KR_DECLINED;
    return KR_OK;
}

/* flag_test() -> the address of a host kernel that takes a flag_list. If any flag is set, the replay stops and is declined. */
PyObject *kr_flag_test(PyObject *module, PyObject *unused) { return PyLong_FromVoidPtr((void *)decline_if_flagged); }

/* signature(kinds of the run-time scalars by name, args, kwargs[, device]) -> bytes, or NotImplemented if it has none. */
PyObject *kr_signature(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    if (argc < 3) return kr_decline();
    reading call;
    PyObject *signature = read_call(&call, argv[0], argv[1], argv[2], argc > 3 ? argv[3] : NULL);
    finish(&call);
    return signature ? signature : kr_decline();
}

/* Launcher, a kernel ready for one combination of argument types, and Call, a bound launch. */
#include "native.h"

#include <structmember.h>
#include <unistd.h>

#include "interrupt.h"
#include "pool.h"
#include "tiling.h"

/* How long a launch may take. A tiny one is over sooner than another thread could use the GIL, and keeps
 * it. Only a long one is watched for signals, which costs about 0.1 us. A formula is judged by its size,
 * and a bound call is also brief once it has run that fast. */
enum length { LONG, BRIEF, TINY };
#define TINY_ELEMENTS 512
#define BRIEF_ELEMENTS 65536
#define BRIEF_NANOSECONDS 50000
#define BRIEF_PARTS_PER_CHECK 32

static kr_i64 uncached_bytes;

/* An output as large as the last cache would only push its own start out of it. */
__attribute__((constructor)) static void measure_cache(void) {
    const long size = sysconf(_SC_LEVEL3_CACHE_SIZE);
    uncached_bytes = size > 16 << 20 ? size : 16 << 20;
}

static kr_context cpu_context(int fresh, int watched) {
    return (kr_context){.run = kr_run,
                        .uncached_bytes = fresh ? 0 : uncached_bytes,
                        .parallel = watched ? kr_parallel_or_leave : kr_parallel,
                        .parallel_with_scratch = watched ? kr_parallel_with_scratch_or_leave : kr_parallel_with_scratch,
                        .threads = kr_threads()};
}

static int checked(int status, PyObject *symbol) {
    if (status == KR_OK) return 0;
    PyObject *error = PyObject_CallFunction(kr_status_error, "Oi", symbol, status);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return -1;
}

/* `*symbol` is read after the run, for the error's message. */
static inline int run_on_cpu(kr_entry entry, PyObject *const *symbol, const void *arguments, int fresh, enum length length) {
    const kr_context context = cpu_context(fresh, length == LONG);
    int status, raised = 0;
    if (length == LONG) {
        status = kr_run_watched(entry, arguments, &context, &raised);
    } else {
        PyThreadState *thread = length == TINY ? NULL : PyEval_SaveThread();
        status = entry(arguments, &context);
        if (thread) PyEval_RestoreThread(thread);
    }
    return raised ? -1 : checked(status, *symbol);
}

static int run_on_device(PyObject *launch, kr_entry entry, PyObject *symbol, const void *arguments) {
    PyObject *done = PyObject_CallFunction(launch, "OKK", symbol, (kr_u64)entry, (kr_u64)arguments);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static enum length length_of(const kr_frame *frame) {
    return frame->elements < TINY_ELEMENTS ? TINY : frame->elements < BRIEF_ELEMENTS ? BRIEF : LONG;
}

static PyObject *launch_function(PyObject *device) { return device ? PyTuple_GetItem(device, KR_LAUNCH) : NULL; }

int kr_launch(const kr_launcher *launcher, const kr_frame *frame, PyObject *device) {
    if (!frame->elements) return 0;
    if (device) return run_on_device(launch_function(device), launcher->entry, launcher->symbol, &frame->space);
    return run_on_cpu(launcher->entry, &launcher->symbol, &frame->space, frame->fresh, length_of(frame));
}

typedef struct call {
    PyObject_HEAD
    kr_entry entry;
    PyObject *symbol;
    PyObject *held;      /* every array that the arguments point into */
    PyObject *on_device; /* null, or the function that launches */
    PyObject *result;
    kr_frame *frame; /* a transform's arguments, or null */
    const void *packed;
    struct call **parts; /* if set, this call is those, up to a null one */
    _Atomic enum length length;
} call;

static int is_empty(const call *self) { return self->frame && !self->frame->elements; }
static const void *arguments_of(const call *self) { return self->frame ? &self->frame->space : self->packed; }

/* A call, and where to put the symbol of each launch as it starts. */
typedef struct {
    call *whole;
    PyObject **symbol;
} progress;

static int enter_unwatched(const void *state, const kr_context *context) {
    const progress *own = state;
    int status = KR_OK;
    for (call **part = own->whole->parts; *part && !status; part++)
        if (!is_empty(*part)) *own->symbol = (*part)->symbol, status = (*part)->entry(arguments_of(*part), context);
    return status;
}

/* Also times the call and each of its parts, to find those that need no watching. */
static int enter_watched(const void *state, const kr_context *context) {
    const progress *own = state;
    call *self = own->whole;
    kr_watch *const watch = kr_current_watch;
    const kr_context plain = cpu_context(0, 0);
    const kr_i64 start = kr_now();
    int status = self->parts ? KR_OK : self->entry(arguments_of(self), context);
    for (int k = 0; self->parts && self->parts[k] && !status && !watch->stopped; k++) {
        call *part = self->parts[k];
        *own->symbol = part->symbol;
        const int is_long = part->length == LONG;
        if (is_long) {
            status = enter_watched(&(progress){part, own->symbol}, context);
        } else if (!is_empty(part)) {
            kr_current_watch = NULL;
            status = part->entry(arguments_of(part), &plain);
            kr_current_watch = watch;
        }
        if (is_long || k % BRIEF_PARTS_PER_CHECK == 0) kr_should_stop();
    }
    if (!status && !watch->stopped && kr_now() - start < BRIEF_NANOSECONDS) self->length = BRIEF;
    return status;
}

static int run_call(call *self) {
    if (is_empty(self)) return 0;
    if (self->on_device) return run_on_device(self->on_device, self->entry, self->symbol, arguments_of(self));
    const int fresh = self->frame && self->frame->fresh;
    const enum length length = self->length;
    PyObject *symbol = self->symbol;
    if (length != LONG && !self->parts) return run_on_cpu(self->entry, &symbol, arguments_of(self), fresh, length);
    return run_on_cpu(length == LONG ? enter_watched : enter_unwatched, &symbol, &(progress){self, &symbol}, fresh, length);
}

static PyObject *call_run(call *self, PyObject *args, PyObject *kwargs) {
    if (PyTuple_Size(args) || (kwargs && PyDict_Size(kwargs)))
        return PyErr_Format(PyExc_TypeError, "a bound call takes no arguments");
    return run_call(self) < 0 ? NULL : Py_NewRef(self->result ? self->result : Py_None);
}

static void call_free(call *self) {
    Py_XDECREF(self->symbol);
    Py_XDECREF(self->held);
    Py_XDECREF(self->on_device);
    Py_XDECREF(self->result);
    PyMem_Free(self->frame);
    PyMem_Free(self->parts);
    kr_free_object((PyObject *)self);
}

static PyMemberDef call_members[] = {
    {"symbol", T_OBJECT, offsetof(call, symbol), READONLY, "The exported name of the kernel that this call runs."},
    {"_result", T_OBJECT, offsetof(call, result), 0, NULL},
    {NULL},
};

/* (entry, address of the arguments), or None if there is nothing to launch. */
static PyObject *call_launch(call *self, void *unused) {
    if (self->parts || is_empty(self)) Py_RETURN_NONE;
    return Py_BuildValue("KK", (kr_u64)self->entry, (kr_u64)arguments_of(self));
}

static PyGetSetDef call_getters[] = {{"_launch", (getter)call_launch}, {NULL}};

PyType_Spec kr_call_spec = {
    "registry.BoundCall", sizeof(call), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_call, call_run}, {Py_tp_dealloc, call_free}, {Py_tp_members, call_members},
                    {Py_tp_getset, call_getters}, {0}},
};

static call *new_call(kr_entry entry, PyObject *symbol, PyObject *device) {
    call *made = (call *)PyType_GenericAlloc((PyTypeObject *)kr_call_type, 0);
    if (made) made->entry = entry, made->symbol = Py_NewRef(symbol), made->on_device = Py_XNewRef(launch_function(device));
    return made;
}

/* bind_packed(address, symbol, the bytes of an argument struct, what to keep alive, device or None) -> Call */
PyObject *kr_bind_packed(PyObject *module, PyObject *args) {
    unsigned long long address;
    PyObject *symbol, *packed, *held, *device;
    if (!PyArg_ParseTuple(args, "KUSOO", &address, &symbol, &packed, &held, &device)) return NULL;
    call *bound = new_call((kr_entry)address, symbol, device == Py_None ? NULL : device);
    if (!bound) return NULL;
    bound->packed = PyBytes_AsString(packed);
    if (!(bound->held = PyTuple_Pack(2, packed, held))) Py_CLEAR(bound);
    return (PyObject *)bound;
}

/* sequence(steps, symbol, result) -> one Call that runs them with the GIL released, or NotImplemented
 * unless each is a single launch on the CPU. */
PyObject *kr_sequence(PyObject *module, PyObject *args) {
    PyObject *steps, *symbol, *result;
    if (!PyArg_ParseTuple(args, "O!UO", &PyTuple_Type, &steps, &symbol, &result)) return NULL;
    call *whole = new_call(NULL, symbol, NULL);
    if (!whole) return NULL;
    whole->held = Py_NewRef(steps), whole->result = Py_NewRef(result);
    whole->parts = PyMem_Calloc(PyTuple_Size(steps) + 1, sizeof(call *));
    PyObject *answer = whole->parts ? (PyObject *)whole : PyErr_NoMemory();
    for (Py_ssize_t k = 0; answer && k < PyTuple_Size(steps); k++) {
        call *part = whole->parts[k] = (call *)PyTuple_GetItem(steps, k);
        if ((PyObject *)Py_TYPE((PyObject *)part) != kr_call_type || part->on_device || part->parts) answer = Py_NotImplemented;
    }
    Py_XINCREF(answer);
    Py_DECREF((PyObject *)whole);
    return answer;
}

/* bind(parameters, out, device or None) -> Call, or NotImplemented. The caller has dealt with overlap. */
static PyObject *launcher_bind(kr_launcher *self, PyObject *args) {
    PyObject *given, *out, *device, *parameters[KR_MAX_PARAMETERS];
    if (!PyArg_ParseTuple(args, "O!OO", &PyTuple_Type, &given, &out, &device)) return NULL;
    for (int i = 0; i < self->parameters; i++)
        if (!(parameters[i] = PyTuple_GetItem(given, i))) return NULL;
    if (device == Py_None) device = NULL;
    call *bound = new_call(self->entry, self->symbol, device);
    if (!bound) return NULL;
    bound->frame = PyMem_Malloc(sizeof(kr_frame));
    bound->result = bound->frame ? kr_fill_frame(bound->frame, self, parameters, out, 1, device) : PyErr_NoMemory();
    const int declined = bound->result == Py_NotImplemented;
    if (!declined && bound->result && (bound->held = PyTuple_Pack(3, self, given, bound->result))) {
        bound->length = length_of(bound->frame);
        return (PyObject *)bound;
    }
    Py_DECREF((PyObject *)bound);
    return declined ? Py_NewRef(Py_NotImplemented) : NULL;
}

static void launcher_free(kr_launcher *self) {
    Py_XDECREF(self->owned);
    kr_free_object((PyObject *)self);
}

/* Launcher(address, symbol, (parameters, inputs, outputs), slots, captured, derive, summed, returns_tuple),
 * where slots holds a (dtype, parameter index) for each input, output and scalar. */
static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    kr_launcher *self = (kr_launcher *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owned = Py_NewRef(args);
    unsigned long long address;
    PyObject *slots;
    if (!PyArg_ParseTuple(args, "KU(iii)O!O!Opp", &address, &self->symbol, &self->parameters, &self->inputs,
                          &self->outputs, &PyTuple_Type, &slots, &PyTuple_Type, &self->captured, &self->derive,
                          &self->summed, &self->returns_tuple))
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

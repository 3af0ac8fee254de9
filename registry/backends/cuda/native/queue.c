/* CudaQueue: a stream as a device of the native runtime, and the choice of a call's stream. */
#include "backend.h"

#include <structmember.h>

/* The queues whose handles are known to stay valid, newest first. The list does not own them. */
static kr_queue *known;

/* An event may be destroyed while a wait for it is still queued. */
CUresult kr_wait_for(kr_queue *queue, kr_queue *other) {
    if (queue->stream == other->stream && queue->context == other->context) return 0;
    uint64_t own, others;
    CUresult status = kr_capture_of(queue, &own);
    if (status || (status = kr_capture_of(other, &others))) return status;
    /* A graph cannot wait for what is outside it, so whoever launches it must. The other way round,
     * the wait would draw this stream into the capture. */
    if (own != others) return own ? 0 : CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    CUevent event = NULL;
    CUresult ignored;
    KR_VISIT(status, other, 0, {
        status = kr_driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
        if (!status) status = kr_driver.cuEventRecord(event, other->stream);
    });
    if (!status) KR_VISIT(status, queue, 0, status = kr_driver.cuStreamWaitEvent(queue->stream, event, 0));
    if (event) KR_VISIT(ignored, other, 0, kr_driver.cuEventDestroy_v2(event));
    return status;
}

/* 0 and 1 name the default stream, and it is ordered with 2, which is a different one a thread. */
static kr_queue *find(int number, void *handle) {
    kr_queue *queue = known;
    if ((uintptr_t)handle <= 2) handle = NULL;
    while (queue && (queue->stream != handle || queue->device.number != number)) queue = queue->next_known;
    return queue;
}

static kr_device *choose(int number, void *const *handle, PyObject *const *storages, int count) {
    kr_queue *queue = NULL;
    for (int k = 0; !handle && !queue && k < count; k++) queue = kr_capturing_queue((kr_memory *)storages[k]);
    if (!queue) queue = find(number, handle ? *handle : NULL);
    return queue && queue->device.number == number ? (kr_device *)Py_NewRef(queue) : NULL;
}

/* Whether another library's stream says that it is of another GPU. CuPy's default stream says -1. */
static int is_elsewhere(PyObject *stream, int number) {
    PyObject *index = PyObject_GetAttrString(stream, "device_index");
    if (!index) PyErr_Clear(), index = PyObject_GetAttrString(stream, "device_id");
    const long own = index && PyLong_Check(index) ? PyLong_AsLong(index) : -1;
    Py_XDECREF(index);
    PyErr_Clear();
    return own >= 0 && own != number;
}

/* Another library's stream must have been met before. */
static kr_device *of_protocol(int number, PyObject *stream) {
    PyObject *answer = is_elsewhere(stream, number) ? NULL : PyObject_CallMethod(stream, "__cuda_stream__", NULL), *given;
    int version;
    const int is_read = answer && PyTuple_Check(answer) && PyArg_ParseTuple(answer, "iO!", &version, &PyLong_Type, &given) && !version;
    void *handle = is_read ? (void *)PyLong_AsUnsignedLongLong(given) : NULL;
    Py_XDECREF(answer);
    return is_read && !PyErr_Occurred() ? choose(number, &handle, NULL, 0) : NULL;
}

/* Our own Stream holds its queue. */
static kr_device *given(int number, PyObject *stream) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("_queue"))) return NULL;
    PyObject *queue = PyObject_GetAttr(stream, name);
    if (queue && (PyObject *)Py_TYPE(queue) == kr_queue_type) {
        if (((kr_device *)queue)->number != number) Py_CLEAR(queue);
        return (kr_device *)queue;
    }
    Py_XDECREF(queue);
    PyErr_Clear();
    return of_protocol(number, stream);
}

static const kr_place place = {
    .dlpack_type = 2,
    .storage_type = &kr_memory_type,
    .given = given,
    .choose = choose,
    .allocate = kr_cuda_allocate,
    .claim = kr_cuda_claim,
    .launch = kr_cuda_launch,
};

PyObject *kr_cuda_place(void) { return PyCapsule_New((void *)&place, KR_PLACE_CAPSULE, NULL); }

/* CudaQueue(gpu, number, context, pool, handle, owner, destroys the stream) */
static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *gpu, *owner;
    unsigned long long context, pool, stream;
    int number, destroys;
    if (!PyArg_ParseTuple(args, "OiKKKOp", &gpu, &number, &context, &pool, &stream, &owner, &destroys)) return NULL;
    kr_queue *self = (kr_queue *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->device.place = &place, self->device.number = number;
    self->context = (CUcontext)context, self->pool = (CUmemoryPool)pool, self->stream = (CUstream)stream;
    self->gpu = Py_NewRef(gpu), self->owner = Py_NewRef(owner), self->destroys_stream = destroys;
    pthread_mutex_init(&self->launching, NULL);
    return (PyObject *)self;
}

static void forget(kr_queue *self) {
    kr_queue **link = &known;
    while (*link && *link != self) link = &(*link)->next_known;
    if (*link) *link = self->next_known;
}

/* A free would become part of a capture, so the scratch of a stream that is dropped in one is lost. */
static void queue_free(kr_queue *self) {
    forget(self);
    CUresult ignored;
    if (self->scratch && !kr_is_blocked(self)) KR_VISIT(ignored, self, 1, kr_driver.cuMemFreeAsync(self->scratch, self->stream));
    if (self->destroys_stream) KR_VISIT(ignored, self, 1, kr_driver.cuStreamDestroy_v2(self->stream));
    Py_DECREF(self->gpu), Py_DECREF(self->owner);
    kr_free_object((PyObject *)self);
}

static PyObject *queue_publish(kr_queue *self, PyObject *unused) {
    forget(self);
    self->next_known = known, known = self;
    Py_RETURN_NONE;
}

static PyObject *queue_wait_for(kr_queue *self, PyObject *args) {
    kr_queue *other;
    if (!PyArg_ParseTuple(args, "O!", kr_queue_type, &other)) return NULL;
    return kr_check(self, kr_wait_for(self, other), "ordering two streams") < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *queue_is_capturing(kr_queue *self, PyObject *unused) {
    uint64_t capture;
    const CUresult status = kr_capture_of(self, &capture);
    return PyBool_FromLong(capture || status == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

static PyObject *queue_is_blocked(kr_queue *self, PyObject *unused) { return PyBool_FromLong(kr_is_blocked(self)); }

static PyMethodDef queue_methods[] = {
    {"publish", (PyCFunction)queue_publish, METH_NOARGS, NULL},
    {"wait_for", (PyCFunction)queue_wait_for, METH_VARARGS, NULL},
    {"is_capturing", (PyCFunction)queue_is_capturing, METH_NOARGS, NULL},
    {"is_blocked", (PyCFunction)queue_is_blocked, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef queue_members[] = {
    {"gpu", T_OBJECT, offsetof(kr_queue, gpu), READONLY, NULL},
    {"handle", T_ULONGLONG, offsetof(kr_queue, stream), READONLY, NULL},
    {NULL},
};

PyType_Spec kr_queue_spec = {
    "registry.CudaQueue", sizeof(kr_queue), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, queue_new}, {Py_tp_dealloc, queue_free}, {Py_tp_methods, queue_methods},
                    {Py_tp_members, queue_members}, {0}},
};

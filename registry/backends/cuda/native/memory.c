/* CudaStorage: device memory that knows which streams have used it, so that work on it is ordered. */
#include "backend.h"

#include <string.h>
#include <structmember.h>

#include "exchange.h"

#define EACH_QUEUE(queue, list)                                                 \
    for (Py_ssize_t index = 0; (list) && index < PyList_Size(list); index++)    \
        for (kr_queue *queue = (kr_queue *)PyList_GetItem(list, index); queue; queue = NULL)

static int has(PyObject *list, kr_queue *queue) {
    EACH_QUEUE(each, list) if (each == queue) return 1;
    return 0;
}

static int add(PyObject **list, kr_queue *queue) {
    if (has(*list, queue)) return 0;
    return *list || (*list = PyList_New(0)) ? PyList_Append(*list, (PyObject *)queue) : -1;
}

static CUresult wait_for_all(kr_queue *queue, PyObject *others) {
    CUresult status = 0;
    EACH_QUEUE(other, others) if (!status) status = kr_wait_for(queue, other);
    return status;
}

static void replace(kr_queue **slot, kr_queue *queue) {
    kr_queue *old = *slot;
    *slot = (kr_queue *)Py_NewRef(queue);
    Py_XDECREF(old);
}

static int claim_for_graph(kr_memory *self, kr_queue *queue, uint64_t capture) {
    if (self->capture == capture) {
        if (kr_check(queue, kr_wait_for(queue, self->captured_on), "ordering two streams") < 0) return -1;
    } else if (PyList_Append(queue->held, (PyObject *)self) < 0) {
        return -1;
    }
    self->capture = capture;
    replace(&self->captured_on, queue);
    return 0;
}

/* The lender may have written since the last use. On its current stream, that is already in order. */
static int greet_lender(kr_memory *self, kr_queue *queue) {
    const int is_greeted = self->is_greeted && queue == self->writer, number = self->storage.number;
    self->is_greeted = 0;
    if (!self->lender || is_greeted) return 0;
    void *current;
    if (queue->device.number == number && kr_producer_of(self->lent) &&
        kr_current_stream(self->lent, queue->device.place->dlpack_type, number, &current) && current == queue->stream)
        return 0;
    PyErr_Clear();
    PyObject *done = PyObject_CallMethod(self->lender, "handshake", "O", queue);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

int kr_cuda_claim(kr_device *device, PyObject *storage, int writes) {
    kr_memory *self = (kr_memory *)storage;
    kr_queue *queue = (kr_queue *)device;
    uint64_t capture;
    if (greet_lender(self, queue) < 0 || kr_join_capture(queue, &capture) < 0) return -1;
    if (capture) return claim_for_graph(self, queue, capture);
    CUresult status = wait_for_all(queue, self->consumers);
    if (!status && queue != self->writer && !has(self->readers, queue))
        if (!(status = kr_wait_for(queue, self->writer)) && add(&self->readers, queue) < 0) return -1;
    if (!status && writes && self->readers) {
        status = wait_for_all(queue, self->readers);
        if (!status) status = kr_wait_for(queue, self->writer); /* which may have read it since */
        if (!status) {
            replace(&self->writer, queue);
            Py_CLEAR(self->readers);
        }
    }
    return kr_check(queue, status, "ordering two streams");
}

kr_queue *kr_capturing_queue(const kr_memory *self) {
    uint64_t capture;
    return self->capture && !kr_capture_of(self->captured_on, &capture) && capture == self->capture ? self->captured_on : NULL;
}

/* In a capture, an allocation in stream order would be a node of the graph, and not yet memory. */
static CUresult try_to_reserve(kr_queue *queue, size_t bytes, int capturing, CUdeviceptr *address) {
    CUresult status;
    KR_VISIT(status, queue, 1,
             status = capturing ? kr_driver.cuMemAlloc_v2(address, bytes)
                                : kr_driver.cuMemAllocFromPoolAsync(address, bytes, queue->pool, queue->stream));
    return status;
}

int kr_reserve(kr_queue *queue, size_t bytes, int capturing, CUdeviceptr *address) {
    if (!capturing) kr_sweep();
    CUresult status = try_to_reserve(queue, bytes, capturing, address);
    if (status == CUDA_ERROR_OUT_OF_MEMORY) {
        PyObject *done = PyObject_CallMethod(queue->gpu, "release_memory", "N", PyBool_FromLong(!capturing));
        if (!done) return -1;
        Py_DECREF(done);
        status = try_to_reserve(queue, bytes, capturing, address);
    }
    if (status) *address = 0;
    if (status != CUDA_ERROR_OUT_OF_MEMORY) return kr_check(queue, status, "an allocation");
    Py_XDECREF(PyObject_CallMethod(queue->gpu, "refuse_allocation", "K", (unsigned long long)bytes));
    return -1;
}

static kr_memory *new_memory(kr_queue *queue) {
    kr_memory *self = (kr_memory *)PyType_GenericAlloc((PyTypeObject *)kr_memory_type, 0);
    if (self) self->storage.number = queue->device.number, self->writer = (kr_queue *)Py_NewRef(queue);
    return self;
}

PyObject *kr_cuda_allocate(kr_device *device, size_t bytes, char **address) {
    kr_queue *queue = (kr_queue *)device;
    uint64_t capture;
    kr_memory *self = kr_join_capture(queue, &capture) < 0 ? NULL : new_memory(queue);
    if (!self) return NULL;
    self->nbytes = bytes;
    if ((bytes && kr_reserve(queue, bytes, capture != 0, &self->address) < 0) || (capture && claim_for_graph(self, queue, capture) < 0)) {
        Py_DECREF(self);
        return NULL;
    }
    *address = (char *)self->address;
    return (PyObject *)self;
}

/* CudaStorage(queue, nbytes) allocates. CudaStorage(queue, 0, lender, its array) stands for another's memory. */
static PyObject *memory_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    kr_queue *queue;
    Py_ssize_t bytes;
    PyObject *lender = NULL, *lent = Py_None;
    char *address;
    if (!PyArg_ParseTuple(args, "O!n|OO", kr_queue_type, &queue, &bytes, &lender, &lent)) return NULL;
    if (!lender) return kr_cuda_allocate(&queue->device, bytes, &address);
    kr_memory *self = new_memory(queue);
    if (self) self->lender = Py_NewRef(lender), self->lent = Py_NewRef(lent), self->is_greeted = 1;
    return (PyObject *)self;
}

static int is_blocked(kr_memory *self) {
    int blocked = kr_is_blocked(self->writer);
    EACH_QUEUE(each, self->readers) blocked |= kr_is_blocked(each);
    EACH_QUEUE(each, self->consumers) blocked |= kr_is_blocked(each);
    return blocked;
}

/* Frees the memory, or returns it to its lender, after all the work that uses it. */
static void give_back(kr_memory *self) {
    kr_queue *writer = self->writer;
    CUresult status = 0;
    if (self->has_unseen_consumer) {
        Py_BEGIN_ALLOW_THREADS
        KR_VISIT(status, writer, 1, status = kr_driver.cuCtxSynchronize());
        Py_END_ALLOW_THREADS
    }
    if (self->lender) {
        PyObject *readers = self->readers ? self->readers : Py_None, *consumers = self->consumers ? self->consumers : Py_None;
        Py_XDECREF(PyObject_CallMethod(self->lender, "after_use", "OOO", writer, readers, consumers));
    } else if (!status && !wait_for_all(writer, self->readers) && !wait_for_all(writer, self->consumers)) {
        KR_VISIT(status, writer, 1, kr_driver.cuMemFreeAsync(self->address, writer->stream));
    }
}

/* While a stream that used it is capturing, its state moves to an heir, which is dropped later. */
static void memory_free(kr_memory *self) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    const int owns = (self->address || self->lender) && !kr_forked;
    if (owns && is_blocked(self)) {
        kr_memory *heir = (kr_memory *)PyType_GenericAlloc((PyTypeObject *)kr_memory_type, 0);
        if (heir) {
            memcpy((PyObject *)heir + 1, (PyObject *)self + 1, sizeof *self - sizeof(PyObject));
            kr_defer((PyObject *)heir);
            Py_DECREF(heir);
        }
    } else {
        if (owns) give_back(self);
        PyErr_Clear(); /* a fault of the GPU's is reported by every later call */
        Py_XDECREF(self->lender), Py_XDECREF(self->lent), Py_XDECREF(self->readers), Py_XDECREF(self->consumers);
        Py_XDECREF(self->writer), Py_XDECREF(self->captured_on);
    }
    PyErr_Restore(type, value, traceback);
    kr_free_object((PyObject *)self);
}

/* claim(queue, writes): call before giving the queue work on this memory. */
static PyObject *memory_claim(kr_memory *self, PyObject *args) {
    kr_device *queue;
    int writes;
    if (!PyArg_ParseTuple(args, "O!p", kr_queue_type, &queue, &writes)) return NULL;
    return kr_cuda_claim(queue, (PyObject *)self, writes) < 0 ? NULL : Py_NewRef(Py_None);
}

static int order_after_users(kr_memory *self, kr_queue *queue) {
    uint64_t capture;
    self->is_greeted = 0;
    if (greet_lender(self, queue) < 0 || kr_join_capture(queue, &capture) < 0) return -1;
    if (capture) return claim_for_graph(self, queue, capture);
    CUresult status = kr_wait_for(queue, self->writer);
    if (!status) status = wait_for_all(queue, self->readers);
    if (!status) status = wait_for_all(queue, self->consumers);
    return kr_check(queue, status, "ordering two streams");
}

/* lend(queue or None, lasting): another library will use this memory there, at times that we are not
 * told of. A queue that is not lasting may be destroyed, so it cannot be waited for later. */
static PyObject *memory_lend(kr_memory *self, PyObject *args) {
    PyObject *given;
    int lasting;
    if (!PyArg_ParseTuple(args, "Op", &given, &lasting)) return NULL;
    kr_queue *queue = (PyObject *)Py_TYPE(given) == kr_queue_type ? (kr_queue *)given : NULL;
    if (queue && order_after_users(self, queue) < 0) return NULL;
    if (!queue || !lasting) self->has_unseen_consumer = 1;
    else if (add(&self->consumers, queue) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *memory_home(kr_memory *self, void *unused) { return PyObject_GetAttrString(self->writer->gpu, "home"); }
static PyObject *memory_in_graph(kr_memory *self, void *unused) { return PyBool_FromLong(self->capture != 0); }

static PyObject *memory_capturing_queue(kr_memory *self, void *unused) {
    PyObject *queue = (PyObject *)kr_capturing_queue(self);
    return Py_NewRef(queue ? queue : Py_None);
}

static PyMethodDef memory_methods[] = {
    {"claim", (PyCFunction)memory_claim, METH_VARARGS, NULL},
    {"lend", (PyCFunction)memory_lend, METH_VARARGS, NULL},
    {NULL},
};

static PyMemberDef memory_members[] = {
    {"address", T_ULONGLONG, offsetof(kr_memory, address), READONLY, NULL},
    {"nbytes", T_PYSSIZET, offsetof(kr_memory, nbytes), READONLY, NULL},
    {"writer", T_OBJECT, offsetof(kr_memory, writer), READONLY, NULL},
    {NULL},
};

static PyGetSetDef memory_properties[] = {
    {"home", (getter)memory_home},
    {"in_graph", (getter)memory_in_graph},
    {"capturing_queue", (getter)memory_capturing_queue},
    {NULL},
};

PyType_Spec kr_memory_spec = {
    "registry.CudaStorage", sizeof(kr_memory), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, memory_new}, {Py_tp_dealloc, memory_free}, {Py_tp_methods, memory_methods},
                    {Py_tp_members, memory_members}, {Py_tp_getset, memory_properties}, {0}},
};

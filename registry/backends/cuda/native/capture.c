/* Stream capture. A captured graph holds all the memory that it uses, for as long as it lives.
 *
 * The graph owns a user object, whose destructor runs once the graph and every executable made from
 * it are gone and idle. That runs on a thread of the driver's and may not call it, so it only sets a flag. */
#include "backend.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct holding {
    PyObject *held;
    atomic_int released;
    struct holding *next;
} holding;

static holding *holdings;
static atomic_int any_released;
static PyObject *deferred;

static void release(void *own) {
    ((holding *)own)->released = 1;
    any_released = 1;
}

static CUresult query(kr_queue *queue, uint64_t *capture, CUgraph *graph) {
    CUstreamCaptureStatus state;
    CUresult status;
    KR_VISIT(status, queue, 0, status = kr_driver.cuStreamGetCaptureInfo_v2(queue->stream, &state, capture, graph, NULL, NULL));
    if (status || state != CU_STREAM_CAPTURE_STATUS_ACTIVE) *capture = 0;
    else ++*capture; /* the driver does not promise that its ids are not 0 */
    return status || *capture || state == CU_STREAM_CAPTURE_STATUS_NONE ? status : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult kr_capture_of(kr_queue *queue, uint64_t *capture) {
    *capture = 0;
    return queue->stream ? query(queue, capture, NULL) : 0; /* the default stream cannot be captured */
}

int kr_is_blocked(kr_queue *queue) {
    uint64_t capture;
    const CUresult status = query(queue, &capture, NULL);
    return capture || (status >= 900 && status < 910); /* the errors of capture */
}

static int hold_for_graph(kr_queue *queue) {
    holding *own = calloc(1, sizeof *own);
    if (!own) return PyErr_NoMemory(), -1;
    if (!(own->held = PyList_New(0))) return free(own), -1;
    own->next = holdings, holdings = own;
    uint64_t capture;
    CUgraph graph;
    CUuserObject object;
    CUresult status = query(queue, &capture, &graph);
    if (!status)
        KR_VISIT(status, queue, 1, {
            status = kr_driver.cuUserObjectCreate(&object, own, release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
            if (!status) status = kr_driver.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
        });
    if (!status) queue->capture = capture, queue->held = own->held, queue->captured_scratch = 0;
    return kr_check(queue, status, "joining a graph capture");
}

int kr_join_capture(kr_queue *queue, uint64_t *capture) {
    if (kr_check(queue, kr_capture_of(queue, capture), "asking whether a stream is capturing") < 0) return -1;
    return *capture && *capture != queue->capture ? hold_for_graph(queue) : 0;
}

void kr_defer(PyObject *object) {
    if (!deferred) deferred = PyList_New(0);
    if (!deferred || PyList_Append(deferred, object) < 0) Py_INCREF(object), PyErr_Clear(); /* it leaks */
}

/* Letting go can run any Python, and so come back here. */
void kr_sweep(void) {
    Py_CLEAR(deferred);
    if (!any_released) return;
    any_released = 0;
    holding *gone = NULL;
    for (holding **link = &holdings, *own; (own = *link);) {
        if (own->released) *link = own->next, own->next = gone, gone = own;
        else link = &own->next;
    }
    for (holding *own; (own = gone); free(own)) {
        gone = own->next;
        Py_DECREF(own->held);
    }
}

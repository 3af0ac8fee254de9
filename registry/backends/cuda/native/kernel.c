/* Launches a kernel on a queue. */
#include "kernel.h"

#include <stdlib.h>
#include <string.h>

#include "kr/stage.h"

#define MOST_BLOCKS 0x7fffffff /* CUDA's limit */

void kr_launch_function(kr_call *call, int index, kr_i64 blocks, int threads, const void *job, size_t bytes) {
    if (call->status || !blocks) return;
    const CUfunction function = call->module->function[index];
    const size_t expected = call->module->job_bytes[index];
    void *parameters[] = {(void *)job, &call->scratch, &call->fault};
    const unsigned grid = blocks < MOST_BLOCKS ? (unsigned)blocks : MOST_BLOCKS;
    call->status = !function || (expected && expected != bytes)
                       ? CUDA_ERROR_INVALID_VALUE
                       : kr_driver.cuLaunchKernel(function, grid, 1, 1, threads, 1, 1, call->shared_bytes, call->stream, parameters, NULL);
}

/* Launches that Python has planned; see grid.py. Every function takes the same job. */
typedef struct {
    kr_i64 job_bytes, shared_bytes, looks_up, blocks[KR_MOST_FUNCTIONS], threads[KR_MOST_FUNCTIONS], job[];
} planned_grid;

static void schedule_planned(kr_call *call, const void *arguments) {
    const planned_grid *grid = arguments;
    call->shared_bytes = (unsigned)grid->shared_bytes;
    for (int k = 0; k < KR_MOST_FUNCTIONS; k++) kr_launch_function(call, k, grid->blocks[k], (int)grid->threads[k], grid->job, grid->job_bytes);
}

/* Its library has a copy of NVIDIA's runtime, which follows the driver's current context. */
static void schedule_hosted(kr_call *call, const void *arguments) {
    const kr_context context = {.stream = call->stream, .scratch = (void *)call->scratch, .scratch_bytes = KR_SCRATCH_BYTES};
    call->status = call->kernel->host(arguments, &context);
}

static int load(kr_kernel *kernel, kr_queue *queue) {
    PyObject *functions = PyObject_CallFunctionObjArgs(kernel->load, queue->gpu, NULL);
    if (!functions) return -1;
    kr_module *module = calloc(1, sizeof *module);
    if (!module) PyErr_NoMemory();
    for (Py_ssize_t k = 0; !PyErr_Occurred() && k < PyList_Size(functions) && k < KR_MOST_FUNCTIONS; k++) {
        unsigned long long function, bytes;
        if (PyArg_ParseTuple(PyList_GetItem(functions, k), "KK", &function, &bytes))
            module->function[k] = (CUfunction)function, module->job_bytes[k] = bytes;
    }
    Py_DECREF(functions);
    if (PyErr_Occurred() || kernel->on[queue->device.number]) free(module);
    else kernel->on[queue->device.number] = module;
    return PyErr_Occurred() ? -1 : 0;
}

/* A graph can be launched on any stream, beside eager work, so it has scratch memory of its own. */
static int find_scratch(kr_queue *queue, uint64_t capture, CUdeviceptr *scratch) {
    if (capture && !queue->captured_scratch) {
        PyObject *memory = kr_cuda_allocate(&queue->device, KR_SCRATCH_BYTES, (char **)&queue->captured_scratch);
        if (!memory) return -1;
        Py_DECREF(memory);
    }
    if (!capture && !queue->scratch && kr_reserve(queue, KR_SCRATCH_BYTES, 0, &queue->scratch) < 0) return -1;
    *scratch = capture ? queue->captured_scratch : queue->scratch;
    return 0;
}

/* Words of pinned memory that no call is using, each holding the address of the next. With unified
 * addressing, every GPU can write to them. */
static kr_i64 *spare_faults;

static int take_fault_word(kr_queue *queue, kr_i64 **word) {
    CUresult status = 0;
    if ((*word = spare_faults)) spare_faults = (kr_i64 *)**word;
    else KR_VISIT(status, queue, 1, status = kr_driver.cuMemHostAlloc((void **)word, sizeof **word, 0));
    if (!status) **word = 0;
    return kr_check(queue, status, "allocating pinned memory");
}

static int give_back_fault_word(kr_i64 *word) {
    const int status = *word ? KR_OUT_OF_BOUNDS : KR_OK;
    *word = (kr_i64)spare_faults, spare_faults = word;
    return status;
}

/* A launch blocks while the GPU's queue is full, so it must not hold the GIL. */
int kr_cuda_launch(kr_device *device, kr_entry entry, const void *arguments, PyObject *symbol) {
    kr_queue *queue = (kr_queue *)device;
    kr_kernel *kernel = (kr_kernel *)entry;
    if (!kernel->host && !kernel->on[device->number] && load(kernel, queue) < 0) return -1;
    kr_call call = {kernel, kernel->on[device->number], queue->stream};
    uint64_t capture;
    if (kr_join_capture(queue, &capture) < 0 || find_scratch(queue, capture, &call.scratch) < 0) return -1;
    const int looks_up = kernel->schedule == schedule_planned && ((const planned_grid *)arguments)->looks_up;
    if (looks_up && !capture && take_fault_word(queue, &call.fault) < 0) return -1;
    Py_BEGIN_ALLOW_THREADS
    KR_VISIT(call.status, queue, 0, {
        pthread_mutex_lock(&queue->launching);
        kernel->schedule(&call, arguments);
        pthread_mutex_unlock(&queue->launching);
    });
    if (call.fault && !call.status) KR_VISIT(call.status, queue, 1, call.status = kr_driver.cuStreamSynchronize(queue->stream));
    Py_END_ALLOW_THREADS
    if (call.status) return kr_check(queue, call.status, PyUnicode_AsUTF8AndSize(symbol, NULL));
    return call.fault ? kr_check_status(give_back_fault_word(call.fault), symbol) : 0;
}

static PyObject *lasting(const kr_kernel *kernel) {
    kr_kernel *copy = malloc(sizeof *copy);
    if (!copy) return PyErr_NoMemory();
    *copy = *kernel;
    Py_XINCREF(copy->load);
    return PyLong_FromVoidPtr(copy);
}

/* cuda_kernel(load, schedule, the bytes of each operand's element, scalars, pack, in_flight) -> an address */
static PyObject *cuda_kernel(PyObject *module, PyObject *args) {
    static const struct {
        const char *name;
        kr_schedule run;
    } schedules[] = {{"planned", schedule_planned}, {"map", kr_schedule_map}, {"sum", kr_schedule_sum}, {"copy", kr_schedule_copy}};
    kr_kernel kernel = {0};
    const char *name;
    PyObject *sizes;
    if (!PyArg_ParseTuple(args, "OsSiii", &kernel.load, &name, &sizes, &kernel.scalars, &kernel.pack, &kernel.in_flight)) return NULL;
    for (size_t k = 0; k < sizeof schedules / sizeof *schedules; k++)
        if (!strcmp(name, schedules[k].name)) kernel.schedule = schedules[k].run;
    kernel.operands = (int)PyBytes_Size(sizes);
    if (!kernel.schedule || kernel.operands > KR_MAX_OPERANDS || (unsigned)kernel.scalars > KR_MAX_SCALARS || kernel.pack < 1 || kernel.in_flight < 1)
        return PyErr_Format(PyExc_ValueError, "this release cannot launch its schedule, %s", name);
    memcpy(kernel.size, PyBytes_AsString(sizes), kernel.operands);
    return lasting(&kernel);
}

/* cuda_hosted_kernel(the address of a function that launches) -> an address */
static PyObject *cuda_hosted_kernel(PyObject *module, PyObject *address) {
    const kr_kernel kernel = {.schedule = schedule_hosted, .host = (kr_entry)PyLong_AsVoidPtr(address)};
    return PyErr_Occurred() ? NULL : lasting(&kernel);
}

PyMethodDef kr_kernel_functions[] = {
    {"cuda_kernel", cuda_kernel, METH_VARARGS, NULL},
    {"cuda_hosted_kernel", cuda_hosted_kernel, METH_O, NULL},
    {NULL},
};

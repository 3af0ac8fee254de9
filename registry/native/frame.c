/* From arrays to a kernel's argument struct: broadcasting, outputs, overlap and the order of axes. */
#include "device.h"

#include <stdlib.h>

_Static_assert(2 * sizeof(kr_operand) >= KR_MAX_SCALARS * sizeof(kr_scalar), "no room for the scalars");

/* The operands as arrays, null where one is a number or is dropped, and their common shape. */
typedef struct {
    PyArrayObject *array[KR_MAX_OPERANDS];
    int rank;
    npy_intp shape[NPY_MAXDIMS]; /* innermost axis first */
} operands;

static npy_intp extent(PyArrayObject *array, int axis) {
    return axis < PyArray_NDIM(array) ? PyArray_DIM(array, PyArray_NDIM(array) - 1 - axis) : 1;
}

static npy_intp stride(PyArrayObject *array, int axis) {
    return array && extent(array, axis) > 1 ? PyArray_STRIDE(array, PyArray_NDIM(array) - 1 - axis) : 0;
}

static int broadcast(operands *all, PyArrayObject *array) {
    while (all->rank < PyArray_NDIM(array)) all->shape[all->rank++] = 1;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        if (all->shape[axis] == 1) all->shape[axis] = extent(array, axis);
        if (extent(array, axis) != 1 && extent(array, axis) != all->shape[axis]) return 0;
    }
    return 1;
}

static int has_shape(const operands *all, PyArrayObject *array, int ones_allowed) {
    if (ones_allowed ? PyArray_NDIM(array) > all->rank : PyArray_NDIM(array) != all->rank) return 0;
    for (int axis = 0; axis < all->rank; axis++)
        if (extent(array, axis) != all->shape[axis] && !(ones_allowed && extent(array, axis) == 1)) return 0;
    return 1;
}

int kr_overlaps_itself(PyArrayObject *array) {
    if (PyArray_ISONESEGMENT(array)) return 0;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        const npy_intp step = labs(stride(array, axis));
        npy_intp inner = PyArray_ITEMSIZE(array);
        for (int other = 0; other < PyArray_NDIM(array); other++)
            if (other != axis && labs(stride(array, other)) <= step)
                inner += labs(stride(array, other)) * (extent(array, other) - 1);
        if (extent(array, axis) > 1 && step < inner) return 1;
    }
    return 0;
}

/* Whether a's first byte comes before the end of b. */
static int starts_before_end(PyArrayObject *a, PyArrayObject *b) {
    const char *start = PyArray_BYTES(a), *end = PyArray_BYTES(b) + PyArray_ITEMSIZE(b);
    for (int axis = 0; axis < PyArray_NDIM(a); axis++)
        if (stride(a, axis) < 0) start += stride(a, axis) * (extent(a, axis) - 1);
    for (int axis = 0; axis < PyArray_NDIM(b); axis++)
        if (stride(b, axis) > 0) end += stride(b, axis) * (extent(b, axis) - 1);
    return start < end;
}

int kr_may_overlap(PyArrayObject *a, PyArrayObject *b) { return starts_before_end(a, b) && starts_before_end(b, a); }

static int same_elements(const operands *all, PyArrayObject *a, PyArrayObject *b) {
    for (int axis = 0; axis < all->rank; axis++)
        if (stride(a, axis) != stride(b, axis)) return 0;
    return PyArray_DATA(a) == PyArray_DATA(b) && PyArray_ITEMSIZE(a) == PyArray_ITEMSIZE(b);
}

static int accepts_output(const operands *all, const kr_launcher *launcher, int k, int checked) {
    PyArrayObject *out = all->array[k];
    const int summed = launcher->summed && k == launcher->inputs + launcher->outputs - 1;
    if (!kr_is_array((PyObject *)out) || !PyArray_ISWRITEABLE(out) || !has_shape(all, out, summed)) return 0;
    if (PyArray_DESCR(out) != launcher->dtype[k] && !PyArray_EquivTypes(PyArray_DESCR(out), launcher->dtype[k]))
        return 0;
    for (int j = 0, shared = 0; !checked && j < k; j++) {
        PyArrayObject *other = all->array[j];
        if (!other || !kr_may_overlap(out, other)) continue;
        if (summed || j >= launcher->inputs || !same_elements(all, out, other) || (launcher->mutates && shared++)) return 0;
    }
    return checked || !kr_overlaps_itself(out);
}

/* Dense strides with the axes in the model's order. */
static void strides_like(PyArrayObject *model, npy_intp size, npy_intp *strides) {
    const npy_intp *own = PyArray_STRIDES(model);
    for (int axis = 0; axis < PyArray_NDIM(model); axis++) {
        strides[axis] = size;
        for (int other = 0; other < PyArray_NDIM(model); other++)
            if (labs(own[other]) < labs(own[axis]) || (labs(own[other]) == labs(own[axis]) && other > axis))
                strides[axis] *= PyArray_DIM(model, other);
    }
}

PyObject *kr_allocate(PyObject *device, int rank, const npy_intp *shape, PyArray_Descr *dtype, PyArrayObject *model) {
    if (device) {
        npy_intp strides[NPY_MAXDIMS];
        if (model) strides_like(model, PyDataType_ELSIZE(dtype), strides);
        return kr_device_array(device, dtype, rank, shape, model ? strides : NULL);
    }
    return kr_host_array(dtype, rank, shape, NULL, model);
}

/* Follows the memory order of the full-size inputs, as NumPy does; C order wins a disagreement. */
static PyObject *allocate(const operands *all, int inputs, PyArray_Descr *dtype, PyObject *device) {
    PyArrayObject *model = NULL;
    for (int k = 0; k < inputs && all->rank > 1; k++) {
        PyArrayObject *array = all->array[k];
        if (!array || !has_shape(all, array, 0) || kr_overlaps_itself(array)) continue;
        if (PyArray_IS_C_CONTIGUOUS(array)) {
            model = NULL;
            break;
        }
        if (!model) model = array;
    }
    npy_intp shape[NPY_MAXDIMS];
    for (int axis = 0; axis < all->rank; axis++) shape[all->rank - 1 - axis] = all->shape[axis];
    return kr_allocate(device, all->rank, shape, dtype, model);
}

/* Orders the axes by the leading operand's memory, walks that forwards, and merges neighbours that
 * every operand steps through evenly. Returns 0 if too many axes remain. */
static int lay_out(kr_frame *frame, const operands *all, int count, PyArrayObject *lead) {
    int order[NPY_MAXDIMS], used = 0, rank = 0;
    for (int axis = 0; axis < all->rank; axis++) {
        if (all->shape[axis] == 1) continue;
        const npy_intp step = labs(stride(lead, axis));
        int place = used++;
        for (; place && step && labs(stride(lead, order[place - 1])) > step; place--) order[place] = order[place - 1];
        order[place] = axis;
    }
    kr_i64 *shape = frame->space.shape;
    for (int i = 0; i < used; i++) {
        const int axis = order[i], direction = stride(lead, axis) < 0 ? -1 : 1;
        int merges = rank > 0;
        for (int k = 0; k < count; k++) {
            const npy_intp step = stride(all->array[k], axis);
            if (direction < 0 && step) frame->operands[k].data += step * (all->shape[axis] - 1);
            merges = merges && direction * step == frame->operands[k].stride[rank - 1] * shape[rank - 1];
        }
        if (merges) {
            shape[rank - 1] *= all->shape[axis];
            continue;
        }
        if (rank == KR_MAX_RANK) return 0;
        for (int k = 0; k < count; k++) frame->operands[k].stride[rank] = direction * stride(all->array[k], axis);
        shape[rank++] = all->shape[axis];
    }
    for (; rank < 2; shape[rank++] = 1)
        for (int k = 0; k < count; k++) frame->operands[k].stride[rank] = 0;
    frame->space.rank = rank;
    return 1;
}

PyObject *kr_fill_frame(kr_frame *frame, kr_launcher *launcher, PyObject *const *parameters, PyObject *out,
                        int checked, PyObject *device) {
    const int inputs = launcher->inputs, count = inputs + launcher->outputs;
    operands all;
    all.rank = 0;
    for (int k = 0; k < inputs; k++) {
        const int source = launcher->source[k], past = source - launcher->parameters;
        PyObject *given = past < 0 ? parameters[source] : PyTuple_GetItem(launcher->captured, past);
        all.array[k] = kr_is_array(given) ? (PyArrayObject *)given : NULL;
        if (!all.array[k] && kr_pack(launcher->dtype[k], &frame->operands[k].number, given) < 0) return NULL;
        if (all.array[k] && !broadcast(&all, all.array[k])) Py_RETURN_NOTIMPLEMENTED;
        frame->operands[k].data = all.array[k] ? PyArray_BYTES(all.array[k]) : (char *)&frame->operands[k].number;
    }
    if (checked && !all.rank && count == 2 && !all.array[0]) { /* a lone number fills its output */
        PyObject *filled = PyTuple_GetItem(out, 0);
        if (kr_is_array(filled)) broadcast(&all, (PyArrayObject *)filled);
    }
    frame->elements = PyArray_OverflowMultiplyList(all.shape, all.rank);
    if (frame->elements < 0 || (!frame->elements && !checked)) Py_RETURN_NOTIMPLEMENTED;
    if (kr_fill_scalars((kr_scalar *)&frame->operands[count], launcher, parameters) < 0) return NULL;

    const int listed = PyTuple_CheckExact(out);
    if (listed ? PyTuple_Size(out) != launcher->outputs : out != Py_None && launcher->outputs != 1)
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *results = PyTuple_New(launcher->outputs);
    for (int k = inputs; results && k < count; k++) {
        PyObject *given = listed ? PyTuple_GetItem(out, k - inputs) : out;
        PyObject *result = given == Py_None ? allocate(&all, inputs, launcher->dtype[k], device) : Py_NewRef(given);
        if (!result) {
            Py_CLEAR(results);
            break;
        }
        PyTuple_SetItem(results, k - inputs, result);
        all.array[k] = given == Py_Ellipsis && launcher->summed ? NULL : (PyArrayObject *)result;
        if (given != Py_None && all.array[k] && !accepts_output(&all, launcher, k, checked)) goto decline;
        frame->operands[k].data = all.array[k] ? PyArray_BYTES(all.array[k]) : NULL;
    }
    if (!results) return NULL;
    if (frame->elements && !lay_out(frame, &all, count, all.array[launcher->summed ? 0 : inputs])) goto decline;
    if (launcher->returns_tuple) return results;
    PyObject *only = Py_NewRef(PyTuple_GetItem(results, 0));
    Py_DECREF(results);
    return only;

decline:
    Py_DECREF(results);
    Py_RETURN_NOTIMPLEMENTED;
}

/* The CPython extension that reads arrays and calls kernels, so that a warm call runs no Python.
 *
 * It serves only well-formed calls. It declines the rest, and registry/dispatch then converts the
 * arguments or says what is wrong with them. */
#ifndef KR_NATIVE_H
#define KR_NATIVE_H

#include "stable_abi.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL kr_numpy_api
#ifndef KR_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "kr/abi.h"

#define KR_MAX_PARAMETERS (KR_MAX_OPERANDS + KR_MAX_SCALARS)

/* One kernel, and how a formula's parameters become its arguments. */
typedef struct {
    PyObject_HEAD
    kr_entry entry;
    int parameters, inputs, outputs, scalars;
    int summed, returns_tuple;
    int loops;   /* the formula may take any time, however few its elements */
    int mutates; /* an output may lie on one input only, since the formula would see a second one change */
    PyObject *symbol;
    PyObject *captured; /* arrays that the formula closes over; they follow the parameters */
    PyObject *check;    /* None, or a function of the parameters that may raise */
    PyObject *derive;   /* None, or the parameters but for arrays -> the kernel's scalars */
    PyObject *owned;    /* keeps `dtype` alive */
    PyArray_Descr *dtype[KR_MAX_PARAMETERS]; /* inputs, outputs, scalars */
    int source[KR_MAX_PARAMETERS];           /* the parameter behind each input and scalar */
    PyObject *last_numbers;                  /* null, or what `derive` was last given */
    kr_scalar last_scalars[KR_MAX_SCALARS];  /* and what it gave */
} kr_launcher;

/* A kernel's argument struct, with room for the largest. */
typedef struct {
    kr_i64 elements;
    kr_space space;
    kr_operand operands[KR_MAX_OPERANDS + 2]; /* the scalars follow the last operand in use */
} kr_frame;

/* An op's parameters, and the launchers that it has learned. */
typedef struct {
    PyObject_HEAD
    PyObject *owned;
    PyObject *names;    /* parameter name -> index */
    PyObject *defaults; /* one for each parameter; NotImplemented where there is none */
    PyObject *special;  /* number -> code, for the values that may have kernels of their own */
    PyObject *launchers;
    int parameters, arrays, positional;
} kr_table;

extern PyType_Spec kr_launcher_spec, kr_plan_spec, kr_table_spec;
extern PyObject *kr_launcher_type, *kr_plan_type, *kr_table_type;
extern PyObject *kr_status_error; /* (symbol, status) -> exception */
extern PyObject *kr_producers;    /* type of tensor -> Producer */
extern PyObject *kr_view_type;    /* the subclass of ndarray that describes device memory */

static inline int kr_is_array(PyObject *value) {
    return PyArray_CheckExact(value) || (PyObject *)Py_TYPE(value) == kr_view_type;
}

/* An array of this type over memory that `owner` keeps valid. Null `strides` mean C order. */
PyObject *kr_view(PyObject *type, PyObject *owner, char *address, PyArray_Descr *dtype, int rank, const npy_intp *shape,
                  const npy_intp *strides);

/* A `device` is null for the CPU, and otherwise a kr_device (device.h). */
PyObject *kr_allocate(PyObject *device, int rank, const npy_intp *shape, PyArray_Descr *dtype, PyArrayObject *model);
/* A new result on the CPU. Its axes lie in memory as the model's, or as `strides` say, or else in C order. */
PyObject *kr_host_array(PyArray_Descr *dtype, int rank, const npy_intp *shape, const npy_intp *strides, PyArrayObject *model);

/* Fills the frame, allocating the outputs that `out` leaves as None; Ellipsis drops an output.
 * Returns the result, or NotImplemented to decline. `checked` vouches for overlap and emptiness. */
PyObject *kr_fill_frame(kr_frame *frame, kr_launcher *launcher, PyObject *const *parameters, PyObject *out,
                        int checked, PyObject *device);
/* Both return -1 with an exception set if a number does not fit. */
int kr_fill_scalars(kr_scalar *slots, kr_launcher *launcher, PyObject *const *parameters);
int kr_pack(PyArray_Descr *dtype, kr_scalar *slot, PyObject *number);
int kr_overlaps_itself(PyArrayObject *array);
int kr_may_overlap(PyArrayObject *a, PyArrayObject *b);

/* The status with which a step of a replay leaves the whole call to Python. No kernel gives it. */
enum { KR_DECLINED = -255 };
/* Returns KR_OK and KR_DECLINED as they are, and otherwise -1 with the exception that a kernel's status stands for. */
int kr_check_status(int status, PyObject *symbol);
/* Returns -1 with an exception set if the kernel fails. */
int kr_launch(const kr_launcher *launcher, const kr_frame *frame, PyObject *device);

/* Borrows each parameter and `out` from a call's arguments. Returns 0 if they do not fit. */
int kr_match(const kr_table *table, PyObject *args, PyObject *kwargs, PyObject **parameters, PyObject **out);
PyObject *kr_find_launcher(const kr_table *table, PyObject *const *parameters);
/* Both return a result or NotImplemented, and null only for a failed kernel or an interrupt. */
PyObject *kr_serve(PyObject *launcher, PyObject *const *parameters, PyObject *out, PyObject *device);
PyObject *kr_decline(void);
/* Whether each (function, object) of a list gives that very object, for the argument or, if null, for none. */
int kr_passes(PyObject *guards, PyObject *argument);
/* As serve(args, kwargs), with arrays in place of other libraries' tensors. Declines if there are none. */
PyObject *kr_serve_foreign(PyObject *serve, PyObject *args, PyObject *kwargs);

PyObject *kr_call_arranged(PyObject *module, PyObject *const *argv, Py_ssize_t argc);
PyObject *kr_in_place(PyObject *module, PyObject *state);
PyObject *kr_release_results(PyObject *module, PyObject *unused);
PyObject *kr_bind_packed(PyObject *module, PyObject *args);
PyObject *kr_sequence(PyObject *module, PyObject *args);
PyObject *kr_run_on(PyObject *module, PyObject *args);
PyObject *kr_launches(PyObject *module, PyObject *plan);
PyObject *kr_result(PyObject *module, PyObject *plan);
PyObject *kr_make_relocatable(PyObject *module, PyObject *args);
PyObject *kr_play(PyObject *module, PyObject *args);
PyObject *kr_filled(PyObject *module, PyObject *args);
PyObject *kr_replay(PyObject *module, PyObject *const *argv, Py_ssize_t argc);
PyObject *kr_flag_test(PyObject *module, PyObject *unused);
PyObject *kr_signature(PyObject *module, PyObject *const *argv, Py_ssize_t argc);
extern PyMethodDef kr_view_functions[];

static inline void kr_free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

#endif

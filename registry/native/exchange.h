/* Reading other libraries' arrays with no Python. registry/tensor/exchange.py admits each type. */
#ifndef KR_EXCHANGE_H
#define KR_EXCHANGE_H

#include "native.h"

/* A borrowed Producer, or null if the value's type is not admitted. */
PyObject *kr_producer_of(PyObject *value);
/* An array over the tensor's memory whose base is the tensor. Null unless that memory has this DLDeviceType. */
PyObject *kr_foreign_view(PyObject *producer, PyObject *tensor, int writes, int device_type, int *number);
/* Finds the handle of the stream that the tensor's library would use now. Returns 0 if it cannot. */
int kr_current_stream(PyObject *tensor, int device_type, int number, void **handle);
int kr_share_streams(PyObject *producer, PyObject *other);
/* Tells the library, if it is another's, that the tensor has changed. Returns -1 if that fails. */
int kr_mark_written(PyObject *tensor);

/* Set while registry.torch calls. It has checked the tensors itself, and sees to autograd and their versions. */
extern _Thread_local int kr_is_vouched_for;
PyObject *kr_torch_signature(PyObject *module, PyObject *const *argv, Py_ssize_t argc);
PyObject *kr_torch_launch(PyObject *module, PyObject *const *argv, Py_ssize_t argc);

#endif

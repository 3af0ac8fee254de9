/* Python.h as both extensions must see it to run on 3.11 and later, whichever version compiles them.
 *
 * From 3.12 on, None, True, small ints and the like are immortal. Later headers leave out counts that
 * 3.11 needs, and 3.11's count in place, which wears an immortal object down. So every count here is a
 * call into the running Python. */
#ifndef KR_STABLE_ABI_H
#define KR_STABLE_ABI_H

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#undef Py_INCREF
#undef Py_XINCREF
#undef Py_DECREF /* which Py_CLEAR uses */
#undef Py_XDECREF
#undef Py_NewRef
#undef Py_XNewRef
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE /* which Py_RETURN_RICHCOMPARE uses */
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED

#define Py_INCREF(object) Py_IncRef((PyObject *)(object))
#define Py_XINCREF(object) Py_IncRef((PyObject *)(object))
#define Py_DECREF(object) Py_DecRef((PyObject *)(object))
#define Py_XDECREF(object) Py_DecRef((PyObject *)(object))
#define Py_NewRef(object) (Py_NewRef)((PyObject *)(object))
#define Py_XNewRef(object) (Py_XNewRef)((PyObject *)(object))
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

#endif

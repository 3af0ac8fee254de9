/* The extension's types and its few plain functions. */
#define KR_IMPORTS_NUMPY
#include "device.h"

#include "exchange.h"
#include "openmp.h"
#include "pool.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

PyObject *kr_launcher_type, *kr_plan_type, *kr_table_type, *kr_status_error;

/* has_bfloat16() -> whether this CPU's AVX-512 multiplies pairs of bfloat16 */
static PyObject *has_bfloat16(PyObject *module, PyObject *unused) {
#ifdef __x86_64__
    return PyBool_FromLong(__builtin_cpu_supports("avx512bf16"));
#else
    Py_RETURN_FALSE;
#endif
}

/* isas() -> the names that this CPU and its operating system can run, best last. */
static PyObject *isas(PyObject *module, PyObject *unused) {
#ifdef __x86_64__
    unsigned a, b, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && c & bit_F16C))
        return Py_BuildValue("(s)", "baseline");
    if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")))
        return Py_BuildValue("(ss)", "baseline", "avx2");
    return Py_BuildValue("(sss)", "baseline", "avx2", "avx512");
#elif defined(__aarch64__)
    return Py_BuildValue("(ss)", "baseline", "neon");
#else
    return Py_BuildValue("(s)", "baseline");
#endif
}

/* has_idle_adders() -> whether multiply-adds at full rate leave as many vector adders, and the loads for them, free.
 * That is so in AMD's family 19h. */
static PyObject *has_idle_adders(PyObject *module, PyObject *unused) {
#ifdef __x86_64__
    unsigned a = 0, b, c, d;
    __get_cpuid(1, &a, &b, &c, &d);
    return PyBool_FromLong(__builtin_cpu_is("amd") && (a >> 8 & 0xf) + (a >> 20 & 0xff) == 0x19);
#else
    Py_RETURN_FALSE;
#endif
}

static PyObject *set_threads(PyObject *module, PyObject *count) {
    const long value = PyLong_AsLong(count);
    if (PyErr_Occurred()) return NULL;
    kr_set_threads(value < 1 ? 1 : value > KR_MAX_THREADS ? KR_MAX_THREADS : (int)value);
    Py_RETURN_NONE;
}

static PyObject *threads(PyObject *module, PyObject *unused) { return PyLong_FromLong(kr_threads()); }

/* cores_before_openmp() -> how many this thread had before an OpenMP runtime pinned it, or 0 if none has. */
static PyObject *cores_before_openmp(PyObject *module, PyObject *unused) {
    cpu_set_t cores;
    return PyLong_FromLong(kr_cores_before_openmp(&cores));
}

static PyObject *set_status_error(PyObject *module, PyObject *factory) {
    kr_status_error = Py_NewRef(factory);
    Py_RETURN_NONE;
}

static PyObject *is_plan(PyObject *module, PyObject *value) { return PyBool_FromLong((PyObject *)Py_TYPE(value) == kr_plan_type); }

int kr_passes(PyObject *guards, PyObject *argument) {
    int passes = 1;
    for (Py_ssize_t k = 0; passes && k < PyList_Size(guards); k++) {
        PyObject *guard = Py_NewRef(PyList_GetItem(guards, k));
        PyObject *found = PyObject_CallFunctionObjArgs(PyTuple_GetItem(guard, 0), argument, NULL);
        passes = found == PyTuple_GetItem(guard, 1);
        Py_XDECREF(found), Py_DECREF(guard);
    }
    return passes;
}

static PyObject *serve_by(PyObject *serve, PyObject *args, PyObject *kwargs) {
    PyObject *result = PyObject_CallFunctionObjArgs(serve, args, kwargs, NULL);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
    return kr_serve_foreign(serve, args, kwargs);
}

static PyObject *serve_warm(PyObject *paths, PyObject *args, PyObject *kwargs) {
    if (!PyTuple_CheckExact(paths)) return serve_by(paths, args, kwargs);
    for (Py_ssize_t k = 0; k < PyTuple_Size(paths); k++) {
        PyObject *result = serve_by(PyTuple_GetItem(paths, k), args, kwargs);
        if (result != Py_NotImplemented) return result;
        Py_DECREF(result);
    }
    Py_RETURN_NOTIMPLEMENTED;
}

/* serve(fast, args, kwargs) -> fast(args, kwargs), on other libraries' tensors too. `fast` may be a tuple of
 * such functions, to try in turn. */
static PyObject *serve(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    return argc == 3 ? serve_warm(argv[0], argv[1], argv[2]) : kr_decline();
}

static PyObject *enter(PyObject *paths, PyObject *args, PyObject *kwargs) {
    if (!(kwargs = kwargs ? Py_NewRef(kwargs) : PyDict_New())) return NULL;
    const int is_current = kr_passes(PyTuple_GetItem(paths, 2), NULL);
    PyObject *result = is_current ? serve_warm(PyTuple_GetItem(paths, 0), args, kwargs) : kr_decline();
    if (result == Py_NotImplemented) {
        Py_DECREF(result);
        result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(paths, 1), args, kwargs, NULL);
    }
    Py_DECREF(kwargs);
    return result;
}

/* entrance(fast, general, guards) -> a function that gives its (args, kwargs) to `fast` if the guards pass,
 * and then if need be to `general`. */
static PyObject *entrance(PyObject *module, PyObject *paths) {
    static PyMethodDef method = {"call", (PyCFunction)(void (*)(void))enter, METH_VARARGS | METH_KEYWORDS, NULL};
    return PyCFunction_NewEx(&method, paths, NULL);
}

static PyMethodDef functions[] = {
    {"torch_signature", (PyCFunction)(void (*)(void))kr_torch_signature, METH_FASTCALL, NULL},
    {"torch_launch", (PyCFunction)(void (*)(void))kr_torch_launch, METH_FASTCALL, NULL},
    {"call_arranged", (PyCFunction)(void (*)(void))kr_call_arranged, METH_FASTCALL, NULL},
    {"replay", (PyCFunction)(void (*)(void))kr_replay, METH_FASTCALL, NULL},
    {"signature", (PyCFunction)(void (*)(void))kr_signature, METH_FASTCALL, NULL},
    {"flag_test", kr_flag_test, METH_NOARGS, NULL},
    {"serve", (PyCFunction)(void (*)(void))serve, METH_FASTCALL, NULL},
    {"entrance", entrance, METH_VARARGS, NULL},
    {"in_place", kr_in_place, METH_VARARGS, NULL},
    {"has_bfloat16", has_bfloat16, METH_NOARGS, NULL},
    {"isas", isas, METH_NOARGS, NULL},
    {"has_idle_adders", has_idle_adders, METH_NOARGS, NULL},
    {"threads", threads, METH_NOARGS, NULL},
    {"set_threads", set_threads, METH_O, NULL},
    {"cores_before_openmp", cores_before_openmp, METH_NOARGS, NULL},
    {"release_results", kr_release_results, METH_NOARGS, NULL},
    {"set_status_error", set_status_error, METH_O, NULL},
    {"sequence", kr_sequence, METH_VARARGS, NULL},
    {"bind_packed", kr_bind_packed, METH_VARARGS, NULL},
    {"is_plan", is_plan, METH_O, NULL},
    {"run_on", kr_run_on, METH_VARARGS, NULL},
    {"on_device", kr_on_device, METH_VARARGS, NULL},
    {"launches", kr_launches, METH_O, NULL},
    {"result", kr_result, METH_O, NULL},
    {"play", kr_play, METH_VARARGS, NULL},
    {"filled", kr_filled, METH_VARARGS, NULL},
    {"make_relocatable", kr_make_relocatable, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kr_runtime", NULL, -1, functions};

PyMODINIT_FUNC PyInit_kr_runtime(void) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (!module || !(kr_launcher_type = PyType_FromSpec(&kr_launcher_spec)) ||
        !(kr_plan_type = PyType_FromSpec(&kr_plan_spec)) || !(kr_table_type = PyType_FromSpec(&kr_table_spec)) ||
        !(kr_producers = PyDict_New()) || PyModule_AddObjectRef(module, "producers", kr_producers) < 0 ||
        PyModule_AddFunctions(module, kr_view_functions) < 0 || kr_add_cuda(module) < 0 ||
        PyModule_AddObjectRef(module, "Launcher", kr_launcher_type) < 0 ||
        PyModule_AddObjectRef(module, "Table", kr_table_type) < 0)
        Py_CLEAR(module);
    return module;
}

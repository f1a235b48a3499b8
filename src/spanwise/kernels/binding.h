// Makes a Python function of a kernel, for cc.py. It declares the few parts of Python's stable ABI that it needs,
// because many machines have a compiler but not Python's headers.
#pragma once
#include <stddef.h>

#define KERNEL static

// A kernel that can't do its work sets this, outside its parallel regions. The call then raises a RuntimeError.
static _Thread_local const char *kernel_error;

typedef struct PyObject PyObject;
typedef struct {
    const char *name;
    PyObject *(*call)(PyObject *self, PyObject *const *arguments, ptrdiff_t count);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_FASTCALL = 0x80 };

extern PyObject _Py_NoneStruct, PyLong_Type, *PyExc_RuntimeError, *PyExc_TypeError;
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *), *PyErr_Occurred(void);
PyObject *PyErr_Format(PyObject *, const char *, ...), *PyUnicode_InternFromString(const char *);
PyObject *PyObject_CallMethodObjArgs(PyObject *, PyObject *, ...), *PyObject_Type(PyObject *);
long long PyLong_AsLongLong(PyObject *);
double PyFloat_AsDouble(PyObject *);
void *PyLong_AsVoidPtr(PyObject *), *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *), Py_IncRef(PyObject *), Py_DecRef(PyObject *);

typedef union {
    void *p;
    long long i;
    double f;
} bound_value;

static void *bound_address(PyObject *object) {
    static PyObject *data_ptr;
    if (object == &_Py_NoneStruct) return NULL;
    PyObject *type = PyObject_Type(object);
    Py_DecRef(type);
    if (type == &PyLong_Type) return PyLong_AsVoidPtr(object);
    if (!data_ptr) data_ptr = PyUnicode_InternFromString("data_ptr");
    PyObject *number = PyObject_CallMethodObjArgs(object, data_ptr, NULL);
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_DecRef(number);
    return address;
}

// `kinds` has a letter for each parameter, which names its member of `bound_value`. Returns 0 after an exception.
static int bound_values(const char *kinds, PyObject *const *arguments, bound_value *values) {
    for (int n = 0; kinds[n]; n++) {
        if (kinds[n] == 'p') values[n].p = bound_address(arguments[n]);
        if (kinds[n] == 'i') values[n].i = PyLong_AsLongLong(arguments[n]);
        if (kinds[n] == 'f') values[n].f = PyFloat_AsDouble(arguments[n]);
        if (PyErr_Occurred()) return 0;
    }
    return 1;
}

#define BIND(name, kinds, ...)                                                                                \
    static PyObject *call_##name(PyObject *self, PyObject *const *arguments, ptrdiff_t count) {               \
        bound_value values[sizeof kinds];                                                                     \
        int wanted = sizeof kinds - 1;                                                                        \
        if (count != wanted) return PyErr_Format(PyExc_TypeError, #name " takes %d arguments", wanted);       \
        if (!bound_values(kinds, arguments, values)) return NULL;                                             \
        void *thread = PyEval_SaveThread();                                                                   \
        kernel_error = NULL;                                                                                  \
        name(__VA_ARGS__);                                                                                    \
        PyEval_RestoreThread(thread);                                                                         \
        if (kernel_error) return PyErr_Format(PyExc_RuntimeError, "%s", kernel_error);                        \
        Py_IncRef(&_Py_NoneStruct);                                                                           \
        return &_Py_NoneStruct;                                                                               \
    }                                                                                                         \
    PyObject *bind_##name(void) {                                                                             \
        static PyMethodDef method = {#name, call_##name, METH_FASTCALL};                                      \
        return PyCFunction_NewEx(&method, NULL, NULL);                                                        \
    }

/* What every file of the extension shares. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether to use what only Linux has: mapped files, /proc and thread names. Defining BATCHPROC_UNMAPPED makes a Linux
 * build take the paths that macOS takes, so that they can be tested. */
#if defined(__linux__) && !defined(BATCHPROC_UNMAPPED)
#define USES_LINUX 1
#else
#define USES_LINUX 0
#endif

/* Before 3.13 the GIL is the only lock, and these are plain braces. Code between them
 * runs no Python code and never releases the GIL, so both builds see it as atomic. */
#if PY_VERSION_HEX < 0x030D0000
#define Py_BEGIN_CRITICAL_SECTION(op) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* Casts a function of any calling convention for a PyMethodDef. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Begins the PyTypeObject for a struct, whose name is also that of the Python class. */
#define TYPE_HEAD(name, flags) \
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "batchproc._native." #name, .tp_basicsize = sizeof(name), \
    .tp_flags = Py_TPFLAGS_DEFAULT | (flags)

enum { SIGNAL_TRACES, SIGNAL_LOGS, SIGNAL_METRICS };
enum { PRIORITY_HIGH, PRIORITY_NORMAL, PRIORITY_LOW, PRIORITIES };

/* Appends an item and consumes the reference, which may be the NULL of a failed call. -1 with an exception set. */
static inline int list_append_new(PyObject *list, PyObject *item)
{
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

/* A new reference to the dict's value. NULL if there is none, or with an exception set. */
static inline PyObject *dict_get(PyObject *dict, PyObject *key)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *value;
    PyDict_GetItemRef(dict, key, &value);
    return value;
#else
    return Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
}

/* Consumes the result of a call that was made only for its effect. -1 if the call failed. */
static inline int discard_result(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline int release_reference(PyObject *object, void *Py_UNUSED(arg))
{
    Py_DECREF(object);
    return 0;
}

/* The tp_dealloc of a type that owns nothing but the references that its tp_traverse visits. */
static inline void dealloc_by_traversal(PyObject *object)
{
    PyObject_GC_UnTrack(object);
    Py_TYPE(object)->tp_traverse(object, release_reference, NULL);
    Py_TYPE(object)->tp_free(object);
}

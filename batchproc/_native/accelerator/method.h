/* A FastMethod takes the place of one of the SDK's methods. It runs a body in C, or else the SDK's own code.
 *
 * Throughout the accelerator, objects returned are new references, and NULL with no exception set means that the call
 * is not a plain one. Nothing has then been changed, and the SDK gets the call. */
#pragma once

#include "native.h"

enum { MAX_PARAMETERS = 11 }; /* with `self` */

typedef struct FastMethod FastMethod;

typedef struct {
    FastMethod *method;
    PyObject *const *args;
    Py_ssize_t positional;
    PyObject *keywords;               /* their names, as in a vectorcall */
    PyObject *values[MAX_PARAMETERS]; /* borrowed, by parameter; NULL for one that was not given */
} Call;

typedef struct {
    const char *name;
    PyObject *(*run)(Call *call);
} Body;

struct FastMethod {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    const Body *body;
    PyObject *weak_references;
    PyObject *arguments; /* the constructor's tuple, from which the rest is borrowed */
    PyObject *name, *original, *parameters, *helper;
    PyObject *inherited_from; /* the class whose method of this name gets the other calls; None for `original` */
    Py_ssize_t positional;    /* how many of the parameters may be given by position */
};

extern PyTypeObject FastMethodType;

/* The module's function `fast_method`. `tables` ends with NULL, and each table with a body that has no name. */
PyObject *fast_method_new(const Body *const *tables, PyObject *args);

/* Fills in `values`. False if the arguments do not simply fit the parameters. */
bool bind_arguments(Call *call);

PyObject *call_sdk(Call *call);

static inline bool is_absent(PyObject *value)
{
    return !value || value == Py_None;
}

static inline bool is_text(PyObject *value)
{
    return value && PyUnicode_CheckExact(value);
}

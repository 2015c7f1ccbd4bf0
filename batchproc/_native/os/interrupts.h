/* Exceptions that come from the application while our code runs, as when its signal handler raises a timeout. */
#pragma once

#include "native.h"

/* Whether the current exception must reach the application: a signal handler raised it, or it is not an Exception. */
bool interrupted(void);

/* For a call that has just failed by no fault of its own. If a second call succeeds, this returns its result, and the
 * application gets the first exception a moment later. */
PyObject *call_again(PyObject *function, PyObject *args);

/* Calls our own Python code, a second time if a signal handler raises in it, so that the record in hand is kept.
 * With no `method`, it calls the object. `format` is Py_BuildValue's, and must make a tuple. */
PyObject *call_back(PyObject *object, const char *method, const char *format, ...);

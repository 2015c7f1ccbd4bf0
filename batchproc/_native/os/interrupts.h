/* Exceptions that come from the application while our code runs, as when its signal handler raises a timeout. */
#pragma once

#include "native.h"

/* Whether the current exception must reach the application: a signal handler raised it, or it is not an Exception. */
bool interrupted(void);
/* Clears the current exception, if there is one and it need not reach the application. */
bool clear_ordinary_exception(void);

/* Clears the current exception, and returns it with its traceback. */
PyObject *take_exception(void);
/* Likewise, but NULL, with nothing changed, unless a signal handler raised it. */
PyObject *take_interrupt(void);

/* Consumes an exception, which this thread gets a moment later, as if its signal had arrived then. */
void raise_later(PyObject *error);

/* Calls our own Python code, a second time if a signal handler raises in it, so that the record in hand is kept.
 * With no `method`, it calls the object. `format` is Py_BuildValue's, and must make a tuple. */
PyObject *call_back(PyObject *object, const char *method, const char *format, ...);

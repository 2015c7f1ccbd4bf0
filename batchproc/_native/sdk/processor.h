/* What the accelerator needs of a processor. */
#pragma once

#include "native.h"

extern PyTypeObject ProcessorBaseType;

/* As `on_start`. -1 with the application's exception set. */
int processor_start(PyObject *processor, PyObject *span);

/* As `on_end`, for a PlainSpan that has just ended in a chain of nothing but our processors.
 * -1 with the application's exception set. */
int processor_accept_plain(PyObject *processor, PyObject *span);

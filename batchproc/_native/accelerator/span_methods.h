#pragma once

#include "accelerator/method.h"

/* The body of `span.end(end_time)`. The time may be NULL. */
PyObject *end_plain(PyObject *span, PyObject *end_time);

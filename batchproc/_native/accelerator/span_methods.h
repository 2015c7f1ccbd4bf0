#pragma once

#include "accelerator/method.h"

/* As `span.end()`, for any span. -1 with an exception set. */
int end_span(PyObject *span);

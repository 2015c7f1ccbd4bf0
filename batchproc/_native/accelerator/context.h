/* The API's current context, and the span in it. */
#pragma once

#include "accelerator/plan.h"

/* The context that was given, or else the current one. */
PyObject *context_or_current(Api *api, PyObject *given);

/* The SpanContext of the context's span, or None if it has no span. */
PyObject *span_context_in(Api *api, PyObject *context);

/* Makes the span current, and returns the token. */
PyObject *attach_span(Api *api, PyObject *span);

/* Consumes the ids, either of which may be the NULL of a failed call. */
PyObject *new_span_context(Api *api, PyObject *trace_id, PyObject *span_id, int flags, PyObject *state);

static inline int flags_of(PyObject *span_context)
{
    return (int)(PyLong_AsUnsignedLongMask(PyTuple_GET_ITEM(span_context, TRACE_FLAGS)) & 0xFF);
}

/* PlainSpan, the native base of the spans that an accelerated tracer records. */
#pragma once

#include "accelerator/plan.h"
#include "encode/plain_span.h"

extern PyTypeObject PlainSpanType;

static inline PlainSpan *as_plain_span(PyObject *object)
{
    return Py_TYPE(object)->tp_base == &PlainSpanType ? (PlainSpan *)object : NULL;
}

/* Gives the span the SDK's own fields, after which the SDK's methods run. -1 with an exception set.
 * A span that is just starting may be given `attributes` and `links` that are not plain. Otherwise they are NULL. */
int span_build(PlainSpan *span, PyObject *attributes, PyObject *links);

/* NULL, with no exception set, unless the object is a span that is still plain. */
PyObject *plain_span_context(PyObject *object);

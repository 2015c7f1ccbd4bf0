/* A span as the accelerator holds it in C. accelerator/span.c writes it, and the encoder reads it. */
#pragma once

#include "native.h"

/* Keys and values in turn, oldest first. Each is a str, a number, a bool or a tuple of those, of exactly that type.
 * So freeing one runs no Python code, and none can be part of a cycle. */
typedef struct {
    PyObject **items;
    int count, capacity; /* in pairs */
} Attributes;

typedef struct {
    PyObject *name, *timestamp;
    Attributes attributes;
} PlainEvent;

/* In the order of FIELDS in internals/accelerator/spans.py. */
enum {
    FIELD_NAME, FIELD_CONTEXT, FIELD_PARENT, FIELD_KIND, FIELD_START_TIME, FIELD_END_TIME, FIELD_STATUS, FIELD_RESOURCE,
    FIELD_SCOPE, FIELD_RECORD_EXCEPTION, FIELD_SET_STATUS_ON_EXCEPTION, FIELD_CHAIN, FIELD_RECORD_END_METRICS, FIELDS
};

typedef enum {
    SPAN_BUILT,  /* the SDK's fields are in `dict`, and the rest is unused */
    SPAN_PLAIN,
    SPAN_FROZEN, /* the SDK's fields are being built from the rest */
} SpanState;

/* The span's critical section guards the state and the contents. Those change only while it is plain and open. */
typedef struct {
    PyObject_HEAD
    PyObject *dict, *weak_references, *plan;
    SpanState state;
    PyObject *fields[FIELDS];
    Attributes attributes;
    PlainEvent *events;
    Py_ssize_t event_count, event_capacity;
} PlainSpan;

/* Locked. Assigning any attribute of the span fills its dict, and so takes it off the fast path. */
static inline bool span_is_plain(PlainSpan *span)
{
    return span->state == SPAN_PLAIN && !span->dict;
}

static inline bool span_ended_plain(PlainSpan *span)
{
    bool ended;
    Py_BEGIN_CRITICAL_SECTION(span);
    ended = span_is_plain(span) && span->fields[FIELD_END_TIME] != Py_None;
    Py_END_CRITICAL_SECTION();
    return ended;
}

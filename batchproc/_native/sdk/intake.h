/* An Intake puts one processor's records into the ring of one process. */
#pragma once

#include "encode/codec.h"
#include "queue/ring.h"

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* the constructor's tuple, from which the fields on the next three lines are borrowed */
    Ring *ring;
    Codec *codec;
    PyObject *resolver, *tracker, *deferred_of, *prioritize, *snapshot, *encode; /* the last three may be None */
    /* An open-addressed table, guarded by the intake's critical section. */
    PyObject **cache;
    size_t cached;
    unsigned long long accelerated; /* spans taken from the accelerator; guarded likewise */
    PyObject *verdict;              /* the last that sdk/tracking.c asked for, or NULL; guarded likewise */
} Intake;

extern PyTypeObject IntakeType;

/* False in the child of a fork, which must not touch its parent's ring. Any callback may fork. */
bool intake_is_current(Intake *intake);

/* Queues the record, now or later, or counts its loss. -1 with the application's exception set. */
int intake_accept(Intake *intake, PyObject *record);

/* The same for a PlainSpan, which no other processor will see. */
int intake_accept_plain(Intake *intake, PyObject *span);

/* A record's source is a tuple: its ResourceScope, and the Rules that apply under that. */
static inline ResourceScope *source_envelope(PyObject *source)
{
    return (ResourceScope *)PyTuple_GET_ITEM(source, 0);
}

static inline PyObject *source_rules(PyObject *source)
{
    return PyTuple_GET_ITEM(source, 1);
}

/* False with an exception set, if the object is no such tuple. */
bool check_source(PyObject *source);

/* For a ring that encodes. A new reference, or NULL with an exception set. */
PyObject *intake_source(Intake *intake, PyObject *record);

/* Stops tracking a span that has ended, and that this intake will not queue. Returns as intake_accept does. */
int intake_untrack(Intake *intake, PyObject *span);

/* Prints the current exception and clears it, unless it is the application's, such as KeyboardInterrupt: then -1. */
int report_fault(PyObject *source);

/* A plan is what Python has found out about one tracer or instrument. It is immutable, and stands while its snapshot
 * holds. internals/accelerator documents each field. */
#pragma once

#include "accelerator/method.h"
#include "sdk/snapshot.h"

/* The fields of the API's SpanContext, which is a tuple. */
enum { TRACE_ID, SPAN_ID, IS_REMOTE, TRACE_FLAGS, TRACE_STATE, IS_VALID, CONTEXT_LENGTH };
enum { SAMPLED = 1, RANDOM_TRACE_ID = 2, FLAG_SETS = 4 };

typedef struct {
    PyObject *current, *span_key, *invalid_span, *flags, *default_state, *time_ns, *getrandbits;
    PyTypeObject *Context, *Span, *NonRecordingSpan, *SpanContext;
} Api;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* the constructor's tuple, from which the objects in any kind of plan are borrowed */
    PyObject *namespace; /* the dict of the tracer or instrument */
    Snapshot *snapshot;
    unsigned long generation;
    Api api;
} Plan;

typedef struct {
    bool always;
    uint64_t bound; /* otherwise a trace is sampled if the low half of its id is less */
} Sampling;

enum { ROOT, REMOTE_SAMPLED, REMOTE_NOT_SAMPLED, LOCAL_SAMPLED, LOCAL_NOT_SAMPLED, PARENT_CASES };

typedef struct {
    Plan plan;
    PyTypeObject *span_class, *Status;
    PyObject *build, *resource, *scope, *default_kind, *unset_status, *status_codes, *on_start, *record_start_metrics;
    PyObject *chain, *processors;
    int random_flag;
    Sampling sampling[PARENT_CASES];
    Py_ssize_t max_attributes, max_length, max_events, max_event_attributes, max_event_length;
} TracerPlan;

/* Makes a plan of any kind from (namespace, snapshot, api, details), and gives the details for the caller to parse. */
Plan *plan_new(PyTypeObject *type, PyObject *args, PyObject **details);
int plan_traverse(Plan *plan, visitproc visit, void *arg);

/* The plan for the call's `self`, which the method's helper makes if it has none that stands. */
Plan *plan_of(Call *call, PyTypeObject *type);

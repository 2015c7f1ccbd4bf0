/* Ids come from the `random` module, in the SDK's order, so that a seeded program gets the ids that it always did. */
#include "accelerator/tracer.h"
#include "accelerator/attributes.h"
#include "accelerator/context.h"
#include "accelerator/names.h"
#include "accelerator/span.h"
#include "sdk/processor.h"

static PyObject *draw_id(Api *api, long bits)
{
    PyObject *size = PyLong_FromLong(bits), *id = NULL;
    while (size && (id = PyObject_CallOneArg(api->getrandbits, size)) && PyObject_IsTrue(id) == 0)
        Py_DECREF(id);
    Py_XDECREF(size);
    return id;
}

/* `parent` is a valid SpanContext, or None. */
static PyObject *sample(TracerPlan *plan, PyObject *parent)
{
    Api *api = &plan->plan.api;
    bool root = parent == Py_None;
    PyObject *trace_id = root ? draw_id(api, 128) : Py_NewRef(PyTuple_GET_ITEM(parent, TRACE_ID));
    if (!trace_id)
        return NULL;
    int inherited = root ? RANDOM_TRACE_ID : flags_of(parent), which = ROOT;
    if (!root && PyTuple_GET_ITEM(parent, IS_REMOTE) == Py_True)
        which = inherited & SAMPLED ? REMOTE_SAMPLED : REMOTE_NOT_SAMPLED;
    else if (!root)
        which = inherited & SAMPLED ? LOCAL_SAMPLED : LOCAL_NOT_SAMPLED;
    Sampling sampling = plan->sampling[which];
    bool sampled = sampling.always || PyLong_AsUnsignedLongLongMask(trace_id) < sampling.bound;
    PyObject *state = root ? api->default_state : PyTuple_GET_ITEM(parent, TRACE_STATE);
    return new_span_context(api, trace_id, draw_id(api, 64), (inherited & plan->random_flag) | sampled, state);
}

static PyObject *new_unsampled(Api *api, PyObject *context)
{
    PyObject *nothing = PyTuple_New(0);
    PyObject *span = nothing ? api->NonRecordingSpan->tp_new(api->NonRecordingSpan, nothing, NULL) : NULL;
    Py_XDECREF(nothing);
    if (span && PyObject_SetAttr(span, NAMED(_context), context) < 0)
        Py_CLEAR(span);
    return span;
}

static PyObject *or_default(PyObject *given, PyObject *otherwise)
{
    return Py_NewRef(given ? given : otherwise);
}

static int call_on_start(TracerPlan *plan, PyObject *span, PyObject *context)
{
    if (plan->on_start != Py_None)
        return discard_result(PyObject_CallFunctionObjArgs(plan->on_start, span, context, NULL));
    for (Py_ssize_t i = 0; plan->processors != Py_None && i < PyTuple_GET_SIZE(plan->processors); i++)
        if (processor_start(PyTuple_GET_ITEM(plan->processors, i), span) < 0)
            return -1;
    return 0;
}

static PyObject *new_sampled(TracerPlan *plan, PyObject *const *values, PyObject *context, PyObject *parent,
                             PyObject *record_end_metrics)
{
    PyObject *time = is_absent(values[ARG_START_TIME]) ? PyObject_CallNoArgs(plan->plan.api.time_ns)
                                                       : Py_NewRef(values[ARG_START_TIME]);
    PlainSpan *span = time ? (PlainSpan *)plan->span_class->tp_alloc(plan->span_class, 0) : NULL;
    if (!span) {
        Py_XDECREF(time);
        return NULL;
    }
    span->plan = Py_NewRef((PyObject *)plan);
    span->fields[FIELD_NAME] = Py_NewRef(values[ARG_NAME]);
    span->fields[FIELD_CONTEXT] = Py_NewRef(context);
    span->fields[FIELD_PARENT] = Py_NewRef(parent);
    span->fields[FIELD_KIND] = or_default(values[ARG_KIND], plan->default_kind);
    span->fields[FIELD_START_TIME] = time;
    span->fields[FIELD_END_TIME] = Py_NewRef(Py_None);
    span->fields[FIELD_STATUS] = Py_NewRef(plan->unset_status);
    span->fields[FIELD_RESOURCE] = Py_NewRef(plan->resource);
    span->fields[FIELD_SCOPE] = Py_NewRef(plan->scope);
    span->fields[FIELD_RECORD_EXCEPTION] = or_default(values[ARG_RECORD_EXCEPTION], Py_True);
    span->fields[FIELD_SET_STATUS_ON_EXCEPTION] = or_default(values[ARG_SET_STATUS_ON_EXCEPTION], Py_True);
    span->fields[FIELD_CHAIN] = Py_NewRef(plan->chain);
    span->fields[FIELD_RECORD_END_METRICS] = Py_NewRef(record_end_metrics);
    PyObject *attributes = values[ARG_ATTRIBUTES], *links = values[ARG_LINKS];
    bool plain = (is_absent(links) || PyObject_Length(links) == 0)
                 && attributes_read(&span->attributes, attributes, plan->max_attributes, plan->max_length);
    span->state = SPAN_PLAIN;
    int status = plain ? 0 : span_build(span, attributes, links);
    if (status < 0 || call_on_start(plan, (PyObject *)span, values[ARG_CONTEXT] ? values[ARG_CONTEXT] : Py_None) < 0)
        Py_CLEAR(span);
    return (PyObject *)span;
}

static bool has_plain_types(TracerPlan *plan, PyObject *const *values)
{
    PyObject *kind = values[ARG_KIND], *attributes = values[ARG_ATTRIBUTES], *links = values[ARG_LINKS];
    return is_text(values[ARG_NAME]) && (!kind || Py_IS_TYPE(kind, Py_TYPE(plan->default_kind)))
           && (is_absent(attributes) || PyDict_CheckExact(attributes))
           && (is_absent(links) || PyList_CheckExact(links) || PyTuple_CheckExact(links))
           && (is_absent(values[ARG_START_TIME]) || PyLong_CheckExact(values[ARG_START_TIME]))
           && is_absent(values[ARG_TYPE]);
}

static PyObject *find_parent(Api *api, PyObject *given)
{
    PyObject *context = context_or_current(api, given), *parent = context ? span_context_in(api, context) : NULL;
    Py_XDECREF(context);
    if (!is_absent(parent) && PyTuple_GET_ITEM(parent, IS_VALID) != Py_True)
        Py_SETREF(parent, Py_NewRef(Py_None));
    return parent;
}

PyObject *start_span(TracerPlan *plan, PyObject *const *values)
{
    PyObject *parent = has_plain_types(plan, values) ? find_parent(&plan->plan.api, values[ARG_CONTEXT]) : NULL;
    PyObject *context = parent ? sample(plan, parent) : NULL, *span = NULL;
    if (context) {
        bool sampled = flags_of(context) & SAMPLED;
        PyObject *record = plan->record_start_metrics, *decision = sampled ? Py_True : Py_False;
        PyObject *then = record == Py_None ? Py_NewRef(record)
                                           : PyObject_CallFunctionObjArgs(record, parent, decision, NULL);
        if (then)
            span = sampled ? new_sampled(plan, values, context, parent, then) : new_unsampled(&plan->plan.api, context);
        Py_XDECREF(then);
    }
    Py_XDECREF(context);
    Py_XDECREF(parent);
    return span;
}

static PyObject *Tracer_start_span(Call *call)
{
    TracerPlan *plan = (TracerPlan *)plan_of(call, &TracerPlanType);
    PyObject *span = plan ? start_span(plan, call->values) : NULL;
    Py_XDECREF(plan);
    return span;
}

const Body tracer_bodies[] = {{"start_span", Tracer_start_span}, {0}};

static int parse_sampling(PyObject *bounds, Sampling *sampling)
{
    for (int i = 0; i < PARENT_CASES; i++) {
        PyObject *bound = PyTuple_GetItem(bounds, i);
        sampling[i].always = bound == Py_None;
        sampling[i].bound = is_absent(bound) ? 0 : PyLong_AsUnsignedLongLong(bound);
        if (PyErr_Occurred())
            return 0;
    }
    return 1;
}

static bool is_usable(TracerPlan *plan)
{
    PyObject *processors = plan->processors;
    bool ours = processors == Py_None || PyTuple_Check(processors);
    for (Py_ssize_t i = 0; ours && processors != Py_None && i < PyTuple_GET_SIZE(processors); i++)
        ours = PyObject_TypeCheck(PyTuple_GET_ITEM(processors, i), &ProcessorBaseType);
    if (ours && plan->span_class->tp_base == &PlainSpanType && PyTuple_GET_SIZE(plan->status_codes) == 3)
        return true;
    PyErr_SetString(PyExc_TypeError, "expected a class of spans, three status codes, and our own processors");
    return false;
}

static PyObject *TracerPlan_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *details;
    TracerPlan *plan = (TracerPlan *)plan_new(type, args, &details);
    if (plan && !(PyArg_ParseTuple(details, "O!O!O!OOiOOOO&(nnnnn)OOOO", &PyType_Type, &plan->span_class, &PyType_Type,
                                   &plan->Status, &PyTuple_Type, &plan->status_codes, &plan->unset_status,
                                   &plan->default_kind, &plan->random_flag, &plan->build, &plan->resource, &plan->scope,
                                   parse_sampling, plan->sampling, &plan->max_attributes, &plan->max_length,
                                   &plan->max_events, &plan->max_event_attributes, &plan->max_event_length,
                                   &plan->record_start_metrics, &plan->chain, &plan->on_start, &plan->processors)
                  && is_usable(plan)))
        Py_CLEAR(plan);
    return (PyObject *)plan;
}

PyTypeObject TracerPlanType = {
    TYPE_HEAD(TracerPlan, Py_TPFLAGS_HAVE_GC),
    .tp_new = TracerPlan_new,
    .tp_dealloc = dealloc_by_traversal,
    .tp_traverse = (traverseproc)plan_traverse,
    .tp_methods = (PyMethodDef[]){REDUCE_TO_NONE, {0}},
};

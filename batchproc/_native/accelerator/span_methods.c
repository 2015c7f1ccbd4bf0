/* The common methods of a plain span. Each leaves to the SDK whatever would warn, truncate or evict.
 * The SDK's method then reads a private field, which builds the span. */
#include "accelerator/span_methods.h"
#include "accelerator/attributes.h"
#include "accelerator/names.h"
#include "accelerator/span.h"
#include "sdk/processor.h"

enum { UNSET, OK, ERROR }; /* in `status_codes` */

static TracerPlan *plan_for(PlainSpan *span)
{
    return (TracerPlan *)span->plan;
}

/* The object as a span whose plan stands, or NULL. The caller must still check its state, under its lock. */
static PlainSpan *accelerated(PyObject *object)
{
    PlainSpan *span = as_plain_span(object);
    return span && span->plan && snapshot_holds(plan_for(span)->plan.snapshot) ? span : NULL;
}

/* Locked. */
static bool is_open(PlainSpan *span)
{
    return span_is_plain(span) && span->fields[FIELD_END_TIME] == Py_None;
}

static PyObject *none_if(bool done)
{
    return done ? Py_NewRef(Py_None) : NULL;
}

/* Consumes `value`. With `only_from`, the field must still hold that. */
static bool replace_field(PlainSpan *span, int index, PyObject *value, PyObject *only_from)
{
    PyObject *unused = value;
    bool done;
    Py_BEGIN_CRITICAL_SECTION(span);
    if ((done = value && is_open(span) && (!only_from || span->fields[index] == only_from))) {
        unused = span->fields[index];
        span->fields[index] = value;
    }
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(unused);
    return done;
}

static bool check_open(PlainSpan *span)
{
    bool open;
    Py_BEGIN_CRITICAL_SECTION(span);
    open = is_open(span);
    Py_END_CRITICAL_SECTION();
    return open;
}

static PyObject *time_or_now(PlainSpan *span, PyObject *given)
{
    if (is_absent(given))
        return PyObject_CallNoArgs(plan_for(span)->plan.api.time_ns);
    return PyLong_CheckExact(given) ? Py_NewRef(given) : NULL;
}

static bool update_attributes(PlainSpan *span, PyObject *const *items, int count)
{
    bool done;
    Py_BEGIN_CRITICAL_SECTION(span);
    done = is_open(span) && attributes_update(&span->attributes, items, count, plan_for(span)->max_attributes);
    Py_END_CRITICAL_SECTION();
    return done;
}

static PyObject *set_attribute(Call *call)
{
    PlainSpan *span = accelerated(call->values[0]);
    PyObject *key = call->values[1], *value = call->values[2];
    if (!span || !key || !value || !(value = plain_value(key, value, plan_for(span)->max_length)))
        return NULL;
    bool done = update_attributes(span, (PyObject *[]){key, value}, 1);
    Py_DECREF(value);
    return none_if(done);
}

static PyObject *set_attributes(Call *call)
{
    PlainSpan *span = accelerated(call->values[0]);
    Attributes given = {0};
    bool done = span && !is_absent(call->values[1]) && check_open(span)
                && attributes_read(&given, call->values[1], plan_for(span)->max_attributes, plan_for(span)->max_length)
                && update_attributes(span, given.items, given.count);
    attributes_free(&given);
    return none_if(done);
}

/* Locked. */
static bool has_room_for_event(PlainSpan *span)
{
    if (span->event_count >= plan_for(span)->max_events)
        return false;
    if (span->event_count < span->event_capacity)
        return true;
    Py_ssize_t capacity = 2 * span->event_capacity + 4;
    PlainEvent *events = PyMem_Realloc(span->events, (size_t)capacity * sizeof *events);
    if (events) {
        span->events = events;
        span->event_capacity = capacity;
    }
    return events;
}

static PyObject *add_event(Call *call)
{
    PlainSpan *span = accelerated(call->values[0]);
    PlainEvent event = {.name = call->values[1]};
    if (!span || !is_text(event.name) || !check_open(span)
        || !attributes_read(&event.attributes, call->values[2], plan_for(span)->max_event_attributes,
                            plan_for(span)->max_event_length))
        return NULL;
    event.timestamp = time_or_now(span, call->values[3]);
    bool done;
    Py_BEGIN_CRITICAL_SECTION(span);
    if ((done = event.timestamp && is_open(span) && has_room_for_event(span))) {
        Py_INCREF(event.name);
        span->events[span->event_count++] = event;
    }
    Py_END_CRITICAL_SECTION();
    if (!done) {
        Py_XDECREF(event.timestamp);
        attributes_free(&event.attributes);
    }
    return none_if(done);
}

/* The rules for a second status differ between SDKs. All ignore UNSET. */
static PyObject *set_status(Call *call)
{
    PlainSpan *span = accelerated(call->values[0]);
    PyObject *given = call->values[1], *description = call->values[2];
    if (!span || !given || !check_open(span))
        return NULL;
    TracerPlan *plan = plan_for(span);
    bool whole = Py_IS_TYPE(given, plan->Status);
    PyObject *member = whole ? PyObject_GetAttr(given, NAMED(_status_code)) : Py_NewRef(given);
    if (!member)
        return NULL;
    int code = ERROR;
    while (code >= 0 && PyTuple_GET_ITEM(plan->status_codes, code) != member)
        code--;
    Py_DECREF(member);
    if (code < 0 || !(is_absent(description) || (!whole && code == ERROR && is_text(description))))
        return NULL;
    if (code == UNSET)
        Py_RETURN_NONE;
    PyObject *status = whole ? Py_NewRef(given)
                             : PyObject_CallFunctionObjArgs((PyObject *)plan->Status, given, description, NULL);
    return none_if(replace_field(span, FIELD_STATUS, status, plan->unset_status));
}

static PyObject *update_name(Call *call)
{
    PlainSpan *span = accelerated(call->values[0]);
    PyObject *name = call->values[1];
    return none_if(span && is_text(name) && replace_field(span, FIELD_NAME, Py_NewRef(name), NULL));
}

static PyObject *is_recording(Call *call)
{
    PlainSpan *span = accelerated(call->values[0]);
    if (span && check_open(span))
        Py_RETURN_TRUE;
    return span && span_ended_plain(span) ? Py_NewRef(Py_False) : NULL;
}

static PyObject *get_span_context(Call *call)
{
    return plain_span_context(call->values[0]);
}

/* If any processor but ours is in the chain, the SDK ends the span, so that each gets what it always did. */
PyObject *end_plain(PyObject *object, PyObject *end_time)
{
    PlainSpan *span = accelerated(object);
    PyObject *processors = span ? plan_for(span)->processors : Py_None;
    if (processors == Py_None || !replace_field(span, FIELD_END_TIME, time_or_now(span, end_time), NULL))
        return NULL;
    PyObject *record_metrics = span->fields[FIELD_RECORD_END_METRICS];
    int status = record_metrics == Py_None ? 0 : discard_result(PyObject_CallNoArgs(record_metrics));
    for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(processors); i++)
        status = processor_accept_plain(PyTuple_GET_ITEM(processors, i), object);
    return none_if(status == 0);
}

static PyObject *end(Call *call)
{
    return end_plain(call->values[0], call->values[1]);
}

const Body span_bodies[] = {
    {"set_attribute", set_attribute},
    {"set_attributes", set_attributes},
    {"add_event", add_event},
    {"set_status", set_status},
    {"update_name", update_name},
    {"is_recording", is_recording},
    {"get_span_context", get_span_context},
    {"end", end},
    {0},
};

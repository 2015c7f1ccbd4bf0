/* The one place in C that knows where the SDK's objects keep their fields. Private to the encoder.
 *
 * A shape is an SDK class whose private fields internals/layout.py has checked. Its instances are read through them.
 * Any other object, even of a subclass, is read through the public properties that the stock encoder uses.
 * Throughout the encoder, NULL and -1 mean that an exception is set, and objects returned are new references. */
#pragma once

#include "encode/codec.h"
#include "encode/plain_span.h"

/* The classes that can be shapes, by name. */
#define EACH_SHAPE(X) \
    X(ReadableSpan) X(Event) X(Link) X(Status) X(SpanContext) X(TraceFlags) X(TraceState) \
    X(BoundedAttributes) X(BoundedList) X(ReadWriteLogRecord) X(ReadableLogRecord) X(PlainSpan) X(Span)

/* Public names. The private field behind each has the same name after an underscore. */
#define EACH_NAME(X) \
    X(attributes) X(body) X(context) X(description) X(dict) X(dq) X(dropped) X(dropped_attributes) \
    X(dropped_events) X(dropped_links) X(end_time) X(event_name) X(events) X(get_span_context) \
    X(instrumentation_scope) X(is_remote) X(items) X(kind) X(links) X(log_record) X(name) \
    X(observed_timestamp) X(parent) X(resource) X(sampled) X(schema_url) X(severity_number) \
    X(severity_text) X(span_id) X(span_processor) X(start_time) X(status) X(status_code) X(timestamp) \
    X(trace_flags) X(trace_id) X(trace_state) X(value) X(version) \
    X(aggregation_temporality) X(bucket_counts) X(count) X(data) X(data_points) X(exemplars) \
    X(explicit_bounds) X(filtered_attributes) X(flags) X(is_monotonic) X(max) X(metrics) X(min) X(negative) \
    X(offset) X(positive) X(resource_metrics) X(scale) X(scope) X(scope_metrics) X(start_time_unix_nano) \
    X(sum) X(time_unix_nano) X(unit) X(zero_count)

#define X(shape) SHAPE_##shape,
typedef enum { EACH_SHAPE(X) SHAPES } ShapeId;
#undef X
#define X(name) NAME_##name,
typedef enum { EACH_NAME(X) NAMES } Name;
#undef X

typedef struct {
    PyObject *type;      /* NULL unless layout.py has checked it */
    PyObject *accessors; /* what the type's public names were bound to at that time */
    PyObject *blank;     /* the empty instance that most records share, or None */
    /* The type's version tag when it was last found unpatched. Any thread may set it. */
#if defined(Py_GIL_DISABLED) && !defined(__STDC_NO_ATOMICS__)
    _Atomic
#endif
    volatile unsigned int version;
} Shape;

struct Codec {
    PyObject_HEAD
    int signal;
    Shape shapes[SHAPES];
    PyObject *names[2][NAMES]; /* public, then private */
    PyObject *kinds;           /* the members of SpanKind, or the classes of a metric's data */
    PyObject *levels;          /* the members of StatusCode, SeverityNumber or AggregationTemporality */
    PyObject *default_resource;
    PyObject *sequence_type, *mapping_type, *user_string_type;
};

bool still_unpatched(Shape *shape);

/* Whether the object's private fields may be read. Patching a property of its class turns this off. */
static inline bool has_shape(Codec *codec, PyObject *object, ShapeId id)
{
    Shape *shape = &codec->shapes[id];
    return (PyObject *)Py_TYPE(object) == shape->type
           && (Py_TYPE(object)->tp_version_tag == shape->version || still_unpatched(shape));
}

static inline bool is_blank(Codec *codec, PyObject *object, ShapeId id)
{
    return object == codec->shapes[id].blank && has_shape(codec, object, id);
}

/* An object, and which way to read it. */
typedef struct {
    Codec *codec;
    PyObject *object;
    bool direct;
    bool plain; /* it is a PlainSpan, and what is read of it cannot change */
} FieldReader;

static inline FieldReader reader_of(Codec *codec, PyObject *object, ShapeId id)
{
    return (FieldReader){codec, object, has_shape(codec, object, id), false};
}

static inline FieldReader public_reader(Codec *codec, PyObject *object)
{
    return (FieldReader){codec, object, false, false};
}

static inline bool is_accelerated(Codec *codec, PyObject *object)
{
    PyObject *base = codec->shapes[SHAPE_PlainSpan].type;
    return base && (PyObject *)Py_TYPE(object)->tp_base == base;
}

static inline FieldReader span_reader(Codec *codec, PyObject *object)
{
    if (is_accelerated(codec, object) && span_ended_plain((PlainSpan *)object))
        return (FieldReader){codec, object, true, true};
    return reader_of(codec, object, SHAPE_ReadableSpan);
}

/* For a span that may be open. Of a plain one, it must be asked only for what is fixed when a span starts. */
static inline FieldReader started_reader(Codec *codec, PyObject *object)
{
    if (!is_accelerated(codec, object))
        return reader_of(codec, object, has_shape(codec, object, SHAPE_Span) ? SHAPE_Span : SHAPE_ReadableSpan);
    bool plain;
    Py_BEGIN_CRITICAL_SECTION(object);
    plain = span_is_plain((PlainSpan *)object);
    Py_END_CRITICAL_SECTION();
    return (FieldReader){codec, object, true, plain};
}

/* For the names that are in a PlainSpan's `fields`. */
static inline int plain_index(Name name)
{
    switch (name) {
    case NAME_context: return FIELD_CONTEXT;
    case NAME_parent: return FIELD_PARENT;
    case NAME_kind: return FIELD_KIND;
    case NAME_start_time: return FIELD_START_TIME;
    case NAME_end_time: return FIELD_END_TIME;
    case NAME_status: return FIELD_STATUS;
    case NAME_resource: return FIELD_RESOURCE;
    case NAME_instrumentation_scope: return FIELD_SCOPE;
    case NAME_span_processor: return FIELD_CHAIN;
    default: assert(name == NAME_name); return FIELD_NAME;
    }
}

static inline PyObject *read_field(FieldReader from, Name name)
{
    if (from.plain)
        return Py_NewRef(((PlainSpan *)from.object)->fields[plain_index(name)]);
    PyObject *key = from.codec->names[from.direct][name];
    return from.direct ? PyObject_GenericGetAttr(from.object, key) : PyObject_GetAttr(from.object, key);
}

/* A field of a SpanContext, which is a tuple. */
static inline PyObject *read_context(FieldReader from, Name name)
{
    Py_ssize_t index = name == NAME_trace_id      ? 0
                       : name == NAME_span_id     ? 1
                       : name == NAME_is_remote   ? 2
                       : name == NAME_trace_flags ? 3
                                                  : 4;
    if (from.direct && index < PyTuple_GET_SIZE(from.object))
        return Py_NewRef(PyTuple_GET_ITEM(from.object, index));
    return read_field(public_reader(from.codec, from.object), name);
}

/* The dict inside a BoundedAttributes or TraceState, the deque inside a BoundedList, or else the object itself. */
static inline PyObject *read_contents(Codec *codec, PyObject *container, ShapeId id)
{
    FieldReader from = reader_of(codec, container, id);
    return from.direct ? read_field(from, id == SHAPE_BoundedList ? NAME_dq : NAME_dict) : Py_NewRef(container);
}

/* How many items were dropped from one of the owner's containers. */
static inline PyObject *read_dropped(FieldReader owner, Name property, PyObject *container, ShapeId id)
{
    if (owner.direct && has_shape(owner.codec, container, id))
        return PyObject_GenericGetAttr(container, owner.codec->names[0][NAME_dropped]);
    if (owner.direct && (container == Py_None || PyTuple_CheckExact(container) || PyDict_CheckExact(container)))
        return PyLong_FromLong(0);
    return read_field(public_reader(owner.codec, owner.object), property);
}

/* spans.c and logs.c: each signal's half of codec.h. */
int span_wanted(Codec *codec, PyObject *span);
int span_priority(Codec *codec, PyObject *span);
int write_span(Codec *codec, Buffer *out, PyObject *span);
int write_open_span(Codec *codec, Buffer *out, PyObject *span);
int write_anonymous_span(Codec *codec, Buffer *out, PyObject *span);
int log_priority(Codec *codec, PyObject *record);
int write_log_record(Codec *codec, Buffer *out, PyObject *record);

/* metrics.c: the method Codec.collection. */
PyObject *Codec_collection(Codec *codec, PyObject *args);

/* envelopes.c: fields 1 and 3 of a message such as ResourceSpans, and of one such as ScopeSpans. */
int write_resource(Codec *codec, Buffer *out, PyObject *resource);
int write_scope(Codec *codec, Buffer *out, PyObject *scope);

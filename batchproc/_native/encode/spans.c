/* OTLP's Span, with its events, links and status. The field numbers are those of trace.proto. */
#include "proto/priorities.h"
#include "encode/values.h"

enum { FLAG_SAMPLED = 1, FLAG_HAS_IS_REMOTE = 0x100, FLAG_IS_REMOTE = 0x200 };

/* The SDK's own SpanContext is a tuple that is not empty, so it is always true. */
static int is_present(FieldReader context)
{
    return context.direct ? 1 : PyObject_IsTrue(context.object);
}

static int is_sampled(FieldReader context)
{
    PyObject *flags = read_context(context, NAME_trace_flags);
    if (!flags)
        return -1;
    if (has_shape(context.codec, flags, SHAPE_TraceFlags) || PyLong_CheckExact(flags))
        return take_trace_flags(flags) & FLAG_SAMPLED;
    int sampled = take_truth(read_field(public_reader(context.codec, flags), NAME_sampled));
    Py_DECREF(flags);
    return sampled;
}

int span_wanted(Codec *codec, PyObject *span)
{
    PyObject *object = read_field(started_reader(codec, span), NAME_context);
    if (!object)
        return -1;
    FieldReader context = reader_of(codec, object, SHAPE_SpanContext);
    int result = is_present(context);
    if (result > 0)
        result = is_sampled(context);
    Py_DECREF(object);
    return result;
}

int span_priority(Codec *codec, PyObject *span)
{
    PyObject *status = read_field(span_reader(codec, span), NAME_status);
    if (!status)
        return -1;
    bool unset = status == Py_None || is_blank(codec, status, SHAPE_Status);
    int code = unset ? 0 : read_level(reader_of(codec, status, SHAPE_Status), NAME_status_code);
    Py_DECREF(status);
    return code < 0 ? -1 : priority_by_status(code);
}

static int append_text_of(Buffer *out, PyObject *object, char after)
{
    PyObject *text = text_of(object);
    bool appended = text && append_text(out, text) && append(out, &after, 1);
    Py_XDECREF(text);
    return appended ? 0 : -1;
}

/* Writes a tuple of pairs as "key=value,key=value". */
static int write_entries(Buffer *out, uint8_t tag, PyObject *entries)
{
    Py_ssize_t start = open_field(out, tag);
    if (start < 0)
        return -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(entries); i++) {
        PyObject *key, *value;
        if (!PyArg_UnpackTuple(PyTuple_GET_ITEM(entries, i), "a trace state entry", 2, 2, &key, &value)
            || append_text_of(out, key, '=') < 0 || append_text_of(out, value, ',') < 0)
            return -1;
    }
    out->size--; /* the last comma */
    return close_field(out, start);
}

static int take_trace_state(Codec *codec, Buffer *out, uint8_t tag, PyObject *state)
{
    if (state == Py_None || (state && is_blank(codec, state, SHAPE_TraceState))) {
        Py_DECREF(state);
        return 0;
    }
    if (state)
        Py_SETREF(state, read_contents(codec, state, SHAPE_TraceState));
    if (state)
        Py_SETREF(state, PyMapping_Items(state));
    state = take_tuple(state);
    int result = !state ? -1 : PyTuple_GET_SIZE(state) ? write_entries(out, tag, state) : 0;
    Py_XDECREF(state);
    return result;
}

/* Writes fields 1 to 3, which Span and Link share. Returns the W3C trace flags. */
static int write_context(FieldReader context, Buffer *out, bool with_state)
{
    if (take_id(out, DELIMITED(1), read_context(context, NAME_trace_id), 16, true) < 0
        || take_id(out, DELIMITED(2), read_context(context, NAME_span_id), 8, true) < 0)
        return -1;
    if (with_state && take_trace_state(context.codec, out, DELIMITED(3), read_context(context, NAME_trace_state)) < 0)
        return -1;
    return take_trace_flags(read_context(context, NAME_trace_flags));
}

static int remote_flags(FieldReader context)
{
    int remote = take_truth(read_context(context, NAME_is_remote));
    return remote < 0 ? -1 : FLAG_HAS_IS_REMOTE | (remote ? FLAG_IS_REMOTE : 0);
}

static int write_event(Codec *codec, Buffer *out, PyObject *object)
{
    FieldReader event = reader_of(codec, object, SHAPE_Event);
    if (take_time(out, FIXED64(1), read_field(event, NAME_timestamp)) < 0
        || take_text(out, DELIMITED(2), read_field(event, NAME_name)) < 0)
        return -1;
    return write_counted_attributes(event, event, out, 3);
}

static int write_link(Codec *codec, Buffer *out, PyObject *object)
{
    FieldReader link = reader_of(codec, object, SHAPE_Link);
    PyObject *linked = read_field(link, NAME_context);
    if (!linked)
        return -1;
    FieldReader context = reader_of(codec, linked, SHAPE_SpanContext);
    int flags = write_context(context, out, true), remote = flags < 0 ? -1 : remote_flags(context);
    Py_DECREF(linked);
    if (remote < 0 || write_counted_attributes(link, link, out, 4) < 0)
        return -1;
    return write_fixed(out, FIXED32(6), (uint64_t)(flags | remote), 4);
}

/* Writes the events or links as field `number`, and the count of dropped ones as the next. */
static inline int write_counted_parts(FieldReader span, Name name, Name dropped, Buffer *out, int number,
                                      WritePart write)
{
    PyObject *container = read_field(span, name);
    if (!container)
        return -1;
    PyObject *parts = read_contents(span.codec, container, SHAPE_BoundedList);
    int result = take_parts(span.codec, out, DELIMITED(number), parts, write);
    if (result == 0)
        result = take_count(out, VARINT(number + 1), read_dropped(span, dropped, container, SHAPE_BoundedList));
    Py_DECREF(container);
    return result;
}

static int write_status(Codec *codec, Buffer *out, PyObject *object)
{
    FieldReader status = reader_of(codec, object, SHAPE_Status);
    Py_ssize_t start = open_field(out, DELIMITED(15));
    if (start < 0 || is_blank(codec, object, SHAPE_Status))
        return start < 0 ? -1 : 0;
    if (take_text(out, DELIMITED(2), read_field(status, NAME_description)) < 0
        || write_enum(out, VARINT(3), read_level(status, NAME_status_code)) < 0)
        return -1;
    return close_field(out, start);
}

/* Writes the span's own ids and its parent's. Returns the span's flags. */
static int write_identity(FieldReader span, Buffer *out, bool with_state)
{
    Codec *codec = span.codec;
    PyObject *object = span.direct ? read_field(span, NAME_context)
                                   : PyObject_CallMethodNoArgs(span.object, codec->names[0][NAME_get_span_context]);
    int flags = object ? write_context(reader_of(codec, object, SHAPE_SpanContext), out, with_state) : -1;
    Py_XDECREF(object);
    if (flags < 0 || !(object = read_field(span, NAME_parent)))
        return -1;
    FieldReader parent = reader_of(codec, object, SHAPE_SpanContext);
    int result = is_present(parent);
    if (result > 0) {
        result = take_id(out, DELIMITED(4), read_context(parent, NAME_span_id), 8, true);
        result = result < 0 ? -1 : remote_flags(parent);
    }
    Py_DECREF(object);
    return result < 0 ? -1 : flags | FLAG_HAS_IS_REMOTE | result;
}

/* OTLP numbers the kinds from 1, and keeps zero for one that is not specified. */
static int take_kind(Codec *codec, Buffer *out, PyObject *kind)
{
    if (!kind)
        return -1;
    int value = index_of(codec->kinds, kind) + 1;
    Py_DECREF(kind);
    return write_enum(out, VARINT(6), value);
}

static int write_contents(FieldReader span, Buffer *out)
{
    if (write_counted_attributes(span, span, out, 9) < 0
        || write_counted_parts(span, NAME_events, NAME_dropped_events, out, 11, write_event) < 0)
        return -1;
    return write_counted_parts(span, NAME_links, NAME_dropped_links, out, 13, write_link);
}

/* A plain span has no links, and has dropped nothing. */
static int write_plain_contents(Codec *codec, Buffer *out, PlainSpan *span)
{
    if (write_plain_attributes(codec, out, DELIMITED(9), &span->attributes) < 0)
        return -1;
    for (Py_ssize_t i = 0; i < span->event_count; i++) {
        PlainEvent *event = &span->events[i];
        Py_ssize_t start = open_field(out, DELIMITED(11));
        if (start < 0 || take_time(out, FIXED64(1), Py_NewRef(event->timestamp)) < 0
            || take_text(out, DELIMITED(2), Py_NewRef(event->name)) < 0
            || write_plain_attributes(codec, out, DELIMITED(3), &event->attributes) < 0 || close_field(out, start) < 0)
            return -1;
    }
    return 0;
}

static int write_flags(Buffer *out, int flags)
{
    uint8_t *at = buffer_reserve(out, 6);
    if (!at)
        return -1;
    at = put_varint(at, 16 << 3 | 5); /* a fixed32 whose tag takes two bytes */
    return buffer_commit(out, put_little_endian(at, (uint64_t)flags, 4));
}

int write_span(Codec *codec, Buffer *out, PyObject *object)
{
    FieldReader span = span_reader(codec, object);
    int flags = write_identity(span, out, true);
    if (flags < 0
        || take_text(out, DELIMITED(5), read_field(span, NAME_name)) < 0
        || take_kind(codec, out, read_field(span, NAME_kind)) < 0
        || take_time(out, FIXED64(7), read_field(span, NAME_start_time)) < 0
        || take_time(out, FIXED64(8), read_field(span, NAME_end_time)) < 0
        || (span.plain ? write_plain_contents(codec, out, (PlainSpan *)object) : write_contents(span, out)) < 0)
        return -1;
    PyObject *status = read_field(span, NAME_status);
    int result = !status ? -1 : status == Py_None ? 0 : write_status(codec, out, status);
    Py_XDECREF(status);
    return result < 0 ? -1 : write_flags(out, flags);
}

/* Other threads may be changing the span, so its name and attributes are copied under its lock. */
static int write_open_plain(Codec *codec, Buffer *out, PlainSpan *span)
{
    PyObject *name;
    Attributes copy;
    Py_BEGIN_CRITICAL_SECTION(span);
    name = Py_NewRef(span->fields[FIELD_NAME]);
    copy = (Attributes){PyMem_New(PyObject *, 2 * span->attributes.count), span->attributes.count, 0};
    for (int i = 0; copy.items && i < 2 * copy.count; i++)
        copy.items[i] = Py_NewRef(span->attributes.items[i]);
    Py_END_CRITICAL_SECTION();
    int result = take_text(out, DELIMITED(5), name);
    if (!copy.items) {
        PyErr_NoMemory();
        return -1;
    }
    if (result == 0)
        result = write_plain_attributes(codec, out, DELIMITED(9), &copy);
    for (int i = 0; i < 2 * copy.count; i++)
        Py_DECREF(copy.items[i]);
    PyMem_Free(copy.items);
    return result;
}

static int write_open_contents(FieldReader span, Buffer *out)
{
    if (span.plain)
        return write_open_plain(span.codec, out, (PlainSpan *)span.object);
    if (take_text(out, DELIMITED(5), read_field(span, NAME_name)) < 0
        || write_counted_attributes(span, span, out, 9) < 0)
        return -1;
    return write_counted_parts(span, NAME_links, NAME_dropped_links, out, 13, write_link);
}

static int write_started(FieldReader span, Buffer *out, bool text)
{
    int flags = write_identity(span, out, text);
    if (flags < 0 || take_time(out, FIXED64(7), read_field(span, NAME_start_time)) < 0)
        return -1;
    if (text && (take_kind(span.codec, out, read_field(span, NAME_kind)) < 0 || write_open_contents(span, out) < 0))
        return -1;
    return write_flags(out, flags);
}

int write_open_span(Codec *codec, Buffer *out, PyObject *span)
{
    return write_started(started_reader(codec, span), out, true);
}

int write_anonymous_span(Codec *codec, Buffer *out, PyObject *span)
{
    return write_started(started_reader(codec, span), out, false);
}

PyObject *codec_chain(Codec *codec, PyObject *span)
{
    FieldReader from = started_reader(codec, span);
    PyObject *chain = from.direct ? read_field(from, NAME_span_processor) : NULL;
    if (!chain)
        PyErr_Clear();
    return chain ? chain : Py_NewRef(Py_None);
}

int codec_has_ended(Codec *codec, PyObject *span)
{
    FieldReader from = started_reader(codec, span);
    if (from.plain)
        return span_ended_plain((PlainSpan *)span);
    PyObject *time = read_field(from, NAME_end_time);
    int ended = time ? time != Py_None : -1;
    Py_XDECREF(time);
    return ended;
}

/* The low 64 bits of an int, which it consumes. -1 with an exception set. */
static int take_bits(PyObject *number, uint64_t *bits)
{
    *bits = number ? PyLong_AsUnsignedLongLongMask(number) : UINT64_MAX;
    Py_XDECREF(number);
    return *bits == UINT64_MAX && PyErr_Occurred() ? -1 : 0;
}

int codec_span_key(Codec *codec, PyObject *span, bool parent, uint64_t *key)
{
    PyObject *object = read_field(started_reader(codec, span), parent ? NAME_parent : NAME_context);
    if (!object)
        return -1;
    FieldReader context = reader_of(codec, object, SHAPE_SpanContext);
    uint64_t trace_id = 0;
    int result = take_bits(read_context(context, NAME_span_id), key);
    if (result == 0)
        result = take_bits(read_context(context, NAME_trace_id), &trace_id);
    *key += trace_id * 0x9E3779B97F4A7C15u;
    Py_DECREF(object);
    return result;
}

int codec_end_time(Codec *codec, PyObject *span, uint64_t *time)
{
    return take_bits(read_field(span_reader(codec, span), NAME_end_time), time);
}

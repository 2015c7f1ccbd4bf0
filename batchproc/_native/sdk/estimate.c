/* Estimates the memory that an SDK record keeps alive, for exporters that take objects. */
#include "encode/scalars.h"
#include "queue/ring.h"
#include "os/interrupts.h"

/* Bytes that CPython and the SDK spend on each of these, beside its text. */
enum { SPAN_BYTES = 2000, LOG_BYTES = 1000, EVENT_BYTES = 500, VALUE_BYTES = 40 };
/* These bound the work that a cyclic or enormous value can cause. */
enum { MAX_DEPTH = 8, MAX_VALUES = 1 << 16 };
/* After this many spans in a row whose details differ by little, only one in 16 is measured. */
enum { SIMILAR_TO_SAMPLE = 256, SIMILAR_BYTES = 2048 };

typedef struct {
    size_t bytes, values;
} Estimate;

/* Reads only built-in types, and runs no Python code. */
static void add_value(Estimate *estimate, PyObject *value, int depth)
{
    estimate->bytes += VALUE_BYTES;
    estimate->values++;
    if (PyUnicode_Check(value))
        estimate->bytes += (size_t)PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value);
    else if (PyBytes_Check(value))
        estimate->bytes += (size_t)PyBytes_GET_SIZE(value);
    else if (depth == MAX_DEPTH || PyLong_Check(value))
        return;
    else if (PyDict_Check(value)) {
        PyObject *key, *item;
        Py_BEGIN_CRITICAL_SECTION(value);
        for (Py_ssize_t at = 0; estimate->values < MAX_VALUES && PyDict_Next(value, &at, &key, &item);) {
            estimate->bytes += VALUE_BYTES; /* records share their keys, so only the slot counts */
            Py_INCREF(item);
            add_value(estimate, item, depth + 1);
            Py_DECREF(item);
        }
        Py_END_CRITICAL_SECTION();
    }
    else if (PyTuple_Check(value) || PyList_Check(value)) {
        Py_BEGIN_CRITICAL_SECTION(value);
        for (Py_ssize_t i = 0; estimate->values < MAX_VALUES && i < PySequence_Fast_GET_SIZE(value); i++) {
            PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, i));
            add_value(estimate, item, depth + 1);
            Py_DECREF(item);
        }
        Py_END_CRITICAL_SECTION();
    }
    else if (PyByteArray_Check(value))
        estimate->bytes += (size_t)PyByteArray_GET_SIZE(value);
}

static int add_field(Estimate *estimate, FieldReader from, Name name)
{
    PyObject *value = read_field(from, name);
    if (!value)
        return -1;
    add_value(estimate, value, 0);
    Py_DECREF(value);
    return 0;
}

static int add_attributes(Estimate *estimate, FieldReader owner)
{
    PyObject *attributes = read_field(owner, NAME_attributes);
    if (attributes)
        Py_SETREF(attributes, read_contents(owner.codec, attributes, SHAPE_BoundedAttributes));
    if (attributes && attributes != Py_None && !PyDict_Check(attributes))
        Py_SETREF(attributes, PyMapping_Values(attributes));
    if (!attributes)
        return -1;
    add_value(estimate, attributes, 0);
    Py_DECREF(attributes);
    return 0;
}

/* Adds a span's events or links. */
static int add_parts(Estimate *estimate, FieldReader span, Name name, ShapeId shape)
{
    PyObject *parts = read_field(span, name);
    if (parts)
        Py_SETREF(parts, read_contents(span.codec, parts, SHAPE_BoundedList));
    Py_ssize_t count = parts ? PyObject_Length(parts) : -1;
    int status = count < 0 ? -1 : 0;
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        PyObject *part = PySequence_GetItem(parts, i);
        estimate->bytes += EVENT_BYTES;
        status = part ? add_attributes(estimate, reader_of(span.codec, part, shape)) : -1;
        if (status == 0 && shape == SHAPE_Event)
            status = add_field(estimate, reader_of(span.codec, part, shape), NAME_name);
        Py_XDECREF(part);
    }
    Py_XDECREF(parts);
    return status;
}

/* A span's details are all but its attributes. */
static int add_details(Estimate *estimate, FieldReader span)
{
    Codec *codec = span.codec;
    if (add_field(estimate, span, NAME_name) < 0 || add_parts(estimate, span, NAME_events, SHAPE_Event) < 0 ||
        add_parts(estimate, span, NAME_links, SHAPE_Link) < 0)
        return -1;
    PyObject *status = read_field(span, NAME_status);
    int result = !status ? -1
                 : is_blank(codec, status, SHAPE_Status)
                     ? 0
                     : add_field(estimate, reader_of(codec, status, SHAPE_Status), NAME_description);
    Py_XDECREF(status);
    return result;
}

/* Walking many events costs more than the stock processor's whole on_end, so steady traffic is sampled.
 * A change in size goes unseen for about 16 spans, and then every span is measured again. */
static int add_span(Estimate *estimate, Ring *ring, FieldReader span)
{
    bool measure;
    size_t last;
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->random = ring->random * 1664525 + 1013904223; /* a fixed stride could fall in step with the traffic */
    measure = ring->similar_spans < SIMILAR_TO_SAMPLE || ring->random >> 28 == 0;
    last = ring->details_bytes;
    Py_END_CRITICAL_SECTION();
    Estimate details = {measure ? 0 : last, 0};
    int status = measure ? add_details(&details, span) : 0;
    if (measure) {
        size_t least = Py_MIN(last, details.bytes), most = Py_MAX(last, details.bytes);
        Py_BEGIN_CRITICAL_SECTION(ring);
        ring->similar_spans = most - least > SIMILAR_BYTES + least / 4 ? 0 : ring->similar_spans + 1;
        ring->details_bytes = details.bytes;
        Py_END_CRITICAL_SECTION();
    }
    estimate->bytes += SPAN_BYTES + details.bytes;
    return status < 0 ? -1 : add_attributes(estimate, span);
}

static int add_log(Estimate *estimate, Codec *codec, PyObject *record)
{
    estimate->bytes += LOG_BYTES;
    PyObject *log = read_field(public_reader(codec, record), NAME_log_record);
    bool failed = !log || add_field(estimate, public_reader(codec, log), NAME_body) < 0 ||
                  add_attributes(estimate, public_reader(codec, log)) < 0;
    Py_XDECREF(log);
    return failed ? -1 : 0;
}

Py_ssize_t estimate_record(Ring *ring, Codec *codec, PyObject *record)
{
    Estimate estimate = {0, 0};
    int status = codec->signal == SIGNAL_TRACES
                     ? add_span(&estimate, ring, reader_of(codec, record, SHAPE_ReadableSpan))
                     : add_log(&estimate, codec, record);
    if (status < 0 && !clear_ordinary_exception()) /* the exporter may be able to read what we cannot */
        return -1;
    return (Py_ssize_t)Py_MIN(estimate.bytes, (size_t)INT32_MAX);
}

/* OTLP's request for a collection of metrics. The field numbers are those of metrics.proto.
 *
 * The SDK's metric classes are plain data, so every field is read by its public name. */
#include "encode/values.h"
#include "os/interrupts.h"

/* Data points */

static int write_exemplar(Codec *codec, Buffer *out, PyObject *object)
{
    FieldReader exemplar = public_reader(codec, object);
    if (take_time(out, FIXED64(2), read_field(exemplar, NAME_time_unix_nano)) < 0
        || take_number(out, FIXED64(6), FIXED64(3), read_field(exemplar, NAME_value)) < 0
        || take_id(out, DELIMITED(4), read_field(exemplar, NAME_span_id), 8, false) < 0
        || take_id(out, DELIMITED(5), read_field(exemplar, NAME_trace_id), 16, false) < 0)
        return -1;
    return take_attributes(codec, out, DELIMITED(7), read_field(exemplar, NAME_filtered_attributes));
}

static int write_number(FieldReader point, Buffer *out)
{
    return take_number(out, FIXED64(6), FIXED64(4), read_field(point, NAME_value));
}

/* What both histograms have. The maximum is the field after the minimum. */
static int write_statistics(FieldReader point, Buffer *out, int minimum)
{
    if (take_fixed64(out, FIXED64(4), read_field(point, NAME_count), "a count") < 0
        || take_double(out, FIXED64(5), read_field(point, NAME_sum)) < 0
        || take_double(out, FIXED64(minimum), read_field(point, NAME_min)) < 0)
        return -1;
    return take_double(out, FIXED64(minimum + 1), read_field(point, NAME_max));
}

static int write_histogram(FieldReader point, Buffer *out)
{
    if (write_statistics(point, out, 11) < 0
        || take_packed(out, DELIMITED(6), read_field(point, NAME_bucket_counts), PACKED_FIXED64) < 0)
        return -1;
    return take_packed(out, DELIMITED(7), read_field(point, NAME_explicit_bounds), PACKED_DOUBLE);
}

/* One side of an exponential histogram, which is left out if it has no buckets. */
static int take_buckets(Codec *codec, Buffer *out, uint8_t tag, PyObject *object)
{
    FieldReader buckets = public_reader(codec, object);
    PyObject *counts = object ? take_tuple(read_field(buckets, NAME_bucket_counts)) : NULL;
    bool failed = !counts;
    if (counts && PyTuple_GET_SIZE(counts)) {
        Py_ssize_t start = open_field(out, tag);
        failed = start < 0
                 || take_sint32(out, VARINT(1), read_field(buckets, NAME_offset)) < 0
                 || take_packed(out, DELIMITED(2), Py_NewRef(counts), PACKED_UINT64) < 0
                 || close_field(out, start) < 0;
    }
    Py_XDECREF(counts);
    Py_XDECREF(object);
    return failed ? -1 : 0;
}

static int write_exponential(FieldReader point, Buffer *out)
{
    if (write_statistics(point, out, 12) < 0
        || take_sint32(out, VARINT(6), read_field(point, NAME_scale)) < 0
        || take_fixed64(out, FIXED64(7), read_field(point, NAME_zero_count), "a count") < 0
        || take_buckets(point.codec, out, DELIMITED(8), read_field(point, NAME_positive)) < 0
        || take_buckets(point.codec, out, DELIMITED(9), read_field(point, NAME_negative)) < 0)
        return -1;
    return take_count(out, VARINT(10), read_field(point, NAME_flags));
}

/* In the order of codec->kinds. */
enum { GAUGE, SUM, HISTOGRAM, EXPONENTIAL, KINDS };

static const struct {
    uint8_t data;                  /* its tag in Metric */
    uint8_t attributes, exemplars; /* their tags in a point */
    int (*write_values)(FieldReader point, Buffer *out);
} kinds[KINDS] = {
    [GAUGE] = {DELIMITED(5), DELIMITED(7), DELIMITED(5), write_number},
    [SUM] = {DELIMITED(7), DELIMITED(7), DELIMITED(5), write_number},
    [HISTOGRAM] = {DELIMITED(9), DELIMITED(9), DELIMITED(8), write_histogram},
    [EXPONENTIAL] = {DELIMITED(10), DELIMITED(1), DELIMITED(11), write_exponential},
};

/* The tree above them: request, resource, scope, metric, data, point.
 *
 * A node that cannot be encoded is taken back out of the buffer, and the points beneath it are counted. So that
 * they can be, a node's children are walked even after its own fields have failed. */

typedef struct {
    Codec *codec;
    Buffer out;
    size_t limit;      /* on what one node may add, apart from its children */
    Py_ssize_t points; /* in the buffer */
    Py_ssize_t unencodable, too_large;
    int kind;          /* of the current metric */
    PyObject *name;    /* of the current metric, or NULL */
    PyObject *culprit; /* the name, as a str, when a point was last found unencodable; or NULL */
} Walk;

/* The result of writing a node, from best to worst. FATAL has an exception set. */
typedef enum { WRITTEN, UNENCODABLE, TOO_LARGE, FATAL } Outcome;
typedef Outcome (*WriteNode)(Walk *walk, FieldReader node);

static inline Outcome outcome_of(Walk *walk, bool failed)
{
    if (!failed)
        return WRITTEN;
    bool full = walk->out.full;
    walk->out.full = false;
    return !walk->out.data || !clear_ordinary_exception() ? FATAL : full ? TOO_LARGE : UNENCODABLE;
}

static inline Outcome worse(Outcome one, Outcome other)
{
    return one > other ? one : other;
}

/* For children that cannot even be read. There is no telling how many points they held, so they count as one. */
static Outcome unreadable(Walk *walk)
{
    walk->points++;
    return outcome_of(walk, true);
}

static inline void renew_limit(Walk *walk)
{
    walk->out.limit = walk->out.size + walk->limit;
}

/* Writes a node as a field, unless it fails or has no points. Only a fatal failure concerns its parent. */
static inline Outcome write_node(Walk *walk, uint8_t tag, PyObject *node, WriteNode write)
{
    Buffer *out = &walk->out;
    size_t size = out->size;
    Py_ssize_t before = walk->points;
    renew_limit(walk);
    Py_ssize_t start = open_field(out, tag);
    Outcome outcome = start < 0 ? FATAL : write(walk, public_reader(walk->codec, node));
    if (outcome == FATAL)
        return FATAL;
    Py_ssize_t points = walk->points - before;
    if (outcome == WRITTEN && points) {
        renew_limit(walk);
        return close_field(out, start) < 0 ? FATAL : WRITTEN;
    }
    out->size = size;
    walk->points = before;
    *(outcome == TOO_LARGE ? &walk->too_large : &walk->unencodable) += points;
    if (outcome == UNENCODABLE && points && walk->name) {
        Py_XSETREF(walk->culprit, text_of(walk->name));
        return walk->culprit ? WRITTEN : FATAL;
    }
    return WRITTEN;
}

/* Writes a node's children, given the `outcome` of its own fields. Returns the outcome of the whole node. */
static inline Outcome write_children(Walk *walk, Outcome outcome, FieldReader parent, Name name, uint8_t tag,
                                     WriteNode write)
{
    if (outcome == FATAL)
        return FATAL;
    PyObject *children = take_tuple(read_field(parent, name));
    if (!children)
        return unreadable(walk);
    for (Py_ssize_t i = 0; outcome != FATAL && i < PyTuple_GET_SIZE(children); i++)
        outcome = worse(outcome, write_node(walk, tag, PyTuple_GET_ITEM(children, i), write));
    Py_DECREF(children);
    return outcome;
}

/* Like the stock encoder, it gives a gauge's points no start time. */
static Outcome write_point(Walk *walk, FieldReader point)
{
    Codec *codec = walk->codec;
    Buffer *out = &walk->out;
    int kind = walk->kind;
    walk->points++;
    return outcome_of(
        walk,
        take_attributes(codec, out, kinds[kind].attributes, read_field(point, NAME_attributes)) < 0
            || (kind != GAUGE && take_time(out, FIXED64(2), read_field(point, NAME_start_time_unix_nano)) < 0)
            || take_time(out, FIXED64(3), read_field(point, NAME_time_unix_nano)) < 0
            || kinds[kind].write_values(point, out) < 0
            || take_parts(codec, out, kinds[kind].exemplars, read_field(point, NAME_exemplars), write_exemplar) < 0);
}

static Outcome write_data(Walk *walk, FieldReader data)
{
    Buffer *out = &walk->out;
    bool failed =
        (walk->kind != GAUGE && write_enum(out, VARINT(2), read_level(data, NAME_aggregation_temporality)) < 0)
        || (walk->kind == SUM && write_enum(out, VARINT(3), take_truth(read_field(data, NAME_is_monotonic))) < 0);
    return write_children(walk, outcome_of(walk, failed), data, NAME_data_points, DELIMITED(1), write_point);
}

static int kind_of(Codec *codec, PyObject *data)
{
    int kind = index_of(codec->kinds, (PyObject *)Py_TYPE(data));
    for (int i = 0; kind < 0 && i < PyTuple_GET_SIZE(codec->kinds); i++) {
        int found = PyObject_IsInstance(data, PyTuple_GET_ITEM(codec->kinds, i));
        if (found < 0)
            return -1;
        kind = found ? i : -1;
    }
    if (kind >= 0 && kind < KINDS)
        return kind;
    PyErr_Format(PyExc_TypeError, "%s is no kind of metric data", Py_TYPE(data)->tp_name);
    return -1;
}

static Outcome write_metric(Walk *walk, FieldReader metric)
{
    Buffer *out = &walk->out;
    Py_CLEAR(walk->name);
    walk->name = read_field(metric, NAME_name);
    Outcome outcome = outcome_of(walk, take_text(out, DELIMITED(1), Py_XNewRef(walk->name)) < 0
                                           || take_text(out, DELIMITED(2), read_field(metric, NAME_description)) < 0
                                           || take_text(out, DELIMITED(3), read_field(metric, NAME_unit)) < 0);
    if (outcome == FATAL)
        return FATAL;
    PyObject *data = read_field(metric, NAME_data);
    if (!data)
        return unreadable(walk);
    int kind = kind_of(walk->codec, data);
    walk->kind = kind < 0 ? GAUGE : kind; /* any kind serves to count the points */
    outcome = worse(outcome, outcome_of(walk, kind < 0));
    if (outcome != FATAL)
        outcome = worse(outcome, write_node(walk, kinds[walk->kind].data, data, write_data));
    Py_DECREF(data);
    return outcome;
}

/* Writes the resource or scope that the node has under this name. */
static Outcome write_source(Walk *walk, FieldReader node, Name name, WritePart write)
{
    Py_CLEAR(walk->name);
    PyObject *source = read_field(node, name);
    bool failed = !source || write(walk->codec, &walk->out, source) < 0;
    Py_XDECREF(source);
    return outcome_of(walk, failed);
}

static Outcome write_scope_metrics(Walk *walk, FieldReader node)
{
    Outcome outcome = write_source(walk, node, NAME_scope, write_scope);
    return write_children(walk, outcome, node, NAME_metrics, DELIMITED(2), write_metric);
}

static Outcome write_resource_metrics(Walk *walk, FieldReader node)
{
    Outcome outcome = write_source(walk, node, NAME_resource, write_resource);
    return write_children(walk, outcome, node, NAME_scope_metrics, DELIMITED(2), write_scope_metrics);
}

PyObject *Codec_collection(Codec *codec, PyObject *args)
{
    PyObject *data, *result = NULL;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "On:collection", &data, &limit))
        return NULL;
    Walk walk = {.codec = codec, .limit = Py_MIN((size_t)limit, (size_t)1 << 30)};
    buffer_init(&walk.out, walk.limit);
    Outcome outcome = write_children(&walk, WRITTEN, public_reader(codec, data), NAME_resource_metrics, DELIMITED(1),
                                     write_resource_metrics);
    if (outcome == WRITTEN)
        result = Py_BuildValue("NnnnO", buffer_finish(&walk.out), walk.points, walk.unencodable, walk.too_large,
                               walk.culprit ? walk.culprit : Py_None);
    else if (outcome != FATAL)
        PyErr_Format(PyExc_TypeError, "%s is not a collection of metrics", Py_TYPE(data)->tp_name);
    Py_XDECREF(walk.name);
    Py_XDECREF(walk.culprit);
    buffer_free(&walk.out);
    return result;
}

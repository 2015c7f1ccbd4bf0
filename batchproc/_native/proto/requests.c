/* Counting and splitting serialized export requests, without decoding their records.
 *
 * A request is a tree: request, resource, scope, record; or for metrics request, resource, scope,
 * metric, data, record. In each message above a record, the fields that do not lead down the tree
 * are its envelope. */
#include "proto/priorities.h"
#include "proto/reader.h"
#include "proto/wire.h"

enum { DEPTH_REQUEST, DEPTH_RESOURCE, DEPTH_SCOPE, DEPTH_METRIC, DEPTH_DATA, DEPTHS };
enum { SPAN_STATUS = 15, STATUS_CODE = 3, LOG_SEVERITY = 2 };
enum { ALL_PRIORITIES = (1 << PRIORITIES) - 1 };

static bool leads_down(int depth, const WireField *field)
{
    static const uint16_t numbers[DEPTHS] = {
        [DEPTH_REQUEST] = 1 << 1,
        [DEPTH_RESOURCE] = 1 << 2,
        [DEPTH_SCOPE] = 1 << 2,
        [DEPTH_METRIC] = 1 << 5 | 1 << 7 | 1 << 9 | 1 << 10 | 1 << 11, /* one for each kind of data */
        [DEPTH_DATA] = 1 << 1,
    };
    return field->number < 16 && numbers[depth] >> field->number & 1;
}

typedef struct {
    int signal;
    const uint8_t *payload;
    const char *fault; /* the first one found */
    size_t fault_offset;
} Walk;

static bool holds_records(const Walk *walk, int depth)
{
    return depth == (walk->signal == SIGNAL_METRICS ? DEPTH_DATA : DEPTH_SCOPE);
}

static bool fail(Walk *walk, const WireField *field, const char *fault)
{
    walk->fault = fault;
    walk->fault_offset = (size_t)(field->start - walk->payload);
    return false;
}

/* False at the end of the message, and once there is a fault. */
static inline bool next_field(Walk *walk, WireReader *message, WireField *field)
{
    if (message->at == message->end || walk->fault)
        return false;
    const char *fault = read_field(message, field);
    return !fault || fail(walk, field, fault);
}

static bool has_type(Walk *walk, const WireField *field, uint32_t type)
{
    return field->type == type || fail(walk, field, "wrong wire type");
}

static PyObject *raise_fault(const Walk *walk)
{
    return PyErr_Format(PyExc_ValueError, "%s at byte %zu", walk->fault, walk->fault_offset);
}

/* The last value given for an enum field, or `value` if there is none. */
static int32_t read_enum(Walk *walk, WireReader message, uint32_t number, int32_t value)
{
    for (WireField field; next_field(walk, &message, &field);)
        if (field.number == number && has_type(walk, &field, READ_VARINT))
            value = (int32_t)field.value;
    return value;
}

static int priority_of(Walk *walk, WireReader record)
{
    if (walk->signal == SIGNAL_TRACES) {
        int32_t code = 0;
        for (WireField field; next_field(walk, &record, &field);)
            if (field.number == SPAN_STATUS && has_type(walk, &field, READ_DELIMITED))
                code = read_enum(walk, field.body, STATUS_CODE, code);
        return priority_by_status(code);
    }
    if (walk->signal == SIGNAL_LOGS)
        return priority_by_severity(read_enum(walk, record, LOG_SEVERITY, 0));
    return PRIORITY_NORMAL;
}

static void count_records(Walk *walk, WireReader message, int depth, Py_ssize_t counts[PRIORITIES])
{
    size_t children = 0;
    WireField retired = {0};
    for (WireField field; next_field(walk, &message, &field);) {
        if (depth == DEPTH_RESOURCE && field.number == RETIRED_FIELD)
            retired = field;
        if (!leads_down(depth, &field) || !has_type(walk, &field, READ_DELIMITED))
            continue;
        if (holds_records(walk, depth))
            counts[priority_of(walk, field.body)]++;
        else if (children++ && depth == DEPTH_METRIC) /* backends disagree on which points count */
            fail(walk, &field, "a metric has a second data field");
        else
            count_records(walk, field.body, depth + 1, counts);
    }
    if (retired.start && !children && !walk->fault) /* the request would look empty, and they would be lost */
        fail(walk, &retired, "the records are in a retired instrumentation_library field");
}

/* False with an exception set. */
static bool survey(int signal, const Py_buffer *payload, Py_ssize_t counts[PRIORITIES])
{
    if (signal < SIGNAL_TRACES || signal > SIGNAL_METRICS) {
        PyErr_Format(PyExc_ValueError, "%d is not a signal", signal);
        return false;
    }
    Walk walk = {.signal = signal, .payload = payload->buf};
    PyThreadState *state = release_gil_if_large(payload);
    count_records(&walk, whole(payload), DEPTH_REQUEST, counts);
    restore_gil(state);
    if (walk.fault)
        raise_fault(&walk);
    return !walk.fault;
}

static PyObject *py_survey(PyObject *Py_UNUSED(module), PyObject *args)
{
    int signal;
    Py_buffer payload;
    Py_ssize_t counts[PRIORITIES] = {0};
    if (!PyArg_ParseTuple(args, "iy*:survey", &signal, &payload))
        return NULL;
    bool ok = survey(signal, &payload, counts);
    PyBuffer_Release(&payload);
    return ok ? Py_BuildValue("nnn", counts[PRIORITY_HIGH], counts[PRIORITY_NORMAL], counts[PRIORITY_LOW]) : NULL;
}

/* Splitting. From here on, a function that returns false has set an exception or a fault. */

/* One message on the path from the request to the current record. */
typedef struct {
    uint8_t tag;
    size_t original_size;
    WireReader head; /* the envelope before its first child */
    Buffer tail;     /* the rest of the envelope, gathered once however many pieces repeat it */
    /* While it is open in the piece: */
    size_t start;    /* where its body begins */
    size_t children; /* bytes of its finished children */
} Level;

/* Which records a split keeps. */
typedef struct {
    int priorities;    /* a mask */
    Py_ssize_t record; /* the index of a record that is left out, or -1 */
    bool inverted;     /* that record is the only one kept */
} Filter;

typedef struct {
    Walk walk;
    size_t max_bytes, max_items;
    Filter filter;
    Py_ssize_t records_seen;
    Level path[DEPTHS];
    int open; /* how many levels of the path the piece has begun */
    Buffer piece;
    size_t items;
    PyObject *pieces;
} Splitter;

static size_t envelope_size(const Level *level)
{
    return (size_t)(level->head.end - level->head.at) + level->tail.size;
}

/* The size of a request made of the first `levels` of the path around `size` more bytes,
 * with or without what the piece already holds. */
static size_t wrapped_size(const Splitter *splitter, int levels, size_t size, bool with_piece)
{
    for (int depth = levels - 1; depth >= 0; depth--) {
        const Level *level = &splitter->path[depth];
        size += envelope_size(level) + (with_piece ? level->children : 0);
        if (depth != DEPTH_REQUEST)
            size = field_size(size);
    }
    return size;
}

static bool open_level(Splitter *splitter)
{
    int depth = splitter->open++;
    Level *level = &splitter->path[depth];
    /* The original length holds the place of the real one, which is never greater. */
    uint8_t header[11] = {level->tag};
    size_t size = (size_t)(put_varint(header + 1, level->original_size) - header);
    if (depth != DEPTH_REQUEST && !append(&splitter->piece, header, size))
        return false;
    level->start = splitter->piece.size;
    return append(&splitter->piece, level->head.at, (size_t)(level->head.end - level->head.at));
}

static bool close_level(Splitter *splitter)
{
    int depth = --splitter->open;
    Level *level = &splitter->path[depth];
    Buffer *piece = &splitter->piece;
    level->children = 0;
    if (!append(piece, level->tail.data, level->tail.size))
        return false;
    if (depth == DEPTH_REQUEST)
        return true;
    size_t size = piece->size - level->start;
    if (size > level->original_size) {
        PyErr_SetString(PyExc_ValueError, "the payload changed while it was being split");
        return false;
    }
    uint8_t *body = piece->data + level->start;
    uint8_t *place = put_varint(body - varint_size(level->original_size), size);
    if (place != body)
        memmove(place, body, size);
    piece->size -= (size_t)(body - place);
    splitter->path[depth - 1].children += field_size(size);
    return true;
}

static bool finish_piece(Splitter *splitter)
{
    while (splitter->open)
        if (!close_level(splitter))
            return false;
    Py_ssize_t size = (Py_ssize_t)splitter->piece.size, items = (Py_ssize_t)splitter->items;
    splitter->piece.size = splitter->items = 0;
    return !items || list_append_new(splitter->pieces, Py_BuildValue("y#n", splitter->piece.data, size, items)) == 0;
}

static bool has_room(const Splitter *splitter, int levels, size_t size)
{
    size_t grown = wrapped_size(splitter, levels, size, true);
    if (grown <= splitter->max_bytes)
        return true;
    /* Each new piece repeats the open envelopes. If they are large, the output stays linear in size only when
     * the piece before the cut, or the one after it, has at least as many bytes of records as of envelopes. */
    size_t repeated = wrapped_size(splitter, splitter->open, 0, false);
    size_t before = wrapped_size(splitter, splitter->open, 0, true) - repeated;
    size_t after = grown - repeated - before;
    return repeated > splitter->max_bytes / 2 && before < repeated && after < repeated;
}

/* Adds a whole child of the message at `depth`: one record, or a branch that has none. */
static bool add(Splitter *splitter, int depth, const WireField *field, size_t items)
{
    size_t size = (size_t)(field->body.end - field->start);
    if (splitter->items + items > splitter->max_items || !has_room(splitter, depth + 1, size)) {
        if (!items)
            return true;
        if (!finish_piece(splitter))
            return false;
    }
    while (splitter->open <= depth)
        if (!open_level(splitter))
            return false;
    splitter->items += items;
    splitter->path[depth].children += size;
    return append(&splitter->piece, field->start, size);
}

/* Reads the envelope into the path. The head of a message without children is all of it. */
static bool gather_envelope(Splitter *splitter, WireReader message, int depth)
{
    Level *level = &splitter->path[depth];
    level->original_size = (size_t)(message.end - message.at);
    level->head = (WireReader){message.at, message.at};
    level->tail.size = 0;
    for (WireField field; next_field(&splitter->walk, &message, &field);) {
        if (leads_down(depth, &field))
            continue;
        if (field.start == level->head.end)
            level->head.end = message.at;
        else if (!append(&level->tail, field.start, (size_t)(message.at - field.start)))
            return false;
    }
    return !splitter->walk.fault;
}

static bool keeps_record(Splitter *splitter, WireReader record)
{
    const Filter *filter = &splitter->filter;
    if ((splitter->records_seen++ == filter->record) != filter->inverted)
        return false;
    return filter->priorities == ALL_PRIORITIES || filter->priorities >> priority_of(&splitter->walk, record) & 1;
}

/* A resource, scope or metric without records goes with the normal priority. */
static bool keeps_empty_branches(const Filter *filter)
{
    return !filter->inverted && filter->priorities >> PRIORITY_NORMAL & 1;
}

/* Adds the children of a message whose envelope has been gathered. */
static bool split_message(Splitter *splitter, WireReader message, int depth)
{
    Walk *walk = &splitter->walk;
    for (WireField field; next_field(walk, &message, &field);) {
        if (!leads_down(depth, &field))
            continue;
        bool ok;
        if (holds_records(walk, depth))
            ok = !keeps_record(splitter, field.body) || add(splitter, depth, &field, 1);
        else if (!gather_envelope(splitter, field.body, depth + 1))
            return false;
        else if (splitter->path[depth + 1].head.end == field.body.end)
            ok = !keeps_empty_branches(&splitter->filter) || add(splitter, depth, &field, 0);
        else {
            splitter->path[depth + 1].tag = (uint8_t)(field.number << 3 | READ_DELIMITED);
            ok = split_message(splitter, field.body, depth + 1) &&
                 (splitter->open <= depth + 1 || close_level(splitter));
        }
        if (!ok)
            return false;
    }
    return !walk->fault;
}

static PyObject *split(PyObject *object, const Py_buffer *payload, int signal, size_t max_bytes,
                       size_t max_items, Filter filter)
{
    Py_ssize_t counts[PRIORITIES] = {0}, total = 0, kept = 0;
    if (!survey(signal, payload, counts))
        return NULL;
    for (int priority = 0; priority < PRIORITIES; priority++) {
        total += counts[priority];
        kept += filter.priorities >> priority & 1 ? counts[priority] : 0;
    }
    if (!kept)
        return PyList_New(0);
    if (kept == total && filter.record < 0 && (size_t)total <= max_items && (size_t)payload->len <= max_bytes)
        return Py_BuildValue("[(On)]", object, total);

    Splitter splitter = {
        .walk = {.signal = signal, .payload = payload->buf},
        .max_bytes = max_bytes,
        .max_items = max_items,
        .filter = filter,
        .pieces = PyList_New(0),
    };
    buffer_init(&splitter.piece, PY_SSIZE_T_MAX);
    for (int depth = 0; depth < DEPTHS; depth++)
        buffer_init(&splitter.path[depth].tail, PY_SSIZE_T_MAX);
    bool ok = splitter.pieces && gather_envelope(&splitter, whole(payload), DEPTH_REQUEST) &&
              split_message(&splitter, whole(payload), DEPTH_REQUEST) && finish_piece(&splitter);
    buffer_free(&splitter.piece);
    for (int depth = 0; depth < DEPTHS; depth++)
        buffer_free(&splitter.path[depth].tail);
    if (ok)
        return splitter.pieces;
    Py_XDECREF(splitter.pieces);
    return PyErr_Occurred() ? NULL : raise_fault(&splitter.walk);
}

static PyObject *py_split(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"signal", "payload", "max_bytes", "max_items", "priorities", "record", "inverted", NULL};
    int signal, priorities = ALL_PRIORITIES, inverted = false;
    PyObject *object;
    Py_ssize_t max_bytes, max_items, record = -1;
    Py_buffer payload;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iOnn|i$np:split", names, &signal, &object, &max_bytes,
                                     &max_items, &priorities, &record, &inverted))
        return NULL;
    if (max_bytes < 0 || max_items < 1)
        return PyErr_Format(PyExc_ValueError, "max_bytes must be at least 0, and max_items at least 1");
    if (PyObject_GetBuffer(object, &payload, PyBUF_SIMPLE) < 0)
        return NULL;
    Filter filter = {priorities & ALL_PRIORITIES, record, inverted};
    PyObject *pieces = split(object, &payload, signal, (size_t)max_bytes, (size_t)max_items, filter);
    PyBuffer_Release(&payload);
    return pieces;
}

PyMethodDef requests_functions[] = {
    {"split", METHOD(py_split), METH_VARARGS | METH_KEYWORDS, NULL},
    {"survey", py_survey, METH_VARARGS, NULL},
    {0},
};

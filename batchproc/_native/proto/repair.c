/* Copying a request that fails validation, with its text repaired and without the records that cannot be.
 *
 * A fault rejects the nearest record or group around it. A group is a message that holds records: a
 * resource, a scope, a metric or its data. The work is linear, since only the first fault is located. */
#include "proto/schema.h"
#include "proto/wire.h"

/* What each row of the schema is to the request. As in repair.py. */
enum { ROLE_PART, ROLE_RECORD, ROLE_GROUP, ROLE_METRIC };

/* A large request takes long, so other threads get the GIL after this many fields, or bytes of bad text. */
enum { FIELDS_PER_TURN = 1 << 13, TEXT_PER_TURN = 1 << 16 };

/* Stands for a fault when an exception is set. It ends the whole walk. */
static const char RAISED[] = "";

typedef struct {
    const uint8_t *table, *roles;
    size_t rows;
    Buffer out;
    size_t fields;
    Py_ssize_t kept, rejected; /* records */
    const char *first_fault;
    FaultPath path; /* to the first fault */
} Repair;

static int role_of(const Repair *repair, unsigned rule)
{
    return rule >= RULE_MESSAGE && rule - RULE_MESSAGE < repair->rows ? repair->roles[rule - RULE_MESSAGE] : ROLE_PART;
}

static void share_gil(void)
{
    PyEval_RestoreThread(PyEval_SaveThread());
}

static void count_field(Repair *repair)
{
    if (++repair->fields % FIELDS_PER_TURN == 0)
        share_gil();
}

/* The records in a field. Whatever cannot be read counts as one. */
static Py_ssize_t count_records(Repair *repair, const WireField *outer, unsigned rule)
{
    count_field(repair);
    int role = role_of(repair, rule);
    if (role == ROLE_PART || role == ROLE_RECORD || outer->type != READ_DELIMITED)
        return role != ROLE_PART;
    const uint8_t *rules = repair->table + (rule - RULE_MESSAGE) * ROW_SIZE;
    Py_ssize_t current = 0, retired = 0;
    for (WireReader group = outer->body; group.at < group.end;) {
        WireField field;
        if (read_field(&group, &field))
            return current + 1;
        Py_ssize_t count = count_records(repair, &field, rule_of(rules, field.number));
        *(field.number == RETIRED_FIELD ? &retired : &current) += count;
    }
    return current ? current : retired; /* a client that fills both lists repeats its records */
}

/* Starts a copy of a length-delimited field. Returns where its contents begin, for close_field, or -1. */
static Py_ssize_t open_copy(Buffer *out, const WireField *field)
{
    uint8_t tag[5];
    size_t lead = (size_t)(put_varint(tag, field->number << 3 | READ_DELIMITED) - tag) - 1;
    return append(out, tag, lead) ? open_field(out, tag[lead]) : -1;
}

/* Appends the text with U+FFFD for each invalid sequence. False with an exception set. */
static bool append_repaired(Buffer *out, WireReader text)
{
    while (text.at < text.end) {
        Py_ssize_t length = Py_MIN(text.end - text.at, TEXT_PER_TURN);
        bool is_last = length == text.end - text.at;
        Py_ssize_t *consumed = is_last ? NULL : &length; /* a piece may end within a character */
        PyObject *piece = PyUnicode_DecodeUTF8Stateful((const char *)text.at, length, "replace", consumed);
        bool appended = piece && append_text(out, piece);
        Py_XDECREF(piece);
        if (!appended)
            return false;
        text.at += length;
        if (!is_last)
            share_gil();
    }
    return true;
}

static const char *copy_scalar(Buffer *out, const WireField *field, unsigned rule)
{
    const char *fault = check_scalar(field, rule);
    if (!fault)
        return append(out, field->start, (size_t)(field->body.end - field->start)) ? NULL : RAISED;
    if (rule != RULE_TEXT || field->type != READ_DELIMITED)
        return fault;
    Py_ssize_t start = open_copy(out, field);
    return start < 0 || !append_repaired(out, field->body) || close_field(out, start) < 0 ? RAISED : NULL;
}

static const char *copy_fields(Repair *repair, WireReader message, size_t row, int depth);

static const char *copy_message(Repair *repair, const WireField *field, unsigned rule, int depth)
{
    const char *fault = check_nested(field, rule, depth, repair->rows);
    if (fault)
        return fault;
    Py_ssize_t start = open_copy(&repair->out, field);
    if (start < 0)
        return RAISED;
    fault = copy_fields(repair, field->body, rule - RULE_MESSAGE, depth + 1);
    return fault ? fault : close_field(&repair->out, start) < 0 ? RAISED : NULL;
}

/* Copies a record or a group, or leaves it out and counts its records. Only RAISED is passed on. */
static const char *copy_or_reject(Repair *repair, const WireField *field, unsigned rule, int depth)
{
    size_t size = repair->out.size;
    Py_ssize_t kept = repair->kept, rejected = repair->rejected;
    const char *fault = copy_message(repair, field, rule, depth);
    if (fault == RAISED)
        return RAISED;
    if (fault) {
        repair->first_fault = repair->first_fault ? repair->first_fault : fault;
        repair->kept = kept;
        repair->rejected = rejected + count_records(repair, field, rule);
    }
    else
        repair->kept += role_of(repair, rule) == ROLE_RECORD;
    /* A group that lost all its records goes too, since backends refuse a metric with no points. */
    if (fault || (repair->kept == kept && repair->rejected > rejected))
        repair->out.size = size;
    return NULL;
}

/* Returns NULL, or the fault that the message as a whole has. The outermost message has depth 1. */
static const char *copy_fields(Repair *repair, WireReader message, size_t row, int depth)
{
    const uint8_t *rules = repair->table + row * ROW_SIZE, *start = message.at;
    size_t children = 0;
    bool has_retired = false;
    while (message.at < message.end) {
        WireField field;
        const char *fault = read_field(&message, &field);
        if (fault)
            return fault;
        count_field(repair);
        unsigned rule = rule_of(rules, field.number);
        bool was_clean = !repair->first_fault;
        if (rule < RULE_MESSAGE)
            fault = copy_scalar(&repair->out, &field, rule);
        else if (field.number == RETIRED_FIELD)
            has_retired = true;
        else if (role_of(repair, rule) == ROLE_PART)
            fault = copy_message(repair, &field, rule, depth);
        else if (children++ && repair->roles[row] == ROLE_METRIC)
            fault = "a metric has a second data field";
        else
            fault = copy_or_reject(repair, &field, rule, depth);
        if (was_clean && (fault || repair->first_fault))
            note_step(&repair->path, (WireReader){start, field.start}, field.number);
        if (fault)
            return fault;
    }
    return has_retired && !children ? "the records are in a retired instrumentation_library field" : NULL;
}

static PyObject *repair_request(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *table, *roles, *result = NULL;
    Py_buffer payload;
    if (!PyArg_ParseTuple(args, "SSy*:repair_request", &table, &roles, &payload))
        return NULL;
    Repair repair = {
        .table = (const uint8_t *)PyBytes_AS_STRING(table),
        .roles = (const uint8_t *)PyBytes_AS_STRING(roles),
        .rows = (size_t)Py_MIN(PyBytes_GET_SIZE(table) / ROW_SIZE, PyBytes_GET_SIZE(roles)),
    };
    buffer_init(&repair.out, PY_SSIZE_T_MAX);
    const char *fault = repair.rows ? copy_fields(&repair, whole(&payload), 0, 1) : "the schema is empty";
    if (!fault) {
        PyObject *first = repair.first_fault ? describe_fault(&repair.path, repair.first_fault) : Py_NewRef(Py_None);
        result = first ? Py_BuildValue("NnN", buffer_finish(&repair.out), repair.rejected, first) : NULL;
    }
    else if (fault != RAISED)
        PyErr_SetString(PyExc_ValueError, fault);
    buffer_free(&repair.out);
    PyBuffer_Release(&payload);
    return result;
}

PyMethodDef repair_functions[] = {
    {"repair_request", repair_request, METH_VARARGS, NULL},
    {0},
};

/* From a parsed JSON document to protobuf, by a plan that batchproc.otlp.from_json makes.
 *
 * A message is an object with slots, and its plan is a list with an entry for each slot.
 * The usual spellings of the usual types are written here. Any other value goes to its field's encoder
 * in Python, which repairs it or describes the error. A value that is beyond repair is written with the wrong
 * wire type, so that repair.c rejects its record as it would in a protobuf request.
 * Only the caller can reach the document, and a plan never changes, so borrowed references are safe. */
#include "proto/wire.h"

#include <structmember.h>

/* The fast paths, as in from_json.py. SMALL is any varint that holds 31 bits. */
enum {
    FAST_TEXT = 1,
    FAST_SPAN_ID,
    FAST_TRACE_ID,
    FAST_DOUBLE,
    FAST_SMALL,
    FAST_VARINT,
    FAST_FIXED32,
    FAST_FIXED64,
};
enum { PLAN_KEY, PLAN_TAG, PLAN_ENCODER, PLAN_STRUCT, PLAN_MEMBERS, PLAN_REPEATED, PLAN_ALTERNATIVE, PLAN_FAST_PATH };

typedef struct {
    Buffer out;
    PyObject *fault; /* a list: the first fault's cause, then the names that lead to it, innermost first */
    bool faulty;
    int most_depth;
} Walk;

static bool is_ascii_text(PyObject *value)
{
    return PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT_ASCII(value);
}

/* An int or a string of digits, from 0 to 2**63 - 1. Anything else gives a negative number. */
static int64_t natural(PyObject *value)
{
    if (PyLong_CheckExact(value)) {
        int overflow;
        return PyLong_AsLongLongAndOverflow(value, &overflow);
    }
    if (!is_ascii_text(value) || PyUnicode_GET_LENGTH(value) < 1 || PyUnicode_GET_LENGTH(value) > 19)
        return -1;
    uint64_t number = 0;
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(value); i++) {
        unsigned digit = (unsigned)PyUnicode_1BYTE_DATA(value)[i] - '0';
        if (digit > 9)
            return -1;
        number = number * 10 + digit;
    }
    return number > INT64_MAX ? -1 : (int64_t)number;
}

static bool is_blank(PyObject *value)
{
    return natural(value) == 0 || PyObject_Not(value) > 0;
}

static bool read_id(PyObject *value, uint8_t *id, Py_ssize_t size)
{
    if (!is_ascii_text(value) || PyUnicode_GET_LENGTH(value) != 2 * size)
        return false;
    for (Py_ssize_t i = 0; i < 2 * size; i++) {
        uint8_t c = PyUnicode_1BYTE_DATA(value)[i];
        if (!Py_ISXDIGIT(c))
            return false;
        id[i / 2] = (uint8_t)(id[i / 2] << 4 | ((c & 15) + 9 * (c >> 6)));
    }
    return true;
}

/* Writes all but the last byte of the field's tag, and returns that byte for a writer of wire.h. -1 on failure. */
static inline int begin_tag(Buffer *out, PyObject *field)
{
    PyObject *tag = PyTuple_GET_ITEM(field, PLAN_TAG);
    size_t lead = (size_t)PyBytes_GET_SIZE(tag) - 1;
    return lead && !append(out, PyBytes_AS_STRING(tag), lead) ? -1 : (uint8_t)PyBytes_AS_STRING(tag)[lead];
}

/* Writes the field with a wire type that it cannot have. Consumes `cause`, whose str describes the fault. */
static int take_fault(Walk *walk, PyObject *field, PyObject *cause)
{
    bool failed = !cause || (!walk->faulty && list_append_new(walk->fault, PyObject_Str(cause)) < 0);
    Py_XDECREF(cause);
    if (failed)
        return -1;
    walk->faulty = true;
    PyObject *tag = PyTuple_GET_ITEM(field, PLAN_TAG);
    static const uint8_t zeros[8];
    size_t start = walk->out.size;
    bool is_fixed32 = (PyBytes_AS_STRING(tag)[0] & 7) == FIXED32(0);
    if (!append(&walk->out, PyBytes_AS_STRING(tag), (size_t)PyBytes_GET_SIZE(tag))
        || !append(&walk->out, zeros, is_fixed32 ? 8 : 4))
        return -1;
    walk->out.data[start] = (uint8_t)((walk->out.data[start] & ~7) | (is_fixed32 ? FIXED64(0) : FIXED32(0)));
    return 0;
}

/* The encoder gives a whole field, or nothing, or raises ValueError. */
static int write_by_encoder(Walk *walk, PyObject *field, PyObject *value)
{
    PyObject *encoded = PyObject_CallOneArg(PyTuple_GET_ITEM(field, PLAN_ENCODER), value);
    if (!encoded && PyErr_ExceptionMatches(PyExc_ValueError)) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
        return take_fault(walk, field, error ? error : Py_NewRef(Py_None));
    }
    char *bytes;
    Py_ssize_t size;
    bool failed = !encoded || PyBytes_AsStringAndSize(encoded, &bytes, &size) < 0
                  || !append(&walk->out, bytes, (size_t)size);
    Py_XDECREF(encoded);
    return failed ? -1 : 0;
}

static int write_scalar(Walk *walk, PyObject *field, PyObject *value)
{
    Buffer *out = &walk->out;
    long fast = PyLong_AsLong(PyTuple_GET_ITEM(field, PLAN_FAST_PATH));
    size_t start = out->size;
    int last = begin_tag(out, field);
    if (last < 0)
        return -1;
    uint8_t tag = (uint8_t)last;
    if (fast == FAST_TEXT && PyUnicode_CheckExact(value))
        return write_text(out, tag, value);
    if (fast == FAST_SPAN_ID || fast == FAST_TRACE_ID) {
        uint8_t id[16] = {0}, size = fast == FAST_SPAN_ID ? 8 : 16;
        if (read_id(value, id, size))
            return write_bytes(out, tag, id, size);
    }
    if (fast == FAST_DOUBLE && PyFloat_CheckExact(value))
        return write_fixed(out, tag, double_bits(PyFloat_AS_DOUBLE(value)), 8);
    int64_t number = fast >= FAST_SMALL ? natural(value) : -1;
    if (number >= 0 && (number <= INT32_MAX || fast == FAST_VARINT || fast == FAST_FIXED64))
        return fast < FAST_FIXED32 ? write_varint(out, tag, (uint64_t)number)
                                     : write_fixed(out, tag, (uint64_t)number, fast == FAST_FIXED32 ? 4 : 8);
    out->size = start;
    return write_by_encoder(walk, field, value);
}

static int write_members(Walk *walk, PyObject *plan, PyObject *message, int depth);

static int write_value(Walk *walk, PyObject *field, PyObject *value, int depth)
{
    PyObject *type = PyTuple_GET_ITEM(field, PLAN_STRUCT);
    if (type == Py_None)
        return write_scalar(walk, field, value);
    if (depth == walk->most_depth)
        return take_fault(walk, field, PyUnicode_FromFormat("messages are nested more than %d deep", depth));
    if ((PyObject *)Py_TYPE(value) != type)
        return write_by_encoder(walk, field, value);
    int tag = begin_tag(&walk->out, field);
    Py_ssize_t start = tag < 0 ? -1 : open_field(&walk->out, (uint8_t)tag);
    if (start < 0 || write_members(walk, PyTuple_GET_ITEM(field, PLAN_MEMBERS), value, depth + 1) < 0)
        return -1;
    return close_field(&walk->out, start);
}

/* Writes a member's value or values. If the first fault is among them, it adds a step to that one's path. */
static inline int write_member(Walk *walk, PyObject *field, PyObject *value, int depth)
{
    PyObject *key = PyTuple_GET_ITEM(field, PLAN_KEY);
    bool repeated = PyTuple_GET_ITEM(field, PLAN_REPEATED) == Py_True, was_faulty = walk->faulty;
    if (!repeated || !PyList_CheckExact(value)) {
        if ((repeated ? take_fault(walk, field, PyUnicode_FromString("expected an array"))
                      : write_value(walk, field, value, depth)) < 0)
            return -1;
        return walk->faulty == was_faulty ? 0 : list_append_new(walk->fault, Py_NewRef(key));
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(value); i++, was_faulty = walk->faulty)
        if (write_value(walk, field, PyList_GET_ITEM(value, i), depth) < 0
            || (walk->faulty != was_faulty
                && list_append_new(walk->fault, PyUnicode_FromFormat("%S[%zd]", key, i)) < 0))
            return -1;
    return 0;
}

static int write_members(Walk *walk, PyObject *plan, PyObject *message, int depth)
{
    const PyMemberDef *slots = Py_TYPE(message)->tp_members;
    PyObject *chosen = NULL;
    for (Py_ssize_t n = 0; n < PyList_GET_SIZE(plan); n++) {
        if (!slots || !slots[n].name || slots[n].type != T_OBJECT_EX) {
            PyErr_SetString(PyExc_TypeError, "the document does not fit its plan");
            return -1;
        }
        PyObject *value = *(PyObject **)((char *)message + slots[n].offset);
        if (!value || value == Py_None)
            continue;
        PyObject *field = PyList_GET_ITEM(plan, n);
        if (PyTuple_GET_ITEM(field, PLAN_ALTERNATIVE) == Py_True) {
            /* Some clients write every type of a value, the unused ones as zero, false or empty. So the
             * first that is none of those counts. It may follow another, since a parser keeps the last. */
            if (chosen && (!is_blank(chosen) || is_blank(value)))
                continue;
            chosen = value;
        }
        if (write_member(walk, field, value, depth) < 0)
            return -1;
    }
    return 0;
}

static PyObject *encode_document(PyObject *Py_UNUSED(module), PyObject *args)
{
    Walk walk;
    PyObject *plan, *document, *request = NULL;
    if (!PyArg_ParseTuple(args, "O!OiO!:encode_document", &PyList_Type, &plan, &document, &walk.most_depth,
                          &PyList_Type, &walk.fault))
        return NULL;
    walk.faulty = false;
    buffer_init(&walk.out, PY_SSIZE_T_MAX);
    if (write_members(&walk, plan, document, 1) == 0)
        request = buffer_finish(&walk.out);
    buffer_free(&walk.out);
    return request;
}

PyMethodDef json_functions[] = {
    {"encode_document", encode_document, METH_VARARGS, NULL},
    {0},
};

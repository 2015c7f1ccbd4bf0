/* From a parsed JSON document to protobuf, by a plan that batchproc.otlp.from_json makes.
 *
 * A message is an object with slots, and its plan is a list with an entry for each slot.
 * The usual spellings of the usual types are written here. Any other value goes to its field's encoder
 * in Python, which also words the errors. Only the caller can reach the document, and a plan never
 * changes, so borrowed references are safe. */
#include "wire.h"

#include <structmember.h>

/* As in from_json.py. SMALL is any varint that holds 31 bits. */
enum {
    QUICK_TEXT = 1,
    QUICK_SPAN_ID,
    QUICK_TRACE_ID,
    QUICK_DOUBLE,
    QUICK_SMALL,
    QUICK_VARINT,
    QUICK_FIXED32,
    QUICK_FIXED64,
};
enum { PLAN_KEY, PLAN_TAG, PLAN_HOW, PLAN_REPEATED, PLAN_ALTERNATIVE, PLAN_QUICK };

typedef struct {
    Buffer out;
    PyObject *path; /* after a fault, the names that lead to it, innermost first */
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

static int write_scalar(Buffer *out, uint8_t tag, long quick, PyObject *encoder, PyObject *value)
{
    if (quick == QUICK_TEXT && PyUnicode_CheckExact(value))
        return write_text(out, tag, value);
    if (quick == QUICK_SPAN_ID || quick == QUICK_TRACE_ID) {
        uint8_t id[16] = {0}, size = quick == QUICK_SPAN_ID ? 8 : 16;
        if (read_id(value, id, size))
            return write_bytes(out, tag, id, size);
    }
    if (quick == QUICK_DOUBLE && PyFloat_CheckExact(value))
        return write_fixed(out, tag, double_bits(PyFloat_AS_DOUBLE(value)), 8);
    int64_t number = quick >= QUICK_SMALL ? natural(value) : -1;
    if (number >= 0 && (number <= INT32_MAX || quick == QUICK_VARINT || quick == QUICK_FIXED64))
        return quick < QUICK_FIXED32 ? write_varint(out, tag, (uint64_t)number)
                                     : write_fixed(out, tag, (uint64_t)number, quick == QUICK_FIXED32 ? 4 : 8);

    PyObject *encoded = PyObject_CallOneArg(encoder, value);
    char *bytes;
    Py_ssize_t size;
    bool failed = !encoded || PyBytes_AsStringAndSize(encoded, &bytes, &size) < 0 || !append(out, &tag, 1) ||
                  !append(out, bytes, (size_t)size);
    Py_XDECREF(encoded);
    return failed ? -1 : 0;
}

static int write_members(Walk *walk, PyObject *plan, PyObject *message, int depth);

static int write_item(Walk *walk, PyObject *field, PyObject *item, int depth)
{
    /* The writers take a tag's last byte. Those of fields past 15 have more. */
    PyObject *tag = PyTuple_GET_ITEM(field, PLAN_TAG), *how = PyTuple_GET_ITEM(field, PLAN_HOW);
    size_t lead = (size_t)PyBytes_GET_SIZE(tag) - 1;
    uint8_t last = (uint8_t)PyBytes_AS_STRING(tag)[lead];
    if (lead && !append(&walk->out, PyBytes_AS_STRING(tag), lead))
        return -1;
    if (!PyList_CheckExact(how))
        return write_scalar(&walk->out, last, PyLong_AsLong(PyTuple_GET_ITEM(field, PLAN_QUICK)), how, item);
    Py_ssize_t start = open_field(&walk->out, last);
    return start < 0 || write_members(walk, how, item, depth + 1) < 0 ? -1 : close_field(&walk->out, start);
}

/* Adds a step to the path of the pending exception. If that fails, the path is only shorter. */
static int fail_at(Walk *walk, PyObject *key, Py_ssize_t index)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *step = index < 0 ? Py_NewRef(key) : PyUnicode_FromFormat("%S[%zd]", key, index);
    if (step)
        PyList_Append(walk->path, step);
    Py_XDECREF(step);
    PyErr_Restore(type, error, traceback);
    return -1;
}

static int mismatch(void)
{
    PyErr_SetString(PyExc_TypeError, "the document does not fit its plan");
    return -1;
}

static int write_members(Walk *walk, PyObject *plan, PyObject *message, int depth)
{
    if (depth > walk->most_depth) {
        PyErr_Format(PyExc_ValueError, "messages are nested more than %d deep", walk->most_depth);
        return -1;
    }
    const PyMemberDef *slots = Py_TYPE(message)->tp_members;
    PyObject *chosen = NULL;
    for (Py_ssize_t n = 0; n < PyList_GET_SIZE(plan); n++) {
        if (!slots || !slots[n].name || slots[n].type != T_OBJECT_EX)
            return mismatch();
        PyObject *value = *(PyObject **)((char *)message + slots[n].offset);
        if (!value || value == Py_None)
            continue;
        PyObject *field = PyList_GET_ITEM(plan, n), *key = PyTuple_GET_ITEM(field, PLAN_KEY);
        if (PyTuple_GET_ITEM(field, PLAN_ALTERNATIVE) == Py_True) {
            if (chosen) {
                PyErr_Format(PyExc_ValueError, "cannot be given together with %S", key);
                return fail_at(walk, chosen, -1);
            }
            chosen = key;
        }
        if (PyTuple_GET_ITEM(field, PLAN_REPEATED) != Py_True) {
            if (write_item(walk, field, value, depth) < 0)
                return fail_at(walk, key, -1);
            continue;
        }
        if (!PyList_CheckExact(value))
            return mismatch();
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(value); i++)
            if (write_item(walk, field, PyList_GET_ITEM(value, i), depth) < 0)
                return fail_at(walk, key, i);
    }
    return 0;
}

static PyObject *encode_document(PyObject *Py_UNUSED(module), PyObject *args)
{
    Walk walk;
    PyObject *plan, *document, *request = NULL;
    if (!PyArg_ParseTuple(args, "O!OiO!:encode_document", &PyList_Type, &plan, &document, &walk.most_depth,
                          &PyList_Type, &walk.path))
        return NULL;
    buffer_init(&walk.out, PY_SSIZE_T_MAX);
    if (write_members(&walk, plan, document, 1) == 0)
        request = buffer_finish(&walk.out);
    buffer_free(&walk.out);
    return request;
}

int json_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"encode_document", encode_document, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

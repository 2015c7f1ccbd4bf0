/* Whose data a serialized export request holds: its resources and, for metrics, its series.
 *
 * The requests have been validated, so a malformed field simply ends the reading of its message. */
#include "proto/reader.h"

enum { REQUEST_ENTRY = 1, ENTRY_RESOURCE = 1, ENTRY_SCOPE = 2, SCOPE_METRIC = 2, METRIC_NAME = 1, DATA_POINT = 1 };

/* By the number of a metric's data field, the number of the attributes field in its points. */
static const uint8_t POINT_ATTRIBUTES[] = {[5] = 7, [7] = 7, [9] = 9, [10] = 1, [11] = 7};

/* The body of the first field with this number. It is empty if there is none. */
static WireReader first_body(WireReader message, uint32_t number)
{
    WireField field;
    return next_numbered(&message, number, &field) ? field.body : (WireReader){message.end, message.end};
}

static PyObject *py_resources(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer payload;
    Py_ssize_t most = PY_SSIZE_T_MAX;
    if (!PyArg_ParseTuple(args, "y*|n:resources", &payload, &most))
        return NULL;
    PyObject *entries = PyList_New(0);
    WireReader request = whole(&payload);
    for (WireField entry; entries && most-- > 0 && next_numbered(&request, REQUEST_ENTRY, &entry);) {
        WireReader resource = first_body(entry.body, ENTRY_RESOURCE);
        Py_ssize_t size = resource.end - resource.at, end = request.at - (const uint8_t *)payload.buf;
        if (list_append_new(entries, Py_BuildValue("y#n", resource.at, size, end)) < 0)
            Py_CLEAR(entries);
    }
    PyBuffer_Release(&payload);
    return entries;
}

/* FNV-1a. A collision only keeps two requests from merging. */
static uint64_t hash_of(WireReader text)
{
    uint64_t hash = 0xCBF29CE484222325u;
    while (text.at < text.end)
        hash = (hash ^ *text.at++) * 0x100000001B3u;
    return hash ^ hash >> 32;
}

static bool add_series(PyObject *hashes, WireReader metric)
{
    uint64_t name = hash_of(first_body(metric, METRIC_NAME));
    for (WireField data; next_delimited(&metric, &data);) {
        uint32_t attributes = data.number < sizeof POINT_ATTRIBUTES ? POINT_ATTRIBUTES[data.number] : 0;
        for (WireField point; attributes && next_numbered(&data.body, DATA_POINT, &point);) {
            uint64_t hash = name; /* a sum, so that the attributes' order does not matter */
            for (WireField attribute; next_numbered(&point.body, attributes, &attribute);)
                hash += hash_of(attribute.body);
            if (list_append_new(hashes, PyLong_FromUnsignedLongLong(hash)) < 0)
                return false;
        }
    }
    return true;
}

static PyObject *py_series(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer payload;
    if (!PyArg_ParseTuple(args, "y*:series", &payload))
        return NULL;
    PyObject *hashes = PyList_New(0);
    WireReader request = whole(&payload);
    for (WireField entry; hashes && next_numbered(&request, REQUEST_ENTRY, &entry);)
        for (WireField scope; hashes && next_numbered(&entry.body, ENTRY_SCOPE, &scope);)
            for (WireField metric; hashes && next_numbered(&scope.body, SCOPE_METRIC, &metric);)
                if (!add_series(hashes, metric.body))
                    Py_CLEAR(hashes);
    PyBuffer_Release(&payload);
    return hashes;
}

PyMethodDef resources_functions[] = {
    {"resources", py_resources, METH_VARARGS, NULL},
    {"series", py_series, METH_VARARGS, NULL},
    {0},
};

#include "accelerator/attributes.h"
#include "encode/scalars.h"

enum { SPARE_PAIRS = 6 }; /* most spans get a few more attributes after their start */

static inline bool is_plain_scalar(PyObject *value, Py_ssize_t max_length)
{
    if (PyUnicode_CheckExact(value))
        return PyUnicode_GET_LENGTH(value) <= max_length;
    return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value);
}

static inline bool is_plain_key(PyObject *key)
{
    return PyUnicode_CheckExact(key) && PyUnicode_GET_LENGTH(key) > 0;
}

/* Older SDKs refuse a sequence of mixed types. */
static PyObject *plain_sequence(PyObject *value, Py_ssize_t max_length)
{
    PyObject *tuple = PyTuple_CheckExact(value) ? Py_NewRef(value) : PyList_CheckExact(value) ? copy_list(value) : NULL;
    if (!tuple)
        PyErr_Clear();
    for (Py_ssize_t i = 0; tuple && i < PyTuple_GET_SIZE(tuple); i++) {
        PyObject *item = PyTuple_GET_ITEM(tuple, i);
        if (!is_plain_scalar(item, max_length) || !Py_IS_TYPE(item, Py_TYPE(PyTuple_GET_ITEM(tuple, 0))))
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *plain_value(PyObject *key, PyObject *value, Py_ssize_t max_length)
{
    if (!is_plain_key(key))
        return NULL;
    return is_plain_scalar(value, max_length) ? Py_NewRef(value) : plain_sequence(value, max_length);
}

static bool reserve(Attributes *attributes, int count)
{
    if (count <= attributes->capacity)
        return true;
    int capacity = Py_MAX(count + SPARE_PAIRS, 2 * attributes->capacity);
    PyObject **items = PyMem_Realloc(attributes->items, 2 * (size_t)capacity * sizeof *items);
    if (items)
        *attributes = (Attributes){items, attributes->count, capacity};
    return items;
}

bool attributes_read(Attributes *attributes, PyObject *given, Py_ssize_t max_count, Py_ssize_t max_length)
{
    if (!given || given == Py_None)
        return true;
    if (!PyDict_CheckExact(given))
        return false;
    bool plain;
    Py_BEGIN_CRITICAL_SECTION(given);
    Py_ssize_t count = PyDict_GET_SIZE(given), position = 0;
    if ((plain = count <= Py_MIN(max_count, MAX_PLAIN_ATTRIBUTES) && reserve(attributes, (int)count)))
        for (PyObject **item = attributes->items; attributes->count < count; attributes->count++, item += 2) {
            PyDict_Next(given, &position, &item[0], &item[1]);
            Py_INCREF(item[0]);
            Py_INCREF(item[1]);
        }
    Py_END_CRITICAL_SECTION();
    for (int i = 0; plain && i < attributes->count; i++) {
        PyObject **item = attributes->items + 2 * i;
        if ((plain = is_plain_key(item[0])) && !is_plain_scalar(item[1], max_length)) {
            Py_SETREF(item[1], plain_sequence(item[1], max_length));
            plain = item[1];
        }
    }
    if (!plain)
        attributes_free(attributes);
    return plain;
}

static inline bool same_key(PyObject *one, PyObject *other)
{
    Py_ssize_t length = PyUnicode_GET_LENGTH(one);
    return one == other
           || (length == PyUnicode_GET_LENGTH(other) && PyUnicode_KIND(one) == PyUnicode_KIND(other)
               && memcmp(PyUnicode_DATA(one), PyUnicode_DATA(other), (size_t)length * PyUnicode_KIND(one)) == 0);
}

static void remove_key(Attributes *attributes, PyObject *key)
{
    PyObject **item = attributes->items, **end = item + 2 * attributes->count;
    while (item < end && !same_key(item[0], key))
        item += 2;
    if (item == end)
        return;
    Py_DECREF(item[0]);
    Py_DECREF(item[1]);
    memmove(item, item + 2, (size_t)(end - item - 2) * sizeof *item);
    attributes->count--;
}

/* A key that is set again moves to the end, as it does in the SDK. */
bool attributes_update(Attributes *attributes, PyObject *const *items, int count, Py_ssize_t max_count)
{
    int most = attributes->count + count;
    if (most > Py_MIN(max_count, MAX_PLAIN_ATTRIBUTES) || !reserve(attributes, most))
        return false;
    for (int i = 0; i < 2 * count; i += 2) {
        remove_key(attributes, items[i]);
        PyObject **item = attributes->items + 2 * attributes->count++;
        item[0] = Py_NewRef(items[i]);
        item[1] = Py_NewRef(items[i + 1]);
    }
    return true;
}

PyObject *attributes_as_dict(Attributes *attributes)
{
    PyObject *dict = PyDict_New();
    for (int i = 0; dict && i < 2 * attributes->count; i += 2)
        if (PyDict_SetItem(dict, attributes->items[i], attributes->items[i + 1]) < 0)
            Py_CLEAR(dict);
    return dict;
}

void attributes_free(Attributes *attributes)
{
    for (int i = 0; i < 2 * attributes->count; i++)
        Py_XDECREF(attributes->items[i]);
    PyMem_Free(attributes->items);
    *attributes = (Attributes){0};
}

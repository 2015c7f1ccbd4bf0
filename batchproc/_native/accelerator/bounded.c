/* Fills an empty BoundedAttributes, such as a new log record's. The method's helper is (snapshot, that class). */
#include "accelerator/attributes.h"
#include "accelerator/method.h"
#include "accelerator/names.h"
#include "sdk/snapshot.h"

/* Negative, perhaps with an exception set, if it is neither None nor a count. */
static Py_ssize_t read_limit(PyObject *bounded, PyObject *name)
{
    PyObject *limit = PyObject_GetAttr(bounded, name);
    Py_ssize_t number = limit == Py_None ? PY_SSIZE_T_MAX : -1;
    if (limit && PyLong_CheckExact(limit))
        number = PyLong_AsSsize_t(limit);
    Py_XDECREF(limit);
    return number;
}

static PyObject *fill(PyObject *dict, Attributes *attributes)
{
    bool empty = PyDict_GET_SIZE(dict) == 0;
    int status = 0;
    for (int i = 0; empty && status == 0 && i < 2 * attributes->count; i += 2)
        status = PyDict_SetItem(dict, attributes->items[i], attributes->items[i + 1]);
    return empty && status == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_items(Call *call)
{
    PyObject *bounded = call->values[0], *given = call->values[1], *helper = call->method->helper;
    if (!PyTuple_Check(helper) || PyTuple_GET_SIZE(helper) != 2 || is_absent(given)
        || !Py_IS_TYPE(PyTuple_GET_ITEM(helper, 0), &SnapshotType)
        || (PyObject *)Py_TYPE(bounded) != PyTuple_GET_ITEM(helper, 1)
        || !snapshot_holds((Snapshot *)PyTuple_GET_ITEM(helper, 0)))
        return NULL;
    Py_ssize_t max_count = read_limit(bounded, NAMED(maxlen));
    Py_ssize_t max_length = max_count < 0 ? -1 : read_limit(bounded, NAMED(max_value_len));
    PyObject *immutable = max_length < 0 ? NULL : PyObject_GetAttr(bounded, NAMED(_immutable));
    PyObject *dict = immutable == Py_False ? PyObject_GetAttr(bounded, NAMED(_dict)) : NULL, *result = NULL;
    PyErr_Clear(); /* the SDK's method meets the same fault, if it is one */
    Attributes attributes = {0};
    if (dict && PyDict_CheckExact(dict) && attributes_read(&attributes, given, max_count, max_length))
        result = fill(dict, &attributes);
    attributes_free(&attributes);
    Py_XDECREF(dict);
    Py_XDECREF(immutable);
    return result;
}

const Body bounded_bodies[] = {{"_set_items", set_items}, {0}};

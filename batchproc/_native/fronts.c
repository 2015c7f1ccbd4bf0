/* What the log and metric fronts need beside the intake. */
#include "ring.h"

static PyObject *queue_object(PyObject *Py_UNUSED(module), PyObject *args)
{
    Ring *ring;
    PyObject *object;
    int wait;
    if (!PyArg_ParseTuple(args, "O!Op", &RingType, &ring, &object, &wait))
        return NULL;
    return PyBool_FromLong(ring_push_object(ring, object, LANE_NORMAL, wait ? 0 : NO_WAIT) != PUSH_WAIT);
}

static PyObject *count_lost(PyObject *Py_UNUSED(module), PyObject *args)
{
    Ring *ring;
    Py_ssize_t unencodable, too_large;
    if (!PyArg_ParseTuple(args, "O!nn", &RingType, &ring, &unencodable, &too_large))
        return NULL;
    while (unencodable-- > 0)
        ring_drop(ring, DROP_UNENCODABLE, 0);
    while (too_large-- > 0)
        ring_drop(ring, DROP_TOO_LARGE, 0);
    Py_RETURN_NONE;
}

static _Thread_local bool in_collector;

/* In Python, this would run pending signal handlers inside the collector, which swallows what they raise. */
static PyObject *note_collection(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    in_collector = count > 0 && PyUnicode_Check(args[0]) && PyUnicode_CompareWithASCIIString(args[0], "start") == 0;
    Py_RETURN_NONE;
}

static PyObject *collecting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(in_collector);
}

int fronts_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"queue_object", queue_object, METH_VARARGS, NULL},
        {"count_lost", count_lost, METH_VARARGS, NULL},
        {"note_collection", METHOD(note_collection), METH_FASTCALL, NULL},
        {"collecting", collecting, METH_NOARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

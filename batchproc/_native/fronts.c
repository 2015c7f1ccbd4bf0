/* What the log and metric fronts need beside the intake. */
#include "ring.h"

static PyObject *queue_object(PyObject *Py_UNUSED(module), PyObject *args)
{
    Ring *ring;
    PyObject *object;
    Py_ssize_t size;
    int wait;
    if (!PyArg_ParseTuple(args, "O!Onp", &RingType, &ring, &object, &size, &wait))
        return NULL;
    size = Py_MAX(0, Py_MIN(size, INT32_MAX));
    Push result = ring_push_object(ring, object, (size_t)size, LANE_NORMAL, wait ? 0 : NO_WAIT);
    return result == PUSH_FAILED ? NULL : PyBool_FromLong(result == PUSH_DONE);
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

/* Whether this thread is inside the garbage collector, for sdk/log_recursion.py. */
#include "native.h"

static _Thread_local bool in_collector;

/* A Python callback would run pending signal handlers inside the collector, which swallows what they raise. */
static PyObject *note_collection(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    in_collector = count > 0 && PyUnicode_Check(args[0]) && PyUnicode_CompareWithASCIIString(args[0], "start") == 0;
    Py_RETURN_NONE;
}

static PyObject *collecting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(in_collector);
}

PyMethodDef gc_functions[] = {
    {"note_collection", METHOD(note_collection), METH_FASTCALL, NULL},
    {"collecting", collecting, METH_NOARGS, NULL},
    {0},
};

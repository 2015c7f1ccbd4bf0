/* The steps of internals/chains.py that every record takes when another processor follows ours.
 *
 * Deferred commits are found in two places that chains.py owns: `by_record`, a dict keyed by the record's id, and
 * `current`, a context variable. */
#include "sdk/deferred.h"

#include <structmember.h>

struct DeferredCommit {
    PyObject_HEAD
    PyObject *by_record, *chain, *record, *key;
    /* The deferred commit's critical section guards these two. */
    PyObject *waiting; /* a list of (queue, record) */
    bool ended;
};

int deferred_add(DeferredCommit *deferred, PyObject *queue, PyObject *record)
{
    PyObject *entry = PyTuple_Pack(2, queue, record);
    if (!entry)
        return -1;
    bool ended;
    int status = 0;
    Py_BEGIN_CRITICAL_SECTION(deferred);
    if (!(ended = deferred->ended))
        status = PyList_Append(deferred->waiting, entry);
    Py_END_CRITICAL_SECTION();
    Py_DECREF(entry);
    return status < 0 ? -1 : !ended;
}

/* Calls `queue(record)` when the deferred commit ends, or now if it has. -1 with an exception set. */
static int deferred_then(DeferredCommit *deferred, PyObject *queue, PyObject *record)
{
    int added = deferred_add(deferred, queue, record);
    if (added)
        return added < 0 ? -1 : 0;
    return discard_result(PyObject_CallOneArg(queue, record));
}

/* Removes and returns the list of waiting commits. NULL with an exception set. */
static PyObject *take(DeferredCommit *deferred, bool ending)
{
    PyObject *waiting, *empty = PyList_New(0);
    if (!empty)
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(deferred);
    waiting = deferred->waiting;
    deferred->waiting = empty;
    deferred->ended |= ending;
    Py_END_CRITICAL_SECTION();
    return waiting;
}

/* A chain that runs inside another leaves its records to the `outer` one. -1 with an exception set. */
static int end(DeferredCommit *deferred, DeferredCommit *outer)
{
    PyObject *waiting = take(deferred, true);
    if (!waiting)
        return -1;
    PyObject *known = dict_get(deferred->by_record, deferred->key);
    if (known == (PyObject *)deferred && PyDict_DelItem(deferred->by_record, deferred->key) < 0)
        PyErr_Clear(); /* another thread has ended it too */
    Py_XDECREF(known);
    int status = PyErr_Occurred() ? -1 : 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(waiting); i++) {
        PyObject *entry = PyList_GET_ITEM(waiting, i);
        PyObject *queue = PyTuple_GET_ITEM(entry, 0), *record = PyTuple_GET_ITEM(entry, 1);
        if (status == 0)
            status = deferred_then(outer ? outer : deferred, queue, record);
        else if (!outer && PyCFunction_Check(queue)) { /* Intake.commit, which must still count its record */
            PyObject *type, *value, *traceback;
            PyErr_Fetch(&type, &value, &traceback);
            Py_XDECREF(PyObject_CallFunctionObjArgs(queue, record, Py_True, NULL));
            PyErr_Restore(type, value, traceback);
        }
    }
    Py_DECREF(waiting);
    return status;
}

static DeferredCommit *deferred_new(PyObject *by_record, PyObject *chain, PyObject *record)
{
    DeferredCommit *deferred = (DeferredCommit *)DeferredCommitType.tp_alloc(&DeferredCommitType, 0);
    if (!deferred)
        return NULL;
    deferred->by_record = Py_NewRef(by_record);
    deferred->chain = Py_NewRef(chain);
    deferred->record = Py_NewRef(record);
    if (!(deferred->key = PyLong_FromVoidPtr(record)) || !(deferred->waiting = PyList_New(0)))
        Py_CLEAR(deferred);
    return deferred;
}

/* A new reference to the unfinished deferred commit that a record is in, or to None. NULL with an exception set. */
static PyObject *find(PyObject *by_record, PyObject *current, PyObject *key)
{
    PyObject *found = dict_get(by_record, key);
    if (!found && (PyErr_Occurred() || PyContextVar_Get(current, Py_None, &found) < 0))
        return NULL;
    bool ended = true;
    if (Py_IS_TYPE(found, &DeferredCommitType)) {
        Py_BEGIN_CRITICAL_SECTION(found);
        ended = ((DeferredCommit *)found)->ended;
        Py_END_CRITICAL_SECTION();
    }
    if (ended)
        Py_SETREF(found, Py_NewRef(Py_None));
    return found;
}

static PyObject *find_deferred(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || !PyDict_CheckExact(args[0]))
        return PyErr_Format(PyExc_TypeError, "expected a dict, a context variable and a record");
    PyObject *key = PyLong_FromVoidPtr(args[2]), *found = key ? find(args[0], args[1], key) : NULL;
    Py_XDECREF(key);
    return found;
}

static PyObject *run_deferred(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 6 || !PyDict_CheckExact(args[0]) || !PyTuple_Check(args[4]) || !PyDict_Check(args[5]))
        return PyErr_Format(PyExc_TypeError, "expected a dict, a context variable, a chain and a call");
    PyObject *current = args[1], *method = args[3], *positional = args[4], *keywords = args[5];
    PyObject *record = Py_None, *result = NULL;
    if (PyTuple_GET_SIZE(positional))
        record = PyTuple_GET_ITEM(positional, 0);
    else
        PyDict_Next(keywords, &(Py_ssize_t){0}, NULL, &record);
    DeferredCommit *deferred = deferred_new(args[0], args[2], record);
    PyObject *outer = deferred ? find(args[0], current, deferred->key) : NULL;
    if (outer) {
        PyObject *token = NULL;
        if (PyDict_SetDefault(args[0], deferred->key, (PyObject *)deferred) &&
            (token = PyContextVar_Set(current, (PyObject *)deferred)))
            result = PyObject_Call(method, positional, keywords);
        /* The record is committed even if a later processor has raised. */
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        if (token && PyContextVar_Reset(current, token) < 0)
            PyErr_Clear(); /* the deferred commit stays current, but has ended */
        if (end(deferred, outer == Py_None ? NULL : (DeferredCommit *)outer) == 0)
            PyErr_Restore(type, value, traceback);
        else {
            Py_CLEAR(result);
            Py_XDECREF(type);
            Py_XDECREF(value);
            Py_XDECREF(traceback);
        }
        Py_XDECREF(token);
    }
    Py_XDECREF(outer);
    Py_XDECREF(deferred);
    return result;
}

static PyObject *Deferred_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *by_record, *chain, *record;
    if (!PyArg_ParseTuple(args, "O!OO", &PyDict_Type, &by_record, &chain, &record))
        return NULL;
    return (PyObject *)deferred_new(by_record, chain, record);
}

static PyObject *Deferred_then(DeferredCommit *deferred, PyObject *args)
{
    PyObject *queue, *record;
    if (!PyArg_ParseTuple(args, "OO", &queue, &record) || deferred_then(deferred, queue, record) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *Deferred_take(DeferredCommit *deferred, PyObject *Py_UNUSED(ignored))
{
    return take(deferred, false);
}

static PyObject *Deferred_end(DeferredCommit *deferred, PyObject *Py_UNUSED(ignored))
{
    return end(deferred, NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

/* It has no tp_clear: any cycle through it also passes through the dict, the list or a Python object. */
static int Deferred_traverse(DeferredCommit *deferred, visitproc visit, void *arg)
{
    Py_VISIT(deferred->by_record);
    Py_VISIT(deferred->chain);
    Py_VISIT(deferred->record);
    Py_VISIT(deferred->key);
    Py_VISIT(deferred->waiting);
    return 0;
}

PyTypeObject DeferredCommitType = {
    TYPE_HEAD(DeferredCommit, Py_TPFLAGS_HAVE_GC),
    .tp_new = Deferred_new,
    .tp_dealloc = dealloc_by_traversal,
    .tp_traverse = (traverseproc)Deferred_traverse,
    .tp_members = (PyMemberDef[]){{"chain", T_OBJECT_EX, offsetof(DeferredCommit, chain), READONLY, NULL}, {0}},
    .tp_methods = (PyMethodDef[]){
        {"then", METHOD(Deferred_then), METH_VARARGS, NULL},
        {"take", METHOD(Deferred_take), METH_NOARGS, NULL},
        {"end", METHOD(Deferred_end), METH_NOARGS, NULL},
        {0},
    },
};

PyMethodDef deferred_functions[] = {
    {"find_deferred", METHOD(find_deferred), METH_FASTCALL, NULL},
    {"run_deferred", METHOD(run_deferred), METH_FASTCALL, NULL},
    {0},
};

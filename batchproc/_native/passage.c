/* The steps of sdk/chain.py that every record takes when another processor follows ours.
 *
 * Passages are found in two places that chain.py owns: `by_record`, a dict keyed by the record's id, and
 * `current`, a context variable. */
#include "passage.h"
#include "intake.h"

#include <structmember.h>

struct Passage {
    PyObject_HEAD
    PyObject *by_record, *chain, *record, *key;
    /* The passage's critical section guards these two. */
    PyObject *waiting; /* a list of (queue, record) */
    bool over;
};

/* A new reference to the dict's value. NULL if there is none, or with an exception set. */
static PyObject *look_up(PyObject *by_record, PyObject *key)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *value;
    PyDict_GetItemRef(by_record, key, &value);
    return value;
#else
    return Py_XNewRef(PyDict_GetItemWithError(by_record, key));
#endif
}

int passage_add(Passage *passage, PyObject *queue, PyObject *record)
{
    PyObject *entry = PyTuple_Pack(2, queue, record);
    if (!entry)
        return -1;
    bool over;
    int status = 0;
    Py_BEGIN_CRITICAL_SECTION(passage);
    if (!(over = passage->over))
        status = PyList_Append(passage->waiting, entry);
    Py_END_CRITICAL_SECTION();
    Py_DECREF(entry);
    return status < 0 ? -1 : !over;
}

/* Calls `queue(record)` when the passage ends, or now if it has. -1 with an exception set. */
static int passage_then(Passage *passage, PyObject *queue, PyObject *record)
{
    int added = passage_add(passage, queue, record);
    if (added)
        return added < 0 ? -1 : 0;
    PyObject *result = PyObject_CallOneArg(queue, record);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Gives the caller all that waits, and leaves nothing. NULL with an exception set. */
static PyObject *take(Passage *passage, bool ending)
{
    PyObject *waiting, *empty = PyList_New(0);
    if (!empty)
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(passage);
    waiting = passage->waiting;
    passage->waiting = empty;
    passage->over |= ending;
    Py_END_CRITICAL_SECTION();
    return waiting;
}

/* A chain that runs inside another leaves its records to the `outer` one. -1 with an exception set. */
static int end(Passage *passage, Passage *outer)
{
    PyObject *waiting = take(passage, true);
    if (!waiting)
        return -1;
    PyObject *known = look_up(passage->by_record, passage->key);
    if (known == (PyObject *)passage && PyDict_DelItem(passage->by_record, passage->key) < 0)
        PyErr_Clear(); /* another thread has ended it too */
    Py_XDECREF(known);
    int status = PyErr_Occurred() ? -1 : 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(waiting); i++) {
        PyObject *entry = PyList_GET_ITEM(waiting, i);
        PyObject *queue = PyTuple_GET_ITEM(entry, 0), *record = PyTuple_GET_ITEM(entry, 1);
        if (status == 0)
            status = passage_then(outer ? outer : passage, queue, record);
        else if (!outer)
            intake_salvage(queue, record);
    }
    Py_DECREF(waiting);
    return status;
}

static Passage *passage_new(PyObject *by_record, PyObject *chain, PyObject *record)
{
    PyObject *key = PyLong_FromVoidPtr(record), *waiting = key ? PyList_New(0) : NULL;
    Passage *passage = waiting ? (Passage *)PassageType.tp_alloc(&PassageType, 0) : NULL;
    if (!passage) {
        Py_XDECREF(key);
        Py_XDECREF(waiting);
        return NULL;
    }
    passage->by_record = Py_NewRef(by_record);
    passage->chain = Py_NewRef(chain);
    passage->record = Py_NewRef(record);
    passage->key = key;
    passage->waiting = waiting;
    return passage;
}

/* A new reference to the unfinished passage that a record is in, or to None. NULL with an exception set. */
static PyObject *find(PyObject *by_record, PyObject *current, PyObject *key)
{
    PyObject *found = look_up(by_record, key);
    if (!found && (PyErr_Occurred() || PyContextVar_Get(current, Py_None, &found) < 0))
        return NULL;
    bool over = true;
    if (Py_IS_TYPE(found, &PassageType)) {
        Py_BEGIN_CRITICAL_SECTION(found);
        over = ((Passage *)found)->over;
        Py_END_CRITICAL_SECTION();
    }
    if (over)
        Py_SETREF(found, Py_NewRef(Py_None));
    return found;
}

static PyObject *find_passage(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || !PyDict_CheckExact(args[0]))
        return PyErr_Format(PyExc_TypeError, "expected a dict, a context variable and a record");
    PyObject *key = PyLong_FromVoidPtr(args[2]), *found = key ? find(args[0], args[1], key) : NULL;
    Py_XDECREF(key);
    return found;
}

static PyObject *run_passage(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 6 || !PyDict_CheckExact(args[0]) || !PyTuple_Check(args[4]) || !PyDict_Check(args[5]))
        return PyErr_Format(PyExc_TypeError, "expected a dict, a context variable, a chain and a call");
    PyObject *current = args[1], *method = args[3], *positional = args[4], *keywords = args[5];
    PyObject *record = Py_None, *result = NULL;
    if (PyTuple_GET_SIZE(positional))
        record = PyTuple_GET_ITEM(positional, 0);
    else
        PyDict_Next(keywords, &(Py_ssize_t){0}, NULL, &record);
    Passage *passage = passage_new(args[0], args[2], record);
    PyObject *outer = passage ? find(args[0], current, passage->key) : NULL;
    if (outer) {
        PyObject *token = NULL;
        if (PyDict_SetDefault(args[0], passage->key, (PyObject *)passage) &&
            (token = PyContextVar_Set(current, (PyObject *)passage)))
            result = PyObject_Call(method, positional, keywords);
        /* A later processor that raises does not cost the record. */
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        if (token && PyContextVar_Reset(current, token) < 0)
            PyErr_Clear(); /* the passage stays current, but is over */
        if (end(passage, outer == Py_None ? NULL : (Passage *)outer) == 0)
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
    Py_XDECREF(passage);
    return result;
}

static PyObject *Passage_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *by_record, *chain, *record;
    if (!PyArg_ParseTuple(args, "O!OO", &PyDict_Type, &by_record, &chain, &record))
        return NULL;
    return (PyObject *)passage_new(by_record, chain, record);
}

static PyObject *Passage_then(Passage *passage, PyObject *args)
{
    PyObject *queue, *record;
    if (!PyArg_ParseTuple(args, "OO", &queue, &record) || passage_then(passage, queue, record) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *Passage_take(Passage *passage, PyObject *Py_UNUSED(ignored))
{
    return take(passage, false);
}

static PyObject *Passage_end(Passage *passage, PyObject *Py_UNUSED(ignored))
{
    return end(passage, NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

/* It has no tp_clear: any cycle through it also passes through the dict, the list or a Python object. */
static int Passage_traverse(Passage *passage, visitproc visit, void *arg)
{
    Py_VISIT(passage->by_record);
    Py_VISIT(passage->chain);
    Py_VISIT(passage->record);
    Py_VISIT(passage->waiting);
    return 0;
}

static void Passage_dealloc(Passage *passage)
{
    PyObject_GC_UnTrack(passage);
    Py_DECREF(passage->by_record);
    Py_DECREF(passage->chain);
    Py_DECREF(passage->record);
    Py_DECREF(passage->key);
    Py_DECREF(passage->waiting);
    Py_TYPE(passage)->tp_free(passage);
}

PyTypeObject PassageType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "batchproc._native.Passage",
    .tp_basicsize = sizeof(Passage),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = Passage_new,
    .tp_dealloc = (destructor)Passage_dealloc,
    .tp_traverse = (traverseproc)Passage_traverse,
    .tp_members = (PyMemberDef[]){{"chain", T_OBJECT_EX, offsetof(Passage, chain), READONLY, NULL}, {0}},
    .tp_methods = (PyMethodDef[]){
        {"then", METHOD(Passage_then), METH_VARARGS, NULL},
        {"take", METHOD(Passage_take), METH_NOARGS, NULL},
        {"end", METHOD(Passage_end), METH_NOARGS, NULL},
        {0},
    },
};

int passage_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"find_passage", METHOD(find_passage), METH_FASTCALL, NULL},
        {"run_passage", METHOD(run_passage), METH_FASTCALL, NULL},
        {0},
    };
    return PyModule_AddType(module, &PassageType) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}

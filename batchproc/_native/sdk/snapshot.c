/* __init__.pyi describes the triples. Those in watched dicts are compared only after one of the dicts has changed. */
#include "sdk/snapshot.h"

enum { NAMESPACE, NAME, VALUE, TRIPLE };

#if defined(Py_GIL_DISABLED) && !defined(__STDC_NO_ATOMICS__)
typedef _Atomic uint64_t Version;
#else
typedef volatile uint64_t Version;
#endif

struct Snapshot {
    PyObject_HEAD
    PyObject *triples;
    PyObject *dicts;     /* a list of the distinct dicts whose every change `version_of` sees */
    PyObject *unwatched; /* a list of the other triples, flat */
    Version verified;    /* `version_of` when the triples last held. Any thread may set it. */
};

#if PY_VERSION_HEX < 0x030C0000

static bool watch(PyObject *Py_UNUSED(dict))
{
    return true;
}

/* A dict's version only ever grows, so the sum changes whenever one does. */
static uint64_t version_of(Snapshot *snapshot)
{
    uint64_t sum = 1;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(snapshot->dicts); i++)
        sum += ((PyDictObject *)PyList_GET_ITEM(snapshot->dicts, i))->ma_version_tag;
    return sum;
}

void snapshot_init(void)
{
}

#else

static int watcher = -1;
static Version changes = 1; /* to any watched dict */

static int note_change(PyDict_WatchEvent event, PyObject *Py_UNUSED(dict), PyObject *Py_UNUSED(key),
                       PyObject *Py_UNUSED(value))
{
    changes += event != PyDict_EVENT_DEALLOCATED;
    return 0;
}

/* Python 3.13 tells no watcher when an attribute is set in a split table, whose values are in the object. A key that is
 * not text makes the table a combined one for good. Adding and removing it runs no Python code, so nothing sees it. */
static bool reports_changes(PyObject *dict)
{
    if (PY_MINOR_VERSION != 13 || !((PyDictObject *)dict)->ma_values)
        return true;
    if (PyDict_SetItem(dict, Py_None, Py_None) < 0 || PyDict_DelItem(dict, Py_None) < 0)
        PyErr_Clear();
    return !((PyDictObject *)dict)->ma_values;
}

static bool watch(PyObject *dict)
{
    bool watched = false;
    Py_BEGIN_CRITICAL_SECTION(dict);
    if (watcher >= 0 && PyInterpreterState_Get() == PyInterpreterState_Main() && reports_changes(dict))
        watched = PyDict_Watch(watcher, dict) == 0;
    Py_END_CRITICAL_SECTION();
    return watched;
}

static uint64_t version_of(Snapshot *Py_UNUSED(snapshot))
{
    return changes;
}

/* An interpreter has only a few watchers. Without one, the triples are compared every time. */
void snapshot_init(void)
{
    if (PyInterpreterState_Get() == PyInterpreterState_Main() && (watcher = PyDict_AddWatcher(note_change)) < 0)
        PyErr_Clear();
}

#endif

/* A watcher is told of a change before it is made, under the dict's lock. So the comparison takes that lock too. */
static bool triple_holds(PyObject **triple)
{
    PyObject *namespace = triple[NAMESPACE];
    if (!PyDict_Check(namespace) && PyType_Check(triple[VALUE]))
        return (PyObject *)Py_TYPE(namespace) == triple[VALUE];
    if (!PyDict_Check(namespace))
        return Py_TYPE(namespace)->tp_version_tag == PyLong_AsUnsignedLongMask(triple[VALUE]);
    bool same;
    Py_BEGIN_CRITICAL_SECTION(namespace);
    if (triple[NAME] == Py_None)
        same = (size_t)PyDict_Size(namespace) == PyLong_AsUnsignedLongMask(triple[VALUE]);
    else {
        PyObject *found = PyDict_GetItem(namespace, triple[NAME]);
        same = (found ? found : namespace) == triple[VALUE];
    }
    Py_END_CRITICAL_SECTION();
    return same;
}

static bool all_hold(PyObject *triples)
{
    for (Py_ssize_t i = 0; i + TRIPLE <= PySequence_Fast_GET_SIZE(triples); i += TRIPLE)
        if (!triple_holds(PySequence_Fast_ITEMS(triples) + i))
            return false;
    return true;
}

bool snapshot_holds(Snapshot *snapshot)
{
    uint64_t version = version_of(snapshot);
    if (version == snapshot->verified)
        return all_hold(snapshot->unwatched);
    if (!all_hold(snapshot->triples))
        return false;
    snapshot->verified = version;
    return true;
}

static PyObject *Snapshot_holds(Snapshot *snapshot, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(snapshot_holds(snapshot));
}

PyObject *reduce_to_none(PyObject *Py_UNUSED(object), PyObject *Py_UNUSED(ignored))
{
    return Py_BuildValue("O()", Py_TYPE(Py_None));
}

/* -1 with an exception set. */
static int file_triple(Snapshot *snapshot, PyObject **triple)
{
    bool is_dict = PyDict_Check(triple[NAMESPACE]);
    if (!(is_dict ? triple[NAME] != Py_None : PyType_Check(triple[VALUE])) && !PyLong_Check(triple[VALUE])) {
        PyErr_SetString(PyExc_TypeError, "a size or version must be an int");
        return -1;
    }
    for (Py_ssize_t i = PyList_GET_SIZE(snapshot->dicts); i-- > 0;)
        if (PyList_GET_ITEM(snapshot->dicts, i) == triple[NAMESPACE])
            return 0;
    if (is_dict && watch(triple[NAMESPACE]))
        return PyList_Append(snapshot->dicts, triple[NAMESPACE]);
    for (int i = 0; i < TRIPLE; i++)
        if (PyList_Append(snapshot->unwatched, triple[i]) < 0)
            return -1;
    return 0;
}

static PyObject *Snapshot_new(PyTypeObject *type, PyObject *triples, PyObject *Py_UNUSED(kwargs))
{
    Snapshot *snapshot = (Snapshot *)type->tp_alloc(type, 0);
    if (!snapshot)
        return NULL;
    snapshot->triples = Py_NewRef(triples);
    int status = (snapshot->dicts = PyList_New(0)) && (snapshot->unwatched = PyList_New(0)) ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && i + TRIPLE <= PyTuple_GET_SIZE(triples); i += TRIPLE)
        status = file_triple(snapshot, &PyTuple_GET_ITEM(triples, i));
    if (status < 0)
        Py_CLEAR(snapshot);
    return (PyObject *)snapshot;
}

/* It has no tp_clear: any cycle through it also passes through a dict. */
static int Snapshot_traverse(Snapshot *snapshot, visitproc visit, void *arg)
{
    Py_VISIT(snapshot->triples);
    Py_VISIT(snapshot->dicts);
    Py_VISIT(snapshot->unwatched);
    return 0;
}

PyTypeObject SnapshotType = {
    TYPE_HEAD(Snapshot, Py_TPFLAGS_HAVE_GC),
    .tp_new = Snapshot_new,
    .tp_dealloc = dealloc_by_traversal,
    .tp_traverse = (traverseproc)Snapshot_traverse,
    .tp_methods = (PyMethodDef[]){{"holds", METHOD(Snapshot_holds), METH_NOARGS, NULL}, REDUCE_TO_NONE, {0}},
};

/* Front, the base of the span and log processors. It has one Intake for each process that it is used in, and
 * a second for the records that end while its adopted exporter is patched. */
#include "intake.h"
#include "threads.h"

typedef struct {
    PyObject_HEAD
    /* The front's critical section guards these. */
    Intake *intakes[2]; /* indexed by `patched` */
    bool patched;
    PyObject *snapshot; /* what `patched` was decided on, or NULL if no exporter is adopted */
} Front;

/* A snapshot is a flat tuple of these triples. */
enum { NAMESPACE, NAME, VALUE, TRIPLE };

/* A triple with no name stands for a class's version or a dict's size. Version 0 means that Python has none. */
static bool snapshot_holds(PyObject *snapshot)
{
    for (Py_ssize_t i = 0; i + TRIPLE <= PyTuple_GET_SIZE(snapshot); i += TRIPLE) {
        PyObject **triple = &PyTuple_GET_ITEM(snapshot, i);
        bool same;
        if (triple[NAME] != Py_None)
            same = PyDict_GetItem(triple[NAMESPACE], triple[NAME]) == triple[VALUE];
        else {
            size_t mark = PyType_Check(triple[NAMESPACE]) ? ((PyTypeObject *)triple[NAMESPACE])->tp_version_tag
                                                          : (size_t)PyDict_Size(triple[NAMESPACE]);
            same = mark && mark == PyLong_AsUnsignedLongMask(triple[VALUE]);
        }
        if (!same)
            return false;
    }
    return true;
}

static PyObject *class_version(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *type;
    PyObject *name;
    if (!PyArg_ParseTuple(args, "O!U", &PyType_Type, &type, &name))
        return NULL;
    _PyType_Lookup(type, name); /* which assigns a version to a class that has none */
    return PyLong_FromUnsignedLong(type->tp_version_tag);
}

static PyObject *Front_set_patched(Front *front, PyObject *args)
{
    PyObject *snapshot, *previous;
    int patched;
    if (!PyArg_ParseTuple(args, "pO!", &patched, &PyTuple_Type, &snapshot))
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(front);
    previous = front->snapshot;
    front->snapshot = Py_NewRef(snapshot);
    front->patched = patched;
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(previous);
    Py_RETURN_NONE;
}

/* A new reference to this process's intake, which the processor opens on first use. */
static Intake *intake_of(Front *front, PyObject *record)
{
    PyObject *snapshot;
    int patched;
    Py_BEGIN_CRITICAL_SECTION(front);
    snapshot = Py_XNewRef(front->snapshot);
    patched = front->patched;
    Py_END_CRITICAL_SECTION();
    bool changed = snapshot && !snapshot_holds(snapshot);
    Py_XDECREF(snapshot);
    if (changed) {
        PyObject *answer = PyObject_CallMethod((PyObject *)front, "_check_patches", NULL);
        if (!answer)
            return NULL;
        patched = answer == Py_True;
        Py_DECREF(answer);
    }
    Intake *intake;
    Py_BEGIN_CRITICAL_SECTION(front);
    intake = (Intake *)Py_XNewRef((PyObject *)front->intakes[patched]);
    Py_END_CRITICAL_SECTION();
    if (intake && intake_is_current(intake))
        return intake;
    Py_XDECREF(intake);
    PyObject *opened = PyObject_CallMethod((PyObject *)front, "_open_intake", "Oi", record, patched);
    if (!opened || !Py_IS_TYPE(opened, &IntakeType)) {
        Py_XDECREF(opened);
        return NULL;
    }
    Py_BEGIN_CRITICAL_SECTION(front);
    intake = front->intakes[patched];
    front->intakes[patched] = (Intake *)Py_NewRef(opened);
    Py_END_CRITICAL_SECTION();
    /* A parent's intake is never freed: its sockets and files would be closed with it. */
    if (intake && intake_is_current(intake))
        Py_DECREF(intake);
    return (Intake *)opened;
}

static PyObject *Front_accept(Front *front, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (count + (names ? PyTuple_GET_SIZE(names) : 0) != 1)
        return PyErr_Format(PyExc_TypeError, "a processor takes exactly one record");
    Intake *intake = intake_of(front, args[0]);
    int status = intake ? intake_accept(intake, args[0]) : PyErr_Occurred() ? report_fault((PyObject *)front) : 0;
    Py_XDECREF(intake);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

/* What is logged on one of our own threads may be an echo of exporting. */
static PyObject *Front_emit(Front *front, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (on_own_thread()) {
        PyObject *echo = PyObject_CallMethod((PyObject *)front, "_is_echo", NULL);
        bool ignore = echo == Py_True;
        Py_XDECREF(echo);
        if (!echo || ignore)
            return echo ? Py_NewRef(Py_None) : NULL;
    }
    return Front_accept(front, args, count, names);
}

static int Front_traverse(Front *front, visitproc visit, void *arg)
{
    for (size_t i = 0; i < Py_ARRAY_LENGTH(front->intakes); i++)
        if (front->intakes[i] && intake_is_current(front->intakes[i]))
            Py_VISIT(front->intakes[i]);
    Py_VISIT(front->snapshot);
    return 0;
}

static int Front_clear(Front *front)
{
    for (size_t i = 0; i < Py_ARRAY_LENGTH(front->intakes); i++)
        if (front->intakes[i] && intake_is_current(front->intakes[i]))
            Py_CLEAR(front->intakes[i]);
    Py_CLEAR(front->snapshot);
    return 0;
}

static void Front_dealloc(Front *front)
{
    PyObject_GC_UnTrack(front);
    Front_clear(front);
    Py_TYPE(front)->tp_free(front);
}

static PyTypeObject FrontType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "batchproc._native.Front",
    .tp_basicsize = sizeof(Front),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)Front_dealloc,
    .tp_traverse = (traverseproc)Front_traverse,
    .tp_clear = (inquiry)Front_clear,
    .tp_methods = (PyMethodDef[]){
        {"_on_end", METHOD(Front_accept), METH_FASTCALL | METH_KEYWORDS,
         "_on_end($self, /, span)\n--\n\nQueue a sampled span. Never raises, and waits only with overflow=\"block\"."},
        {"_on_emit", METHOD(Front_emit), METH_FASTCALL | METH_KEYWORDS,
         "_on_emit($self, /, log_record)\n--\n\nQueue a log record. Never raises, and waits only with overflow=\"block\"."},
        {"_set_patched", METHOD(Front_set_patched), METH_VARARGS, NULL},
        {0},
    },
};

int processor_init(PyObject *module)
{
    static PyMethodDef functions[] = {{"class_version", class_version, METH_VARARGS, NULL}, {0}};
    return PyModule_AddType(module, &FrontType) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}

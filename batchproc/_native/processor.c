/* Front, the base of the span and log processors. It has one Intake for each process that it is used in, and
 * a second for the records that end while the `export` of its adopted exporter is patched. */
#include "intake.h"
#include "threads.h"

typedef struct {
    PyObject_HEAD
    Intake *intakes[2]; /* indexed by export_is_patched, and guarded by the front's critical section */
    /* The adopted exporter, its __dict__ and its class's `export`, or NULL. Set once, by the constructor. */
    PyObject *exporter, *attributes, *export;
} Front;

static PyObject *export_name;

static bool export_is_patched(Front *front)
{
    if (!front->exporter)
        return false;
    if (_PyType_Lookup(Py_TYPE(front->exporter), export_name) != front->export)
        return true;
    if (PyDict_Contains(front->attributes, export_name) == 0)
        return false;
    /* Undoing a patch can leave the original behind as a bound method. */
    PyObject *method = PyErr_Occurred() ? NULL : PyObject_GetAttr(front->exporter, export_name);
    if (!method)
        PyErr_Clear();
    bool original = method && PyMethod_Check(method) && PyMethod_GET_FUNCTION(method) == front->export
                    && PyMethod_GET_SELF(method) == front->exporter;
    Py_XDECREF(method);
    return !original;
}

static PyObject *Front_watch_export(Front *front, PyObject *exporter)
{
    if (front->exporter) /* another thread may be reading the fields */
        Py_RETURN_NONE;
    if (!(front->attributes = PyObject_GenericGetDict(exporter, NULL)))
        return NULL;
    front->export = Py_XNewRef(_PyType_Lookup(Py_TYPE(exporter), export_name));
    front->exporter = Py_NewRef(exporter);
    Py_RETURN_NONE;
}

/* A new reference to this process's intake, which the processor opens on first use. */
static Intake *intake_of(Front *front, PyObject *record)
{
    int patched = export_is_patched(front);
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
    Py_VISIT(front->exporter);
    Py_VISIT(front->attributes);
    Py_VISIT(front->export);
    return 0;
}

static int Front_clear(Front *front)
{
    for (size_t i = 0; i < Py_ARRAY_LENGTH(front->intakes); i++)
        if (front->intakes[i] && intake_is_current(front->intakes[i]))
            Py_CLEAR(front->intakes[i]);
    Py_CLEAR(front->exporter);
    Py_CLEAR(front->attributes);
    Py_CLEAR(front->export);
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
        {"_watch_export", METHOD(Front_watch_export), METH_O, NULL},
        {0},
    },
};

int processor_init(PyObject *module)
{
    if (!export_name && !(export_name = PyUnicode_InternFromString("export")))
        return -1;
    return PyModule_AddType(module, &FrontType);
}

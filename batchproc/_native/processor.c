/* Front, the base of the span and log processors. It has one Intake for each process that it is used in. */
#include "intake.h"
#include "threads.h"

typedef struct {
    PyObject_HEAD
    Intake *intake; /* guarded by the front's critical section */
} Front;

/* A new reference to this process's intake, which the processor opens on first use. */
static Intake *intake_of(Front *front, PyObject *record)
{
    Intake *intake;
    Py_BEGIN_CRITICAL_SECTION(front);
    intake = (Intake *)Py_XNewRef((PyObject *)front->intake);
    Py_END_CRITICAL_SECTION();
    if (intake && intake_is_current(intake))
        return intake;
    Py_XDECREF(intake);
    PyObject *opened = PyObject_CallMethod((PyObject *)front, "_open_intake", "(O)", record);
    if (!opened || !Py_IS_TYPE(opened, &IntakeType)) {
        Py_XDECREF(opened);
        return NULL;
    }
    Py_BEGIN_CRITICAL_SECTION(front);
    intake = front->intake;
    front->intake = (Intake *)Py_NewRef(opened);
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
    if (front->intake && intake_is_current(front->intake))
        Py_VISIT(front->intake);
    return 0;
}

static int Front_clear(Front *front)
{
    if (front->intake && intake_is_current(front->intake))
        Py_CLEAR(front->intake);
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
        {0},
    },
};

int processor_init(PyObject *module)
{
    return PyModule_AddType(module, &FrontType);
}

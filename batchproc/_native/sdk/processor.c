/* ProcessorBase, the base of the span and log processors. It has one Intake for each process that it is used in, and
 * a second for the records that end while its stock exporter is patched. */
#include "sdk/processor.h"
#include "os/interrupts.h"
#include "os/threads.h"
#include "sdk/snapshot.h"
#include "sdk/tracking.h"

typedef struct {
    PyObject_HEAD
    /* The processor's critical section guards these. */
    Intake *intakes[2]; /* indexed by `patched` */
    bool patched, tracks_spans;
    PyObject *snapshot; /* what `patched` was decided on, or NULL if we do not replace a stock exporter */
} ProcessorBase;

static PyObject *class_version(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *type;
    PyObject *name;
    if (!PyArg_ParseTuple(args, "O!U", &PyType_Type, &type, &name))
        return NULL;
    _PyType_Lookup(type, name); /* which assigns a version to a class that has none */
    return PyLong_FromUnsignedLong(type->tp_version_tag);
}

static PyObject *Processor_set_patched(ProcessorBase *processor, PyObject *args)
{
    PyObject *snapshot, *previous;
    int patched;
    if (!PyArg_ParseTuple(args, "pO!", &patched, &SnapshotType, &snapshot))
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(processor);
    previous = processor->snapshot;
    processor->snapshot = Py_NewRef(snapshot);
    processor->patched = patched;
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(previous);
    Py_RETURN_NONE;
}

static PyObject *Processor_track_spans(ProcessorBase *processor, PyObject *wanted)
{
    Py_BEGIN_CRITICAL_SECTION(processor);
    processor->tracks_spans = wanted == Py_True;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

/* A new reference to this process's intake, which the processor opens on first use. */
static Intake *intake_of(ProcessorBase *processor, PyObject *record)
{
    PyObject *snapshot;
    int patched;
    Py_BEGIN_CRITICAL_SECTION(processor);
    snapshot = Py_XNewRef(processor->snapshot);
    patched = processor->patched;
    Py_END_CRITICAL_SECTION();
    bool changed = snapshot && !snapshot_holds((Snapshot *)snapshot);
    Py_XDECREF(snapshot);
    if (changed) {
        PyObject *result = call_back((PyObject *)processor, "_check_patches", "()");
        if (!result && report_fault((PyObject *)processor) < 0)
            return NULL;
        patched = result != Py_False; /* when in doubt, use the exporter's own `export` */
        Py_XDECREF(result);
    }
    Intake *intake;
    Py_BEGIN_CRITICAL_SECTION(processor);
    intake = (Intake *)Py_XNewRef((PyObject *)processor->intakes[patched]);
    Py_END_CRITICAL_SECTION();
    if (intake && intake_is_current(intake))
        return intake;
    Py_XDECREF(intake);
    PyObject *opened = call_back((PyObject *)processor, "_open_intake", "(Oi)", record, patched);
    if (!opened || !Py_IS_TYPE(opened, &IntakeType)) {
        Py_XDECREF(opened);
        return NULL;
    }
    Py_BEGIN_CRITICAL_SECTION(processor);
    intake = processor->intakes[patched];
    processor->intakes[patched] = (Intake *)Py_NewRef(opened);
    Py_END_CRITICAL_SECTION();
    /* A parent's intake is never freed: its sockets and files would be closed with it. */
    if (intake && intake_is_current(intake))
        Py_DECREF(intake);
    return (Intake *)opened;
}

/* Gives an ended record to `accept`. A span may have started in the other intake, if a patch has come or gone. */
static int accept_with(int (*accept)(Intake *, PyObject *), ProcessorBase *processor, PyObject *record)
{
    Intake *intake = intake_of(processor, record), *other;
    if (!intake)
        return PyErr_Occurred() ? report_fault((PyObject *)processor) : 0;
    Py_BEGIN_CRITICAL_SECTION(processor);
    other = (Intake *)Py_XNewRef((PyObject *)processor->intakes[processor->intakes[0] == intake]);
    Py_END_CRITICAL_SECTION();
    int status = other ? intake_untrack(other, record) : 0;
    if (status == 0)
        status = accept(intake, record);
    Py_XDECREF(other);
    Py_DECREF(intake);
    return status;
}

static PyObject *Processor_accept(ProcessorBase *processor, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (count + (names ? PyTuple_GET_SIZE(names) : 0) != 1)
        return PyErr_Format(PyExc_TypeError, "a processor takes exactly one record");
    return accept_with(intake_accept, processor, args[0]) < 0 ? NULL : Py_NewRef(Py_None);
}

int processor_accept_plain(PyObject *processor, PyObject *span)
{
    return accept_with(intake_accept_plain, (ProcessorBase *)processor, span);
}

static int track(ProcessorBase *processor, PyObject *span, bool on_disk)
{
    bool tracks;
    Py_BEGIN_CRITICAL_SECTION(processor);
    tracks = processor->tracks_spans;
    Py_END_CRITICAL_SECTION();
    Intake *intake = tracks ? intake_of(processor, span) : NULL;
    if (!intake)
        return PyErr_Occurred() ? report_fault((PyObject *)processor) : 0;
    int status = track_span(intake, span, on_disk);
    Py_DECREF(intake);
    return status;
}

int processor_start(PyObject *processor, PyObject *span)
{
    return track((ProcessorBase *)processor, span, true);
}

static PyObject *Processor_start(ProcessorBase *processor, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    Py_ssize_t given = count + (names ? PyTuple_GET_SIZE(names) : 0), at = 0;
    while (!count && at < given && PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, at), "span") != 0)
        at++;
    if (at == given || given > 2)
        return PyErr_Format(PyExc_TypeError, "on_start takes a span and, optionally, its parent's context");
    return track(processor, args[at], true) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *Processor_track_in_memory(ProcessorBase *processor, PyObject *span)
{
    return track(processor, span, false) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *Processor_untrack(ProcessorBase *processor, PyObject *span)
{
    int status = 0;
    for (size_t i = 0; status == 0 && i < Py_ARRAY_LENGTH(processor->intakes); i++) {
        Intake *intake;
        Py_BEGIN_CRITICAL_SECTION(processor);
        intake = (Intake *)Py_XNewRef((PyObject *)processor->intakes[i]);
        Py_END_CRITICAL_SECTION();
        status = intake ? intake_untrack(intake, span) : 0;
        Py_XDECREF(intake);
    }
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static _Thread_local bool in_collector; /* for sdk/log_recursion.py */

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

/* What is logged on one of our own threads may have been caused by exporting. */
static PyObject *Processor_emit(ProcessorBase *processor, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (on_own_thread()) {
        PyObject *recursive = PyObject_CallMethod((PyObject *)processor, "_is_recursive", NULL);
        bool ignore = recursive == Py_True;
        Py_XDECREF(recursive);
        if (!recursive || ignore)
            return recursive ? Py_NewRef(Py_None) : NULL;
    }
    return Processor_accept(processor, args, count, names);
}

static int Processor_traverse(ProcessorBase *processor, visitproc visit, void *arg)
{
    for (size_t i = 0; i < Py_ARRAY_LENGTH(processor->intakes); i++)
        if (processor->intakes[i] && intake_is_current(processor->intakes[i]))
            Py_VISIT(processor->intakes[i]);
    Py_VISIT(processor->snapshot);
    return 0;
}

static int Processor_clear(ProcessorBase *processor)
{
    for (size_t i = 0; i < Py_ARRAY_LENGTH(processor->intakes); i++)
        if (processor->intakes[i] && intake_is_current(processor->intakes[i]))
            Py_CLEAR(processor->intakes[i]);
    Py_CLEAR(processor->snapshot);
    return 0;
}

static void Processor_dealloc(ProcessorBase *processor)
{
    PyObject_GC_UnTrack(processor);
    Processor_clear(processor);
    Py_TYPE(processor)->tp_free(processor);
}

PyTypeObject ProcessorBaseType = {
    TYPE_HEAD(ProcessorBase, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC),
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)Processor_dealloc,
    .tp_traverse = (traverseproc)Processor_traverse,
    .tp_clear = (inquiry)Processor_clear,
    .tp_methods = (PyMethodDef[]){
        {"_on_start", METHOD(Processor_start), METH_FASTCALL | METH_KEYWORDS,
         "_on_start($self, /, span, parent_context=None)\n--\n\n"
         "Note that a sampled span is open, so that it is sent even if the process dies."},
        {"_on_end", METHOD(Processor_accept), METH_FASTCALL | METH_KEYWORDS,
         "_on_end($self, /, span)\n--\n\nQueue a sampled span. Never raises, and waits only with overflow=\"block\"."},
        {"_on_emit", METHOD(Processor_emit), METH_FASTCALL | METH_KEYWORDS,
         "_on_emit($self, /, log_record)\n--\n\n"
         "Queue a log record. Never raises, and waits only with overflow=\"block\"."},
        {"_track_in_memory", METHOD(Processor_track_in_memory), METH_O, NULL},
        {"_untrack", METHOD(Processor_untrack), METH_O, NULL},
        {"_track_spans", METHOD(Processor_track_spans), METH_O, NULL},
        {"_set_patched", METHOD(Processor_set_patched), METH_VARARGS, NULL},
        {0},
    },
};

PyMethodDef processor_functions[] = {
    {"class_version", class_version, METH_VARARGS, NULL},
    {"collecting", collecting, METH_NOARGS, NULL},
    {"note_collection", METHOD(note_collection), METH_FASTCALL, NULL},
    {0},
};

/* The hot path from on_start to the ring's table of open spans. The `tracker`, in sdk/open_spans.py, does the rest. */
#include "sdk/tracking.h"
#include "os/interrupts.h"
#include "queue/open_spans.h"
#include "rules/apply.h"
#include "sdk/snapshot.h"

/* What the tracker has found out about a chain of processors: a tuple of these. It stands while the snapshot holds. */
enum { CHAIN, SNAPSHOT, KEEPS_TEXT, ANONYMOUS_SOURCE };

/* A new reference, or NULL with an exception set. */
static PyObject *verdict_for(Intake *intake, PyObject *span)
{
    PyObject *chain = codec_chain(intake->codec, span), *verdict, *unused;
    Py_BEGIN_CRITICAL_SECTION(intake);
    verdict = Py_XNewRef(intake->verdict);
    Py_END_CRITICAL_SECTION();
    if (!verdict || PyTuple_GET_ITEM(verdict, CHAIN) != chain
        || !snapshot_holds((Snapshot *)PyTuple_GET_ITEM(verdict, SNAPSHOT))) {
        Py_XSETREF(verdict, call_back(intake->tracker, "verdict", "(OO)", chain, span));
        if (verdict && !(PyArg_ParseTuple(verdict, "OO!OO", &unused, &SnapshotType, &unused, &unused, &unused)
                      && check_source(PyTuple_GET_ITEM(verdict, ANONYMOUS_SOURCE))))
            Py_CLEAR(verdict);
        Py_BEGIN_CRITICAL_SECTION(intake);
        unused = intake->verdict;
        intake->verdict = Py_XNewRef(verdict);
        Py_END_CRITICAL_SECTION();
        Py_XDECREF(unused);
    }
    Py_DECREF(chain);
    return verdict;
}

/* Puts the span on the disk, with its text only if the verdict allows that and it `may_have_text`. */
static int store(Intake *intake, OpenSpan *open, PyObject *span, bool may_have_text)
{
    PyObject *verdict = verdict_for(intake, span);
    if (!verdict)
        return -1;
    bool alone = PyTuple_GET_ITEM(verdict, KEEPS_TEXT) == Py_True, text = alone && may_have_text;
    int ended = alone ? 0 : codec_has_ended(intake->codec, span); /* in an earlier processor's on_start */
    if (ended) {
        Py_DECREF(verdict);
        return ended < 0 ? -1 : 0;
    }
    PyObject *source = text ? intake_source(intake, span) : Py_NewRef(PyTuple_GET_ITEM(verdict, ANONYMOUS_SOURCE));
    Buffer buffer;
    buffer_init(&buffer, LARGEST_SLOT);
    int status = source ? codec_encode_open(intake->codec, span, text, &buffer) : -1;
    if (status == 0)
        status = rules_apply(source_rules(source), &buffer, true);
    if (status == 0)
        open_span_withdraw(open);
    else if (status > 0 || buffer.full) {
        PyErr_Clear();
        status = open_span_write(open, source_envelope(source), status > 0 ? buffer.data : NULL, buffer.size);
    }
    buffer_free(&buffer);
    Py_XDECREF(source);
    Py_DECREF(verdict);
    return status;
}

/* A span that cannot be read is reported when it ends, so an ordinary exception is passed over here. */
static int quietly(int status)
{
    return status == 0 || clear_ordinary_exception() ? 0 : status;
}

int track_span(Intake *intake, PyObject *span, bool on_disk)
{
    uint64_t key;
    bool unwatched;
    int status = codec_wanted(intake->codec, span);
    if (status <= 0 || (status = codec_span_key(intake->codec, span, false, &key)) < 0 || !intake_is_current(intake))
        return quietly(status);
    OpenSpan *open = open_span_add(intake->ring, span, key, on_disk, &unwatched);
    if (!open)
        return quietly(PyErr_Occurred() ? -1 : 0);
    if (unwatched) {
        PyObject *watching = call_back(intake->tracker, "watch", "()");
        if (watching != Py_True && intake_is_current(intake))
            open_spans_unwatched(intake->ring);
        status = discard_result(watching);
    }
    if (status == 0 && on_disk && intake->ring->grow_slots)
        status = store(intake, open, span, true);
    Py_DECREF(open);
    return quietly(status);
}

static PyObject *refresh_span(PyObject *Py_UNUSED(module), PyObject *args)
{
    Intake *intake;
    OpenSpan *open;
    PyObject *span;
    int may_have_text;
    if (!PyArg_ParseTuple(args, "O!O!Op", &IntakeType, &intake, &OpenSpanType, &open, &span, &may_have_text))
        return NULL;
    if (open->ring != intake->ring || open->span != span)
        return PyErr_Format(PyExc_ValueError, "the entry is another ring's or another span's");
    bool wanted = intake->ring->grow_slots && intake_is_current(intake);
    return wanted && quietly(store(intake, open, span, may_have_text)) < 0 ? NULL : Py_NewRef(Py_None);
}

PyMethodDef tracking_functions[] = {{"refresh_span", refresh_span, METH_VARARGS, NULL}, {0}};

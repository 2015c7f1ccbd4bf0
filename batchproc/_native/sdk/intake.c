/* The hot path: from on_end or on_emit to the ring.
 *
 * An Intake caches an entry for each pair of resource and scope: their encoding, and the timing, which says whether
 * records are encoded at once or after the other processors have run. The `resolver`, in sdk/intake.py, sets both. */
#include "sdk/intake.h"
#include "os/interrupts.h"
#include "queue/open_spans.h"
#include "rules/apply.h"
#include "sdk/deferred.h"

enum {
    SLOTS = 2048,   /* in the cache, which is emptied when half full */
    MAX_HELD = 1024 /* objects waiting to be encoded; every processor has long finished with any older ones */
};

/* An entry is a tuple of these. */
enum { RESOURCE, SCOPE, SOURCE, TIMING, CHAIN, CHAIN_FIELD, LINKS, ENTRY_LENGTH };
enum { TIMING_UNKNOWN, TIMING_NOW, TIMING_HOLD, TIMING_LATER, TIMING_IGNORE };

/* Locked. The slot that holds this pair, or else the empty one where it belongs. */
static PyObject **find_slot(Intake *intake, PyObject *resource, PyObject *scope)
{
    size_t index = (size_t)(((uint64_t)(uintptr_t)resource * 31 + (uintptr_t)scope) * 0x9E3779B97F4A7C15u >> 40);
    for (;; index++) {
        PyObject **slot = &intake->cache[index % SLOTS];
        if (!*slot || (PyTuple_GET_ITEM(*slot, SCOPE) == scope && PyTuple_GET_ITEM(*slot, RESOURCE) == resource))
            return slot;
    }
}

static int clear_cache(Intake *intake)
{
    PyObject **cache;
    Py_BEGIN_CRITICAL_SECTION(intake);
    cache = intake->cache;
    intake->cache = NULL;
    intake->cached = 0;
    Py_END_CRITICAL_SECTION();
    for (size_t i = 0; cache && i < SLOTS; i++)
        Py_XDECREF(cache[i]);
    PyMem_RawFree(cache);
    return 0;
}

static void remember_entry(Intake *intake, PyObject *entry)
{
    PyObject *replaced = NULL;
    bool full = false;
    Py_BEGIN_CRITICAL_SECTION(intake);
    if (!intake->cache)
        intake->cache = PyMem_RawCalloc(SLOTS, sizeof(PyObject *));
    if (intake->cache && !(full = intake->cached >= SLOTS / 2)) {
        PyObject **slot = find_slot(intake, PyTuple_GET_ITEM(entry, RESOURCE), PyTuple_GET_ITEM(entry, SCOPE));
        replaced = *slot;
        *slot = Py_NewRef(entry);
        intake->cached += !replaced;
    }
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(replaced);
    if (full)
        clear_cache(intake);
}

static long timing_of(PyObject *entry)
{
    return (long)PyLong_AsUnsignedLongMask(PyTuple_GET_ITEM(entry, TIMING));
}

/* Whether the timing is known, and no processor has joined the chain since it was chosen. */
static bool timing_holds(PyObject *entry)
{
    PyObject *chain = PyTuple_GET_ITEM(entry, CHAIN);
    if (chain == Py_None)
        return timing_of(entry) != TIMING_UNKNOWN;
    PyObject *links = PyObject_GetAttr(chain, PyTuple_GET_ITEM(entry, CHAIN_FIELD));
    if (!links)
        PyErr_Clear();
    Py_XDECREF(links);
    return links == PyTuple_GET_ITEM(entry, LINKS);
}

bool check_source(PyObject *source)
{
    PyObject *rs, *rules;
    return PyArg_ParseTuple(source, "O!O!", &ResourceScopeType, &rs, &PyTuple_Type, &rules);
}

/* Asks the resolver. A new reference, or NULL with an exception set. */
static PyObject *new_entry(Intake *intake, PyObject *resource, PyObject *scope, PyObject *record, bool in_on_end)
{
    PyObject *shared = intake->ring->encodes ? call_back(intake->resolver, "source", "(OOO)", resource, scope, record)
                                             : Py_NewRef(Py_None);
    PyObject *result = shared ? call_back(intake->resolver, "timing", "(OOi)", scope, record, in_on_end) : NULL;
    PyObject *entry = NULL, *timing, *chain, *field, *links;
    if (result && (!intake->ring->encodes || check_source(shared))
        && PyArg_ParseTuple(result, "O!OUO", &PyLong_Type, &timing, &chain, &field, &links))
        entry = PyTuple_Pack(ENTRY_LENGTH, resource, scope, shared, timing, chain, field, links);
    Py_XDECREF(shared);
    Py_XDECREF(result);
    return entry;
}

/* A new reference, or NULL with an exception set. `in_on_end` is true inside on_end itself. */
static PyObject *entry_of(Intake *intake, PyObject *record, bool in_on_end)
{
    PyObject *resource, *scope, *entry;
    if (codec_source(intake->codec, record, &resource, &scope) < 0)
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(intake);
    entry = intake->cache ? Py_XNewRef(*find_slot(intake, resource, scope)) : NULL;
    Py_END_CRITICAL_SECTION();
    if (entry && in_on_end && !timing_holds(entry))
        Py_CLEAR(entry);
    if (!entry && (entry = new_entry(intake, resource, scope, record, in_on_end)))
        remember_entry(intake, entry);
    Py_DECREF(resource);
    Py_DECREF(scope);
    return entry;
}

PyObject *intake_source(Intake *intake, PyObject *record)
{
    PyObject *entry = entry_of(intake, record, false);
    PyObject *source = entry ? Py_NewRef(PyTuple_GET_ITEM(entry, SOURCE)) : NULL;
    Py_XDECREF(entry);
    return source;
}

/* As open_span_end. It may leave the application's exception set. A span with unreadable ids was never tracked. */
static OpenSpan *end_tracking(Intake *intake, PyObject *span)
{
    uint64_t key, now, end_time;
    OpenSpan *open = NULL;
    if (!intake_is_current(intake) || !has_open_spans(intake->ring))
        return NULL;
    if (codec_span_key(intake->codec, span, false, &key) == 0 && codec_end_time(intake->codec, span, &end_time) == 0
        && intake_is_current(intake)) {
        open = open_span_end(intake->ring, key, &now);
        if (end_time > now && codec_span_key(intake->codec, span, true, &key) == 0 && intake_is_current(intake))
            open_span_outlast(intake->ring, key, end_time);
    }
    clear_ordinary_exception();
    return open;
}

int intake_untrack(Intake *intake, PyObject *span)
{
    OpenSpan *open = end_tracking(intake, span);
    if (open)
        open_span_close(open);
    return PyErr_Occurred() ? -1 : 0;
}

/* -1 with an exception set. */
static int priority_of(Intake *intake, PyObject *record)
{
    if (intake->prioritize == Py_None)
        return codec_priority(intake->codec, record);
    PyObject *result = PyObject_CallOneArg(intake->prioritize, record), *interrupt = result ? NULL : take_interrupt();
    if (interrupt) { /* the application's function may be what has timed out, so it is not called again */
        int priority = codec_priority(intake->codec, record);
        raise_later(interrupt);
        return priority;
    }
    long priority = result ? PyLong_AsLong(result) : -1;
    Py_XDECREF(result);
    return PyErr_Occurred() ? -1 : (int)Py_MAX(PRIORITY_HIGH, Py_MIN(priority, PRIORITY_LOW));
}

int report_fault(PyObject *source)
{
    if (interrupted())
        return -1;
    PyErr_WriteUnraisable(source);
    return 0;
}

/* Tells the resolver of a lost record: the type of the exception that caused it, or None after a shutdown. */
static int note_loss(Intake *intake, PyObject *cause)
{
    int status = discard_result(PyObject_CallMethod(intake->resolver, "note_loss", "O", cause));
    return status < 0 ? report_fault(intake->resolver) : 0;
}

/* Counts a record as lost to the current exception, and clears the exception. One that is the application's,
 * such as KeyboardInterrupt, stays set, and the result is -1. */
static int count_loss(Intake *intake, Drop reason, int flags)
{
    ring_drop(intake->ring, reason, flags);
    if (interrupted())
        return -1;
    PyObject *type = Py_NewRef(PyErr_Occurred());
    PyErr_Clear();
    int status = note_loss(intake, type);
    Py_DECREF(type);
    return status;
}

/* As codec_encode, but through the intake's `encode` function if it has one. */
static int encode_record(Intake *intake, PyObject *record, Buffer *out)
{
    if (intake->encode == Py_None)
        return codec_encode(intake->codec, record, out);
    PyObject *body = call_back(intake->encode, NULL, "(O)", record);
    Py_ssize_t size = body ? PyBytes_Size(body) : -1;
    int status = size < 0 ? -1 : (size_t)size > out->limit ? buffer_overflow(out) : 0;
    if (status == 0 && !append(out, PyBytes_AS_STRING(body), (size_t)size))
        status = -1;
    Py_XDECREF(body);
    return status;
}

/* Pushes the object itself if `source` is NULL, else its encoding, unless a rule drops that.
 * Returns as count_loss does. */
static int push_record(Intake *intake, PyObject *record, PyObject *source, int priority, int flags, HeldSlot *held)
{
    Py_ssize_t estimate = intake->ring->encodes ? 0 : estimate_record(intake->ring, intake->codec, record);
    if (estimate < 0)
        return count_loss(intake, DROP_UNENCODABLE, flags);
    Buffer buffer;
    buffer_init(&buffer, Py_MIN(intake->ring->max_bytes, (size_t)1 << 30));
    ResourceScope *rs = source ? source_envelope(source) : NULL;
    int kept = 1;
    if (source)
        kept = encode_record(intake, record, &buffer) < 0 ? -1 : rules_apply(source_rules(source), &buffer, false);
    if (kept <= 0) {
        buffer_free(&buffer);
        if (kept == 0)
            return 0;
        bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
        return count_loss(intake, too_large ? DROP_TOO_LARGE : DROP_UNENCODABLE, flags);
    }
    Push result;
    PyObject *waiting = NULL;
    while ((result = rs ? ring_push(intake->ring, rs, buffer.data, buffer.size, 1, priority, flags, held)
                        : ring_push_object(intake->ring, record, (size_t)estimate, priority, flags)) == PUSH_WAIT) {
        Py_XSETREF(waiting, PyObject_CallMethod(intake->resolver, "wait_for_room", "(O)", waiting ? waiting : Py_None));
        if (!waiting)
            break;
        if (waiting == Py_None)
            flags |= NO_WAIT;
    }
    Py_XDECREF(waiting);
    buffer_free(&buffer);
    if (result == PUSH_WAIT) { /* only a signal handler ends a wait this way, and the application must hear of it */
        ring_drop(intake->ring, DROP_QUEUE_FULL, flags);
        return -1;
    }
    return result == PUSH_DONE ? 0 : count_loss(intake, DROP_QUEUE_FULL, flags);
}

/* As push_record, and a span then no longer counts as open, whether it was queued or lost. */
static int push(Intake *intake, PyObject *record, PyObject *source, int priority, int flags)
{
    OpenSpan *open = end_tracking(intake, record);
    int status = PyErr_Occurred() ? count_loss(intake, DROP_UNENCODABLE, flags)
                                  : push_record(intake, record, source, priority, flags, open ? &open->held : NULL);
    if (open)
        open_span_close(open);
    return status;
}

/* Queues a record that no other processor can still change. `entry` and `priority` may be NULL and -1. */
static int commit(Intake *intake, PyObject *record, PyObject *entry, int priority, int flags)
{
    if (priority < 0 && (priority = priority_of(intake, record)) < 0)
        return count_loss(intake, DROP_UNENCODABLE, flags);
    if (intake->ring->encodes) {
        if (!(entry = entry ? Py_NewRef(entry) : entry_of(intake, record, false)))
            return count_loss(intake, DROP_UNENCODABLE, flags);
        int status = push(intake, record, PyTuple_GET_ITEM(entry, SOURCE), priority, flags);
        Py_DECREF(entry);
        return status;
    }
    PyObject *object = intake->snapshot == Py_None ? Py_NewRef(record) : PyObject_CallOneArg(intake->snapshot, record);
    int status = object ? push(intake, object, NULL, priority, flags) : count_loss(intake, DROP_UNENCODABLE, flags);
    Py_XDECREF(object);
    return status;
}

/* Encodes at most `most` of the objects that wait beyond the newest `keep`. */
static int encode_held(Intake *intake, size_t keep, Py_ssize_t most)
{
    int priority, status = 0;
    for (PyObject *record; status == 0 && most-- > 0 && (record = ring_pop_held(intake->ring, keep, &priority));) {
        status = commit(intake, record, NULL, priority, COUNTED);
        ring_transit_done(intake->ring);
        Py_DECREF(record);
    }
    return status;
}

/* Queues a record as an object, to be read as late as the stock processor would read it. */
static int hold(Intake *intake, PyObject *record)
{
    if (!intake->ring->encodes)
        return commit(intake, record, NULL, -1, 0);
    int priority = priority_of(intake, record);
    if (priority < 0)
        return count_loss(intake, DROP_UNENCODABLE, 0);
    return push(intake, record, NULL, priority, 0) < 0 ? -1 : encode_held(intake, MAX_HELD, 1);
}

static PyObject *none_unless_failed(int status)
{
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

bool intake_is_current(Intake *intake)
{
    return intake->ring->generation == fork_generation;
}

/* Commits a record whose chain has returned, perhaps in another process or after a shutdown. */
static int commit_due(Intake *intake, PyObject *record, int flags)
{
    if (intake_is_current(intake) && commit(intake, record, NULL, -1, flags) < 0)
        return -1;
    return intake_is_current(intake) && ring_is_closed(intake->ring) ? note_loss(intake, Py_None) : 0;
}

/* A second argument says that an exception is propagating to the application, so it must not wait for room. */
static PyObject *Intake_commit(Intake *intake, PyObject *const *args, Py_ssize_t count)
{
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "commit takes a record");
    return none_unless_failed(commit_due(intake, args[0], count > 1 ? NO_WAIT : 0));
}

#define COMMIT_METHOD {"commit", METHOD(Intake_commit), METH_FASTCALL, NULL}

/* Commits the record when its chain returns. If the chain is not wrapped, the record is held instead. */
static int commit_later(Intake *intake, PyObject *record)
{
    static PyMethodDef method = COMMIT_METHOD;
    if (ring_is_closed(intake->ring))
        return commit_due(intake, record, 0);
    PyObject *deferred = PyObject_CallOneArg(intake->deferred_of, record);
    if (deferred && !Py_IS_TYPE(deferred, &DeferredCommitType)) {
        Py_DECREF(deferred);
        return intake_is_current(intake) ? hold(intake, record) : 0;
    }
    PyObject *queue = deferred ? PyCFunction_New(&method, (PyObject *)intake) : NULL;
    int added = queue ? deferred_add((DeferredCommit *)deferred, queue, record) : -1;
    int status = added < 0 ? count_loss(intake, DROP_UNENCODABLE, 0) : added ? 0 : commit_due(intake, record, 0);
    Py_XDECREF(deferred);
    Py_XDECREF(queue);
    return status;
}

int intake_accept(Intake *intake, PyObject *record)
{
    int status = codec_wanted(intake->codec, record);
    if (status == 0)
        return 0;
    PyObject *entry = status < 0 ? NULL : entry_of(intake, record, true);
    if (!entry)
        return count_loss(intake, DROP_UNENCODABLE, 0);
    long timing = timing_of(entry);
    if (timing == TIMING_NOW)
        status = commit(intake, record, entry, -1, 0);
    else if (timing == TIMING_LATER)
        status = commit_later(intake, record);
    else
        status = timing == TIMING_IGNORE ? 0 : hold(intake, record);
    Py_DECREF(entry);
    return status;
}

/* Python code, such as an exporter or a priority function, gets the ReadableSpan that it always did. */
int intake_accept_plain(Intake *intake, PyObject *span)
{
    bool stays_in_c = intake->ring->encodes && intake->prioritize == Py_None && intake->encode == Py_None;
    PyObject *record = stays_in_c ? Py_NewRef(span) : PyObject_CallMethod(span, "_readable_span", NULL);
    Py_BEGIN_CRITICAL_SECTION(intake);
    intake->accelerated += stays_in_c;
    Py_END_CRITICAL_SECTION();
    int status = record ? commit_due(intake, record, 0) : count_loss(intake, DROP_UNENCODABLE, 0);
    Py_XDECREF(record);
    return status;
}

static PyObject *Intake_accelerated(Intake *intake, PyObject *Py_UNUSED(ignored))
{
    unsigned long long count;
    Py_BEGIN_CRITICAL_SECTION(intake);
    count = intake->accelerated;
    Py_END_CRITICAL_SECTION();
    return PyLong_FromUnsignedLongLong(count);
}

static PyObject *Intake_encode_held(Intake *intake, PyObject *count)
{
    Py_ssize_t most = PyLong_AsSsize_t(count);
    return most == -1 && PyErr_Occurred() ? NULL : none_unless_failed(encode_held(intake, 0, most));
}

static PyObject *Intake_forget(Intake *intake, PyObject *Py_UNUSED(ignored))
{
    clear_cache(intake);
    Py_RETURN_NONE;
}

static PyObject *Intake_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Intake *intake = (Intake *)type->tp_alloc(type, 0);
    if (!intake)
        return NULL;
    intake->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!O!OOOOOO", &RingType, &intake->ring, &CodecType, &intake->codec, &intake->resolver,
                          &intake->tracker, &intake->deferred_of, &intake->prioritize, &intake->snapshot,
                          &intake->encode))
        Py_CLEAR(intake);
    return (PyObject *)intake;
}

static int Intake_traverse(Intake *intake, visitproc visit, void *arg)
{
    Py_VISIT(intake->arguments);
    Py_VISIT(intake->verdict);
    for (size_t i = 0; intake->cache && i < SLOTS; i++)
        Py_VISIT(intake->cache[i]);
    return 0;
}

static void Intake_dealloc(Intake *intake)
{
    PyObject_GC_UnTrack(intake);
    clear_cache(intake);
    dealloc_by_traversal((PyObject *)intake);
}

PyTypeObject IntakeType = {
    TYPE_HEAD(Intake, Py_TPFLAGS_HAVE_GC),
    .tp_new = Intake_new,
    .tp_dealloc = (destructor)Intake_dealloc,
    .tp_traverse = (traverseproc)Intake_traverse,
    .tp_clear = (inquiry)clear_cache, /* a cycle through `arguments` has a Python object to break it */
    .tp_methods = (PyMethodDef[]){
        COMMIT_METHOD,
        {"accelerated", METHOD(Intake_accelerated), METH_NOARGS, NULL},
        {"encode_held", METHOD(Intake_encode_held), METH_O, NULL},
        {"forget", METHOD(Intake_forget), METH_NOARGS, NULL},
        {0},
    },
};

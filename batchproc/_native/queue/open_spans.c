#include "queue/open_spans.h"
#include "os/interrupts.h"
#include "queue/checksum.h"

enum {
    MOST_OPEN = 16384,
    BUCKETS = 2048,
    REFRESHES_PER_BEAT = 1024,
    ENDED_BEATS = 5, /* a span that has ended may be held up for so long by another processor */
    IDLE_BEATS = 10, /* heartbeats go on for so long with no open span, so that sparse traffic keeps its thread */
};

static PyObject *on_collected; /* the callback of every weak reference; set at import */

static size_t bucket_of(uint64_t key)
{
    return (size_t)(key * 0x9E3779B97F4A7C15u >> 40) % BUCKETS;
}

/* Locked. The newest entry with this key, and for this `span` unless that is NULL. */
static OpenSpan *find(Ring *ring, uint64_t key, const void *span)
{
    OpenSpan *open = ring->open.count ? ring->open.buckets[bucket_of(key)] : NULL;
    while (open && (open->key != key || (span && open->span != span)))
        open = open->next;
    return open;
}

/* Locked. The caller gets the table's reference. */
static void unlist(OpenSpan *open)
{
    OpenSpan **link = &open->ring->open.buckets[bucket_of(open->key)];
    while (*link != open)
        link = &(*link)->next;
    *link = open->next;
    open->listed = false;
    open->ring->open.count--;
}

/* Locked. False if the table is full or stopped. */
static bool list(OpenSpan *open)
{
    OpenTable *table = &open->ring->open;
    if (table->stopped)
        return false;
    if (table->count == MOST_OPEN ||
        !(table->buckets || (table->buckets = PyMem_RawCalloc(BUCKETS, sizeof *table->buckets)))) {
        table->untracked++;
        return false;
    }
    OpenSpan **bucket = &table->buckets[bucket_of(open->key)];
    open->next = *bucket;
    *bucket = (OpenSpan *)Py_NewRef((PyObject *)open);
    table->count++;
    table->idle_beats = 0;
    return open->listed = true;
}

OpenSpan *open_span_add(Ring *ring, PyObject *span, uint64_t key, bool on_disk, bool *unwatched)
{
    PyObject *args = PyTuple_Pack(2, span, on_collected);
    OpenSpan *made = args ? (OpenSpan *)OpenSpanType.tp_base->tp_new(&OpenSpanType, args, NULL) : NULL, *open;
    Py_XDECREF(args);
    if (!made)
        return NULL;
    made->ring = (Ring *)Py_NewRef(ring);
    made->span = span;
    made->key = key;
    Py_BEGIN_CRITICAL_SECTION(ring);
    if ((open = find(ring, key, span)) || (open = list(made) ? made : NULL)) {
        Py_INCREF(open);
        open->on_disk |= on_disk;
    }
    if ((*unwatched = open && !ring->open.watched))
        ring->open.watched = true;
    Py_END_CRITICAL_SECTION();
    Py_DECREF(made);
    return open;
}

void open_spans_unwatched(Ring *ring)
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->open.watched = false;
    Py_END_CRITICAL_SECTION();
}

/* Locked. */
static void count_untracked(OpenSpan *open)
{
    if (!open->counted && !open->held.slot)
        open->ring->open.untracked += open->counted = true;
}

int open_span_write(OpenSpan *open, ResourceScope *rs, const uint8_t *body, size_t size)
{
    Ring *ring = open->ring;
    uint32_t crc = body ? crc32c(0, body, size) : 0;
    for (Refusal refusal = NOT_REFUSED; ring->generation == fork_generation;) {
        bool grow = false;
        Py_BEGIN_CRITICAL_SECTION(ring);
        if (refusal)
            ring->open.refusal = refusal;
        bool wanted = open->listed && open->on_disk && !ring->open.stopped;
        if (wanted && !(body && slot_write(&ring->slots, &open->held, rs, body, size, crc))) {
            bool too_large = !body || slot_need(rs, size) > LARGEST_SLOT;
            if (too_large || ring->open.refusal == AT_THE_BOUND)
                count_untracked(open);
            grow = !too_large && !ring->open.refusal;
        }
        Py_END_CRITICAL_SECTION();
        if (!grow)
            break;
        PyObject *grew = call_back(ring->grow_slots, NULL, "(On)", ring, (Py_ssize_t)slot_need(rs, size));
        if (!grew)
            return -1;
        refusal = grew == Py_True ? NOT_REFUSED : grew == Py_False ? AT_THE_BOUND : NO_FILES;
        Py_DECREF(grew);
    }
    return 0;
}

void open_span_withdraw(OpenSpan *open)
{
    Ring *ring = open->ring;
    if (ring->generation == fork_generation) {
        Py_BEGIN_CRITICAL_SECTION(ring);
        if (open->listed)
            slot_release(&ring->slots, &open->held);
        Py_END_CRITICAL_SECTION();
    }
}

bool has_open_spans(Ring *ring)
{
    bool any;
    Py_BEGIN_CRITICAL_SECTION(ring);
    any = ring->open.count > 0;
    Py_END_CRITICAL_SECTION();
    return any;
}

OpenSpan *open_span_end(Ring *ring, uint64_t key, uint64_t *now)
{
    OpenSpan *open;
    Py_BEGIN_CRITICAL_SECTION(ring);
    *now = slots_note_alive(&ring->slots);
    if ((open = find(ring, key, NULL)))
        unlist(open);
    Py_END_CRITICAL_SECTION();
    return open;
}

/* A span that ends after a SIGTERM drain has closed the ring is dropped, so its slot stays for the next process. */
void open_span_close(OpenSpan *open)
{
    Ring *ring = open->ring;
    if (ring->generation == fork_generation) {
        Py_BEGIN_CRITICAL_SECTION(ring);
        if (!ring->closed)
            slot_release(&ring->slots, &open->held);
        Py_END_CRITICAL_SECTION();
    }
    Py_DECREF(open);
}

void open_span_outlast(Ring *ring, uint64_t key, uint64_t time)
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    OpenSpan *open = find(ring, key, NULL);
    if (open && time > open->earliest_end)
        slot_set_earliest_end(&ring->slots, &open->held, open->earliest_end = time);
    Py_END_CRITICAL_SECTION();
}

/* The caller has a reference of its own. With `patiently`, the first calls only take note. */
static PyObject *discard(OpenSpan *open, bool patiently)
{
    Ring *ring = open->ring;
    bool removed = false;
    if (ring->generation == fork_generation) {
        Py_BEGIN_CRITICAL_SECTION(ring);
        if ((removed = open->listed && (!patiently || ++open->ended_beats >= ENDED_BEATS))) {
            unlist(open);
            slot_release(&ring->slots, &open->held);
        }
        Py_END_CRITICAL_SECTION();
    }
    if (removed)
        Py_DECREF(open);
    Py_RETURN_NONE;
}

static PyObject *span_collected(PyObject *Py_UNUSED(self), PyObject *reference)
{
    if (!Py_IS_TYPE(reference, &OpenSpanType))
        Py_RETURN_NONE;
    Py_INCREF(reference); /* the caller may have borrowed the table's */
    PyObject *result = discard((OpenSpan *)reference, false);
    Py_DECREF(reference);
    return result;
}

static PyObject *OpenSpan_note_ended(OpenSpan *open, PyObject *Py_UNUSED(ignored))
{
    return discard(open, true);
}

/* Locked. Appends the entries in every `step`th bucket, from the `first`. -1 with an exception set. */
static int append_entries(Ring *ring, PyObject *entries, size_t first, size_t step)
{
    for (size_t bucket = first; ring->open.count && bucket < BUCKETS; bucket += step)
        for (OpenSpan *open = ring->open.buckets[bucket]; open; open = open->next)
            if (PyList_Append(entries, (PyObject *)open) < 0)
                return -1;
    return 0;
}

PyObject *Ring_open_spans(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    PyObject *entries = PyList_New(0);
    int status;
    Py_BEGIN_CRITICAL_SECTION(ring);
    status = entries ? append_entries(ring, entries, 0, 1) : -1;
    Py_END_CRITICAL_SECTION();
    if (status < 0)
        Py_CLEAR(entries);
    return entries;
}

PyObject *Ring_heartbeat(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    PyObject *entries = PyList_New(0);
    OpenTable *table = &ring->open;
    int status;
    if (ring->generation != fork_generation) /* a signal handler forked while heartbeats were being arranged */
        return entries;
    Py_BEGIN_CRITICAL_SECTION(ring);
    slots_note_alive(&ring->slots);
    table->refusal = NOT_REFUSED;
    table->idle_beats = table->count ? 0 : table->idle_beats + 1;
    table->watched = table->idle_beats < IDLE_BEATS;
    size_t step = 1 + table->count / REFRESHES_PER_BEAT;
    status = entries ? append_entries(ring, entries, (size_t)(table->beats++ % step), step) : -1;
    Py_END_CRITICAL_SECTION();
    if (status < 0)
        Py_CLEAR(entries);
    return entries;
}

PyObject *Ring_open_state(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    unsigned long long untracked;
    bool watched;
    if (ring->generation != fork_generation)
        return Py_BuildValue("iO", 0, Py_False);
    Py_BEGIN_CRITICAL_SECTION(ring);
    untracked = ring->open.untracked;
    watched = ring->open.watched && !ring->open.stopped;
    Py_END_CRITICAL_SECTION();
    return Py_BuildValue("KO", untracked, watched ? Py_True : Py_False);
}

static PyObject *OpenSpan_earliest_end(OpenSpan *open, PyObject *Py_UNUSED(ignored))
{
    uint64_t time;
    Py_BEGIN_CRITICAL_SECTION(open->ring);
    time = open->earliest_end;
    Py_END_CRITICAL_SECTION();
    return PyLong_FromUnsignedLongLong(time);
}

static void OpenSpan_dealloc(OpenSpan *open)
{
    Ring *ring = open->ring;
    OpenSpanType.tp_base->tp_dealloc((PyObject *)open);
    Py_XDECREF(ring);
}

/* It inherits the collector's hooks, so it keeps its ring alive for as long as its span is open. */
PyTypeObject OpenSpanType = {
    TYPE_HEAD(OpenSpan, Py_TPFLAGS_DISALLOW_INSTANTIATION),
    .tp_dealloc = (destructor)OpenSpan_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"earliest_end", METHOD(OpenSpan_earliest_end), METH_NOARGS, NULL},
        {"note_ended", METHOD(OpenSpan_note_ended), METH_NOARGS, NULL},
        {0},
    },
};

int open_spans_init(void)
{
    static PyMethodDef method = {"span_collected", span_collected, METH_O, NULL};
    OpenSpanType.tp_base = &_PyWeakref_RefType;
    return on_collected || (on_collected = PyCFunction_New(&method, NULL)) ? 0 : -1;
}

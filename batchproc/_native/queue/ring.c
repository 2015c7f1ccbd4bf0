/* The Ring type: the methods that the builder calls. */
#include "queue/open_spans.h"

static PyObject *Ring_take_objects(Ring *ring, PyObject *args)
{
    Py_ssize_t most, most_bytes, taken = 0, size = 0;
    if (!PyArg_ParseTuple(args, "nn", &most, &most_bytes))
        return NULL;
    /* Making a list can run the collector, so it is made first and trimmed after. */
    PyObject *objects = PyList_New(most);
    if (!objects)
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(ring);
    for (int priority; taken < most && (priority = oldest_priority(ring)) >= 0; taken++) {
        Py_ssize_t next = queue_at(&ring->objects[priority], 0)->size;
        if (taken && size + next > most_bytes)
            break;
        size += next;
        PyList_SET_ITEM(objects, taken, pop_object(ring, priority));
    }
    ring->store_bytes += (size_t)size;
    ring->store_items += (size_t)taken;
    Py_END_CRITICAL_SECTION();
    Py_SET_SIZE(objects, taken);
    return Py_BuildValue("Nn", objects, size);
}

static PyObject *Ring_append(Ring *ring, PyObject *args)
{
    ResourceScope *rs;
    const char *body;
    Py_ssize_t size, count;
    int priority, reserved;
    if (!PyArg_ParseTuple(args, "O!y#nip", &ResourceScopeType, &rs, &body, &size, &count, &priority, &reserved))
        return NULL;
    if (count < 1 || priority < 0 || priority >= PRIORITIES)
        return PyErr_Format(PyExc_ValueError, "bad count or priority");
    int flags = reserved ? RESERVED : 0;
    Push result = ring_push(ring, rs, (const uint8_t *)body, (size_t)size, (size_t)count, priority, flags, NULL);
    return result == PUSH_FAILED ? NULL : PyBool_FromLong(result == PUSH_DONE);
}

static PyObject *Ring_append_object(Ring *ring, PyObject *args)
{
    PyObject *object;
    Py_ssize_t size;
    int wait;
    if (!PyArg_ParseTuple(args, "Onp", &object, &size, &wait))
        return NULL;
    size = Py_MAX(0, Py_MIN(size, INT32_MAX));
    Push result = ring_push_object(ring, object, (size_t)size, PRIORITY_NORMAL, wait ? 0 : NO_WAIT);
    return result == PUSH_FAILED ? NULL : PyBool_FromLong(result == PUSH_DONE);
}

static PyObject *Ring_count_lost(Ring *ring, PyObject *args)
{
    Py_ssize_t counts[DROP_REASONS] = {0};
    if (!PyArg_ParseTuple(args, "nnn", &counts[DROP_UNENCODABLE], &counts[DROP_TOO_LARGE], &counts[DROP_QUEUE_FULL]))
        return NULL;
    for (Drop reason = 0; reason < DROP_REASONS; reason++)
        while (counts[reason]-- > 0)
            ring_drop(ring, reason, 0);
    Py_RETURN_NONE;
}

static PyObject *Ring_state(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    unsigned long long items, bytes, held, in_transit, first, next, used;
    bool over;
    int lowest = PRIORITY_LOW;
    Py_BEGIN_CRITICAL_SECTION(ring);
    while (lowest > ring->store_priority && !ring->priority_items[lowest])
        lowest--;
    int priority = oldest_priority(ring);
    items = ring->items;
    bytes = ring->waiting_bytes;
    held = object_count(ring);
    in_transit = ring->in_transit;
    next = ring->encodes ? ring->records_taken + ring->encoded.length : ring->objects_added;
    first = ring->encodes ? ring->records_taken : priority < 0 ? next : queue_at(&ring->objects[priority], 0)->number;
    used = ring->used_bytes + ring->store_bytes;
    over = !within_budget(ring, 0) || items + ring->store_items > ring->max_items;
    Py_END_CRITICAL_SECTION();
    return Py_BuildValue("KKKKKKKOi", items, bytes, held, in_transit, first, next, used, over ? Py_True : Py_False,
                         lowest);
}

static PyObject *Ring_counts(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    unsigned long long received, dropped[DROP_REASONS];
    Py_BEGIN_CRITICAL_SECTION(ring);
    received = ring->received;
    for (int reason = 0; reason < DROP_REASONS; reason++)
        dropped[reason] = ring->dropped[reason];
    Py_END_CRITICAL_SECTION();
    return Py_BuildValue("K(KKKK)", received, dropped[0], dropped[1], dropped[2], dropped[3]);
}

static PyObject *Ring_charge(Ring *ring, PyObject *args)
{
    Py_ssize_t bytes, items;
    int priority;
    if (!PyArg_ParseTuple(args, "nni", &bytes, &items, &priority))
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->store_bytes = (size_t)bytes;
    ring->store_items = (size_t)items;
    ring->store_priority = priority;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

static PyObject *Ring_arm(Ring *ring, PyObject *args)
{
    Py_ssize_t items, bytes;
    if (!PyArg_ParseTuple(args, "nn", &items, &bytes))
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->wake_items = (size_t)items;
    ring->wake_bytes = (size_t)bytes;
    wake_if_due(ring);
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

static PyObject *Ring_watch_for_loss(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->wake_on_loss = true;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

static PyObject *Ring_claim_builder(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    bool had_builder;
    Py_BEGIN_CRITICAL_SECTION(ring);
    had_builder = ring->has_builder;
    ring->has_builder = true;
    Py_END_CRITICAL_SECTION();
    return PyBool_FromLong(!had_builder);
}

static PyObject *Ring_release_builder(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->has_builder = false;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

static PyObject *Ring_close(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->closed = true;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

static PyObject *Ring_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"notifier", "encodes", "blocks", "max_bytes", "max_items",
                            "min_items", "grow", "grow_slots", "start", NULL};
    static uint64_t rings;
    PyObject *notifier, *grow = Py_None, *grow_slots = Py_None, *start = Py_None;
    int encodes = true, blocks = false;
    Py_ssize_t max_bytes = 0, max_items = 0, min_items = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!|$ppnnnOOO", names, &NotifierType, &notifier, &encodes, &blocks,
                                     &max_bytes, &max_items, &min_items, &grow, &grow_slots, &start))
        return NULL;
    if (max_bytes < 1 || max_items < 1 || min_items < 0)
        return PyErr_Format(PyExc_ValueError, "a ring's limits must be positive");
    Ring *ring = (Ring *)type->tp_alloc(type, 0);
    if (!ring)
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(type);
    ring->id = ++rings;
    Py_END_CRITICAL_SECTION();
    ring->generation = fork_generation;
    ring->encodes = encodes;
    ring->blocks = blocks;
    ring->max_bytes = (size_t)max_bytes;
    ring->max_items = (size_t)max_items;
    ring->min_items = (size_t)min_items;
    ring->notifier = (Notifier *)Py_NewRef(notifier);
    ring->grow = grow == Py_None ? NULL : Py_NewRef(grow);
    ring->grow_slots = grow_slots == Py_None ? NULL : Py_NewRef(grow_slots);
    ring->start = start == Py_None ? NULL : Py_NewRef(start);
    ring->wake_items = ring->wake_bytes = SIZE_MAX;
    return (PyObject *)ring;
}

static int Ring_traverse(Ring *ring, visitproc visit, void *arg)
{
    /* Another thread may have been changing the queues when this process was forked. */
    if (ring->generation != fork_generation)
        return 0;
    Py_VISIT(ring->grow);
    Py_VISIT(ring->grow_slots);
    Py_VISIT(ring->start);
    for (int priority = 0; priority < PRIORITIES; priority++)
        for (size_t i = 0; i < ring->objects[priority].length; i++)
            Py_VISIT(queue_at(&ring->objects[priority], i)->object);
    return 0;
}

static int Ring_clear(Ring *ring)
{
    if (ring->generation != fork_generation)
        return 0;
    Py_CLEAR(ring->grow);
    Py_CLEAR(ring->grow_slots);
    Py_CLEAR(ring->start);
    for (int priority; (priority = oldest_priority(ring)) >= 0;)
        Py_DECREF(pop_object(ring, priority));
    return 0;
}

static void Ring_dealloc(Ring *ring)
{
    PyObject_GC_UnTrack(ring);
    if (ring->generation == fork_generation) {
        Ring_clear(ring);
        for (size_t i = 0; i < ring->encoded.length; i++)
            Py_DECREF(queue_at(&ring->encoded, i)->resource_scope);
        PyMem_RawFree(ring->encoded.entries);
        for (int priority = 0; priority < PRIORITIES; priority++)
            PyMem_RawFree(ring->objects[priority].entries);
        PyMem_RawFree(ring->open.buckets); /* an entry would have kept the ring alive */
        segments_free(ring);
        Py_XDECREF(ring->notifier);
    }
    Py_TYPE(ring)->tp_free(ring);
}

PyTypeObject RingType = {
    TYPE_HEAD(Ring, Py_TPFLAGS_HAVE_GC),
    .tp_new = Ring_new,
    .tp_dealloc = (destructor)Ring_dealloc,
    .tp_traverse = (traverseproc)Ring_traverse,
    .tp_clear = (inquiry)Ring_clear,
    .tp_methods = (PyMethodDef[]){
        {"resource_scope", METHOD(Ring_resource_scope), METH_VARARGS, NULL},
        {"append", METHOD(Ring_append), METH_VARARGS, NULL},
        {"append_object", METHOD(Ring_append_object), METH_VARARGS, NULL},
        {"count_lost", METHOD(Ring_count_lost), METH_VARARGS, NULL},
        {"take", METHOD(Ring_take), METH_VARARGS, NULL},
        {"take_objects", METHOD(Ring_take_objects), METH_VARARGS, NULL},
        {"state", METHOD(Ring_state), METH_NOARGS, NULL},
        {"counts", METHOD(Ring_counts), METH_NOARGS, NULL},
        {"charge", METHOD(Ring_charge), METH_VARARGS, NULL},
        {"arm", METHOD(Ring_arm), METH_VARARGS, NULL},
        {"watch_for_loss", METHOD(Ring_watch_for_loss), METH_NOARGS, NULL},
        {"claim_builder", METHOD(Ring_claim_builder), METH_NOARGS, NULL},
        {"release_builder", METHOD(Ring_release_builder), METH_NOARGS, NULL},
        {"close", METHOD(Ring_close), METH_NOARGS, NULL},
        {"add_segment", METHOD(Ring_add_segment), METH_VARARGS, NULL},
        {"disown_segments", METHOD(Ring_disown_segments), METH_NOARGS, NULL},
        {"stop_tracking", METHOD(Ring_stop_tracking), METH_O, NULL},
        {"open_spans", METHOD(Ring_open_spans), METH_NOARGS, NULL},
        {"open_state", METHOD(Ring_open_state), METH_NOARGS, NULL},
        {"heartbeat", METHOD(Ring_heartbeat), METH_NOARGS, NULL},
        {"trim", METHOD(Ring_trim), METH_O, NULL},
        {"sync", METHOD(Ring_sync), METH_NOARGS, NULL},
        {0},
    },
};

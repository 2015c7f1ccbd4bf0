/* Admission: what the ring takes, what it counts, and when it wakes the builder. */
#include "ring.h"
#include "checksum.h"

enum { MIN_URGENT_CREDIT = 1 << 20 };

/* Locked. Makes room for one more entry. */
static bool queue_reserve(Queue *queue)
{
    if (queue->length < queue->capacity)
        return true;
    size_t capacity = queue->capacity ? 2 * queue->capacity : 64;
    Entry *entries = PyMem_RawMalloc(capacity * sizeof(Entry));
    if (!entries)
        return false;
    for (size_t i = 0; i < queue->length; i++)
        entries[i] = *queue_at(queue, i);
    PyMem_RawFree(queue->entries);
    *queue = (Queue){entries, 0, queue->length, capacity};
    return true;
}

/* Locked. Ringing the bell may suspend the critical section, so this and its callers come last in one. */
static void wake_if_due(Ring *ring)
{
    if (ring->items >= ring->wake_items || ring->waiting_bytes >= ring->wake_bytes) {
        ring->wake_items = ring->wake_bytes = SIZE_MAX;
        bell_ring(ring->bell);
    }
}

/* Locked. */
static void count_drop(Ring *ring, Drop reason, size_t count, int flags)
{
    if (!(flags & COUNTED))
        ring->received += count;
    ring->dropped[reason] += count;
    if (ring->wake_on_loss) {
        ring->wake_on_loss = false;
        bell_ring(ring->bell);
    }
}

/* Locked. */
static void count_queued(Ring *ring, size_t count, int lane, int flags)
{
    if (!(flags & COUNTED))
        ring->received += count;
    ring->items += count;
    ring->lane_items[lane] += count;
    wake_if_due(ring);
}

void ring_drop(Ring *ring, Drop reason, int flags)
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    count_drop(ring, reason, 1, flags);
    Py_END_CRITICAL_SECTION();
}

bool ring_is_closed(Ring *ring)
{
    bool closed;
    Py_BEGIN_CRITICAL_SECTION(ring);
    closed = ring->closed;
    Py_END_CRITICAL_SECTION();
    return closed;
}

/* Locked. */
static bool has_room(Ring *ring, size_t cost, size_t count)
{
    size_t items = ring->items + ring->store_items;
    return ring->used_bytes + ring->store_bytes + cost <= ring->max_bytes &&
           (items + count <= ring->max_items || items == 0);
}

/* Locked. Only the builder can shed encoded data, and we may not wait for it. So a full ring takes a
 * little more on credit, and a lot more if the newcomer outranks something that can be shed. */
static bool has_credit(Ring *ring, size_t cost, size_t count, int lane)
{
    bool outranks = lane < ring->store_lane;
    for (int lower = lane + 1; lower < LANES; lower++)
        outranks |= ring->lane_items[lower] > 0;
    size_t bytes = outranks ? Py_MAX(ring->max_bytes / 8, MIN_URGENT_CREDIT) : ring->max_bytes / 32;
    size_t items = outranks ? ring->max_items : 0;
    return ring->used_bytes + ring->store_bytes + cost <= ring->max_bytes + bytes &&
           ring->items + ring->store_items + count <= ring->max_items + items;
}

/* Our own threads make the room that a blocked producer waits for, so they never wait for it. */
static bool exempt(Ring *ring, int flags)
{
    return flags & RESERVED || (ring->blocks && on_own_thread());
}

/* Locked. Whether the record may be queued; if not, *result says what became of it. */
static bool admit(Ring *ring, size_t size, size_t count, int lane, int flags, Push *result)
{
    size_t cost = entry_cost(size);
    Drop reason = DROP_QUEUE_FULL;
    if (ring->closed && !(flags & COUNTED))
        reason = DROP_SHUT_DOWN;
    else if (has_room(ring, cost, count) || exempt(ring, flags))
        return true;
    else if (cost > ring->max_bytes)
        reason = DROP_TOO_LARGE;
    else if (ring->blocks && !(flags & NO_WAIT)) {
        *result = PUSH_WAIT;
        return false;
    }
    else if (!ring->blocks && has_credit(ring, cost, count, lane)) {
        ring->wake_items = 0;
        return true;
    }
    count_drop(ring, reason, count, flags);
    return false;
}

/* Calls `start`. 1 if the ring has a builder, 0 if no thread can be had, -1 with an exception set. */
static int start_builder(Ring *ring)
{
    PyObject *started = ring->start ? PyObject_CallNoArgs(ring->start) : Py_NewRef(Py_False);
    int result = started ? started == Py_True : -1;
    Py_XDECREF(started);
    return result;
}

Push ring_push(Ring *ring, Origin *origin, const uint8_t *body, size_t size, size_t count, int lane, int flags)
{
    if (origin->ring_id != ring->id || size > INT32_MAX || count >= 1 << 30) {
        PyErr_SetString(PyExc_ValueError, "the record is too large, or its origin is another ring's");
        return PUSH_FAILED;
    }
    uint32_t crc = ring->grow ? crc32c(0, body, size) : 0;
    for (bool heap = !ring->grow, may_start = true;;) {
        if (ring->generation != fork_generation) /* a callback has forked, and the mappings are the parent's */
            return PUSH_DONE;
        Push result = PUSH_DONE;
        bool unattended;
        bool finished = true;
        Py_BEGIN_CRITICAL_SECTION(ring);
        unattended = may_start && !ring->attended;
        if (!unattended && admit(ring, size, count, lane, flags, &result)) {
            Entry entry = {.origin = origin, .size = (uint32_t)size, .count = (uint32_t)count, .lane = (uint32_t)lane};
            if (queue_reserve(&ring->encoded) && segment_write(ring, &entry, body, crc, heap)) {
                Py_INCREF(origin);
                *queue_at(&ring->encoded, ring->encoded.length++) = entry;
                ring->waiting_bytes += size;
                ring->used_bytes += entry_cost(size);
                count_queued(ring, count, lane, flags);
            }
            else if (heap || ring->encoded.length == ring->encoded.capacity)
                count_drop(ring, DROP_QUEUE_FULL, count, flags);
            else
                finished = false;
        }
        Py_END_CRITICAL_SECTION();
        if (unattended) {
            int started = start_builder(ring);
            if (started < 0)
                return PUSH_FAILED;
            may_start = started;
            continue;
        }
        if (finished)
            return result;
        PyObject *grew = PyObject_CallFunction(ring->grow, "On", ring, (Py_ssize_t)segment_need(origin, size));
        if (!grew)
            return PUSH_FAILED;
        heap = grew != Py_True;
        Py_DECREF(grew);
    }
}

/* Locked. The caller owns the result. */
static PyObject *pop_object(Ring *ring, int lane)
{
    ring->items--;
    ring->lane_items[lane]--;
    Entry entry = queue_pop(&ring->objects[lane]);
    ring->waiting_bytes -= entry.size;
    ring->used_bytes -= entry.size;
    return entry.object;
}

/* Locked. The lane of the object that has waited longest, or -1. */
static int oldest_lane(Ring *ring)
{
    int oldest = -1;
    for (int lane = 0; lane < LANES; lane++)
        if (ring->objects[lane].length &&
            (oldest < 0 || queue_at(&ring->objects[lane], 0)->number < queue_at(&ring->objects[oldest], 0)->number))
            oldest = lane;
    return oldest;
}

/* Locked. */
static size_t object_count(Ring *ring)
{
    return ring->objects[LANE_HIGH].length + ring->objects[LANE_NORMAL].length + ring->objects[LANE_LOW].length;
}

/* Locked. Queues the object or counts its loss, unless another must make way first: that one is returned. */
static PyObject *offer_object(Ring *ring, PyObject *object, size_t size, int lane, int flags, Push *result)
{
    bool over_budget = size && ring->used_bytes + ring->store_bytes + size > ring->max_bytes;
    bool full = (over_budget || ring->items + ring->store_items >= ring->max_items) && !exempt(ring, flags);
    if (ring->closed || size > ring->max_bytes) {
        count_drop(ring, ring->closed ? DROP_SHUT_DOWN : DROP_TOO_LARGE, 1, 0);
        return NULL;
    }
    if (full && ring->blocks && !(flags & NO_WAIT)) {
        *result = PUSH_WAIT;
        return NULL;
    }
    bool shedding_helps = !size || ring->store_bytes + size <= ring->max_bytes;
    for (int victim = LANE_LOW; full && victim >= lane; victim--)
        if (ring->objects[victim].length && shedding_helps) {
            PyObject *shed = pop_object(ring, victim);
            count_drop(ring, DROP_QUEUE_FULL, 1, COUNTED);
            return shed;
        }
    Queue *queue = &ring->objects[lane];
    if ((full && !(ring->encodes && has_credit(ring, 0, 1, lane))) || !queue_reserve(queue))
        count_drop(ring, DROP_QUEUE_FULL, 1, 0);
    else {
        *queue_at(queue, queue->length++) =
            (Entry){.object = Py_NewRef(object), .number = ring->objects_added++, .size = (uint32_t)size};
        ring->waiting_bytes += size;
        ring->used_bytes += size;
        count_queued(ring, 1, lane, 0);
    }
    return NULL;
}

Push ring_push_object(Ring *ring, PyObject *object, size_t size, int lane, int flags)
{
    Push result = PUSH_DONE;
    for (int may_start = 1; ring->generation == fork_generation;) {
        PyObject *shed = NULL;
        bool unattended;
        Py_BEGIN_CRITICAL_SECTION(ring);
        if (!(unattended = may_start && !ring->attended))
            shed = offer_object(ring, object, size, lane, flags, &result);
        Py_END_CRITICAL_SECTION();
        if (shed)
            Py_DECREF(shed);
        else if (!unattended)
            break;
        else if ((may_start = start_builder(ring)) < 0)
            return PUSH_FAILED;
    }
    return result;
}

PyObject *ring_unhold(Ring *ring, size_t keep, int *lane)
{
    PyObject *object = NULL;
    Py_BEGIN_CRITICAL_SECTION(ring);
    if (object_count(ring) > keep) {
        *lane = oldest_lane(ring);
        object = pop_object(ring, *lane);
        ring->in_transit++;
    }
    Py_END_CRITICAL_SECTION();
    return object;
}

void ring_transit_done(Ring *ring)
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->in_transit--;
    Py_END_CRITICAL_SECTION();
}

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
    for (int lane; taken < most && (lane = oldest_lane(ring)) >= 0; taken++) {
        Py_ssize_t next = queue_at(&ring->objects[lane], 0)->size;
        if (taken && size + next > most_bytes)
            break;
        size += next;
        PyList_SET_ITEM(objects, taken, pop_object(ring, lane));
    }
    ring->store_bytes += (size_t)size;
    ring->store_items += (size_t)taken;
    Py_END_CRITICAL_SECTION();
    Py_SET_SIZE(objects, taken);
    return Py_BuildValue("Nn", objects, size);
}

static PyObject *Ring_append(Ring *ring, PyObject *args)
{
    Origin *origin;
    const char *body;
    Py_ssize_t size, count;
    int lane, reserved;
    if (!PyArg_ParseTuple(args, "O!y#nip", &OriginType, &origin, &body, &size, &count, &lane, &reserved))
        return NULL;
    if (count < 1 || lane < 0 || lane >= LANES)
        return PyErr_Format(PyExc_ValueError, "bad count or lane");
    Push result = ring_push(ring, origin, (const uint8_t *)body, (size_t)size, (size_t)count, lane, reserved ? RESERVED : 0);
    return result == PUSH_FAILED ? NULL : PyBool_FromLong(result == PUSH_DONE);
}

static PyObject *Ring_state(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    unsigned long long items, bytes, held, in_transit, first, next, used;
    bool over;
    int lowest = LANE_LOW;
    Py_BEGIN_CRITICAL_SECTION(ring);
    while (lowest > LANE_HIGH && !ring->lane_items[lowest])
        lowest--;
    int lane = oldest_lane(ring);
    items = ring->items;
    bytes = ring->waiting_bytes;
    held = object_count(ring);
    in_transit = ring->in_transit;
    next = ring->encodes ? ring->records_taken + ring->encoded.length : ring->objects_added;
    first = ring->encodes ? ring->records_taken : lane < 0 ? next : queue_at(&ring->objects[lane], 0)->number;
    used = ring->used_bytes + ring->store_bytes;
    over = used > ring->max_bytes || items + ring->store_items > ring->max_items;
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
    int lane;
    if (!PyArg_ParseTuple(args, "nni", &bytes, &items, &lane))
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->store_bytes = (size_t)bytes;
    ring->store_items = (size_t)items;
    ring->store_lane = lane;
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

static PyObject *Ring_attend(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    bool was_attended;
    Py_BEGIN_CRITICAL_SECTION(ring);
    was_attended = ring->attended;
    ring->attended = true;
    Py_END_CRITICAL_SECTION();
    return PyBool_FromLong(!was_attended);
}

static PyObject *Ring_leave(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->attended = false;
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
    static char *names[] = {"bell", "encodes", "blocks", "max_bytes", "max_items", "grow", "start", NULL};
    static uint64_t rings;
    PyObject *bell, *grow = Py_None, *start = Py_None;
    int encodes = true, blocks = false;
    Py_ssize_t max_bytes = 0, max_items = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!|$ppnnOO", names, &BellType, &bell, &encodes, &blocks, &max_bytes,
                                     &max_items, &grow, &start))
        return NULL;
    if (max_bytes < 1 || max_items < 1)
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
    ring->bell = (Bell *)Py_NewRef(bell);
    ring->grow = grow == Py_None ? NULL : Py_NewRef(grow);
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
    Py_VISIT(ring->start);
    for (int lane = 0; lane < LANES; lane++)
        for (size_t i = 0; i < ring->objects[lane].length; i++)
            Py_VISIT(queue_at(&ring->objects[lane], i)->object);
    return 0;
}

static int Ring_clear(Ring *ring)
{
    if (ring->generation != fork_generation)
        return 0;
    Py_CLEAR(ring->grow);
    Py_CLEAR(ring->start);
    for (int lane; (lane = oldest_lane(ring)) >= 0;) {
        PyObject *object = pop_object(ring, lane);
        Py_DECREF(object);
    }
    return 0;
}

static void Ring_dealloc(Ring *ring)
{
    PyObject_GC_UnTrack(ring);
    if (ring->generation == fork_generation) {
        Ring_clear(ring);
        for (size_t i = 0; i < ring->encoded.length; i++)
            Py_DECREF(queue_at(&ring->encoded, i)->origin);
        PyMem_RawFree(ring->encoded.entries);
        for (int lane = 0; lane < LANES; lane++)
            PyMem_RawFree(ring->objects[lane].entries);
        segments_free(ring);
        Py_XDECREF(ring->bell);
    }
    Py_TYPE(ring)->tp_free(ring);
}

PyTypeObject RingType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "batchproc._native.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = Ring_new,
    .tp_dealloc = (destructor)Ring_dealloc,
    .tp_traverse = (traverseproc)Ring_traverse,
    .tp_clear = (inquiry)Ring_clear,
    .tp_methods = (PyMethodDef[]){
        {"origin", METHOD(Ring_origin), METH_VARARGS, NULL},
        {"append", METHOD(Ring_append), METH_VARARGS, NULL},
        {"take", METHOD(Ring_take), METH_VARARGS, NULL},
        {"take_objects", METHOD(Ring_take_objects), METH_VARARGS, NULL},
        {"state", METHOD(Ring_state), METH_NOARGS, NULL},
        {"counts", METHOD(Ring_counts), METH_NOARGS, NULL},
        {"charge", METHOD(Ring_charge), METH_VARARGS, NULL},
        {"arm", METHOD(Ring_arm), METH_VARARGS, NULL},
        {"watch_for_loss", METHOD(Ring_watch_for_loss), METH_NOARGS, NULL},
        {"attend", METHOD(Ring_attend), METH_NOARGS, NULL},
        {"leave", METHOD(Ring_leave), METH_NOARGS, NULL},
        {"close", METHOD(Ring_close), METH_NOARGS, NULL},
        {"add_segment", METHOD(Ring_add_segment), METH_VARARGS, NULL},
        {"disown_segments", METHOD(Ring_disown_segments), METH_NOARGS, NULL},
        {"trim", METHOD(Ring_trim), METH_O, NULL},
        {"sync", METHOD(Ring_sync), METH_NOARGS, NULL},
        {0},
    },
};

int ring_init(PyObject *module)
{
    return PyModule_AddType(module, &RingType) < 0 || PyModule_AddType(module, &OriginType) < 0 ||
                   PyModule_AddType(module, &ChunkType) < 0
               ? -1
               : 0;
}

/* Pushing: what the ring takes, what it counts, and when it wakes the builder. */
#include "queue/ring.h"
#include "os/interrupts.h"
#include "queue/checksum.h"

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

void wake_if_due(Ring *ring)
{
    if (ring->items >= ring->wake_items || ring->waiting_bytes >= ring->wake_bytes) {
        ring->wake_items = ring->wake_bytes = SIZE_MAX;
        notify(ring->notifier);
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
        notify(ring->notifier);
    }
}

/* Locked. */
static void count_queued(Ring *ring, size_t count, int priority, int flags)
{
    if (!(flags & COUNTED))
        ring->received += count;
    ring->items += count;
    ring->priority_items[priority] += count;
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
    return within_budget(ring, cost) && (items + count <= ring->max_items || items == 0);
}

/* Locked. Only the builder can drop encoded data to make room, and a producer must not wait for it. So a full ring
 * may go a little over its limits, and much further if the new record outranks one that the builder can drop. */
static bool has_credit(Ring *ring, size_t cost, size_t count, int priority)
{
    size_t outranked = 0;
    for (int lower = priority + 1; lower < PRIORITIES; lower++)
        outranked += ring->priority_items[lower];
    bool outranks = outranked || priority < ring->store_priority;
    size_t bytes = outranks ? Py_MAX(ring->max_bytes / 8, MIN_URGENT_CREDIT) : ring->max_bytes / 32;
    /* Batches whose attempts fail rejoin the store's count, which may then be several times the limit. */
    size_t items = outranks ? ring->items - outranked : ring->items + ring->store_items;
    return ring->used_bytes + ring->store_bytes + cost <= ring->max_bytes + bytes && items + count <= ring->max_items;
}

/* Locked. Our own threads make the room that a blocked producer waits for, so they never wait for it. Nor does a
 * record that was accepted before the ring closed, since the shutdown is waiting for that. */
static bool exempt(Ring *ring, int flags)
{
    return flags & RESERVED || (ring->blocks && (on_own_thread() || (ring->closed && flags & COUNTED)));
}

/* Locked. Whether the record may be queued; if not, *result says what became of it. */
static bool admit(Ring *ring, size_t size, size_t count, int priority, int flags, Push *result)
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
    else if (!ring->blocks && has_credit(ring, cost, count, priority)) {
        ring->wake_items = 0;
        return true;
    }
    count_drop(ring, reason, count, flags);
    return false;
}

/* Calls `start`. 1 if the ring has a builder, 0 if no thread can be started, -1 with an exception set. */
static int start_builder(Ring *ring)
{
    PyObject *started = ring->start ? call_back(ring->start, NULL, "()") : Py_NewRef(Py_False);
    int result = started ? started == Py_True : -1;
    Py_XDECREF(started);
    return result;
}

Push ring_push(Ring *ring, ResourceScope *rs, const uint8_t *body, size_t size, size_t count, int priority, int flags,
               HeldSlot *held)
{
    if (rs->ring_id != ring->id || size > INT32_MAX || count >= 1 << 30) {
        PyErr_SetString(PyExc_ValueError, "the record is too large, or its ResourceScope is another ring's");
        return PUSH_FAILED;
    }
    uint32_t crc = ring->grow ? crc32c(0, body, size) : 0;
    for (bool heap = !ring->grow, may_start = true;;) {
        if (ring->generation != fork_generation) /* a callback has forked, and the mappings are the parent's */
            return PUSH_DONE;
        Push result = PUSH_DONE;
        bool needs_builder;
        bool finished = true;
        Py_BEGIN_CRITICAL_SECTION(ring);
        needs_builder = may_start && !ring->has_builder;
        if (!needs_builder && admit(ring, size, count, priority, flags, &result)) {
            Entry entry = {.resource_scope = rs, .size = (uint32_t)size, .count = (uint32_t)count,
                           .priority = (uint32_t)priority};
            if (queue_reserve(&ring->encoded) && segment_write(ring, &entry, body, crc, heap)) {
                if (held)
                    slot_release(&ring->slots, held);
                Py_INCREF(rs);
                *queue_at(&ring->encoded, ring->encoded.length++) = entry;
                ring->waiting_bytes += size;
                ring->used_bytes += entry_cost(size);
                count_queued(ring, count, priority, flags);
            }
            else if (heap || ring->encoded.length == ring->encoded.capacity)
                count_drop(ring, DROP_QUEUE_FULL, count, flags);
            else
                finished = false;
        }
        Py_END_CRITICAL_SECTION();
        if (needs_builder) {
            int started = start_builder(ring);
            if (started < 0)
                return PUSH_FAILED;
            may_start = started;
            continue;
        }
        if (finished)
            return result;
        PyObject *grew = call_back(ring->grow, NULL, "(On)", ring, (Py_ssize_t)segment_need(rs, size));
        if (!grew)
            return PUSH_FAILED;
        heap = grew != Py_True;
        Py_DECREF(grew);
    }
}

PyObject *pop_object(Ring *ring, int priority)
{
    ring->items--;
    ring->priority_items[priority]--;
    Entry entry = queue_pop(&ring->objects[priority]);
    ring->waiting_bytes -= entry.size;
    ring->used_bytes -= entry.size;
    return entry.object;
}

int oldest_priority(Ring *ring)
{
    int oldest = -1;
    for (int priority = 0; priority < PRIORITIES; priority++)
        if (ring->objects[priority].length &&
            (oldest < 0 || queue_at(&ring->objects[priority], 0)->number < queue_at(&ring->objects[oldest], 0)->number))
            oldest = priority;
    return oldest;
}

size_t object_count(Ring *ring)
{
    Queue *queues = ring->objects;
    return queues[PRIORITY_HIGH].length + queues[PRIORITY_NORMAL].length + queues[PRIORITY_LOW].length;
}

/* Locked. Queues the object or counts its loss, unless another must be dropped first: that one is returned. */
static PyObject *offer_object(Ring *ring, PyObject *object, size_t size, int priority, int flags, Push *result)
{
    bool over_budget = size && !within_budget(ring, size);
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
    for (int victim = PRIORITY_LOW; full && victim >= priority; victim--)
        if (ring->objects[victim].length && shedding_helps) {
            PyObject *shed = pop_object(ring, victim);
            count_drop(ring, DROP_QUEUE_FULL, 1, COUNTED);
            return shed;
        }
    Queue *queue = &ring->objects[priority];
    if ((full && !(ring->encodes && has_credit(ring, 0, 1, priority))) || !queue_reserve(queue))
        count_drop(ring, DROP_QUEUE_FULL, 1, 0);
    else {
        *queue_at(queue, queue->length++) =
            (Entry){.object = Py_NewRef(object), .number = ring->objects_added++, .size = (uint32_t)size};
        ring->waiting_bytes += size;
        ring->used_bytes += size;
        count_queued(ring, 1, priority, 0);
    }
    return NULL;
}

Push ring_push_object(Ring *ring, PyObject *object, size_t size, int priority, int flags)
{
    Push result = PUSH_DONE;
    for (int may_start = 1; ring->generation == fork_generation;) {
        PyObject *shed = NULL;
        bool needs_builder;
        Py_BEGIN_CRITICAL_SECTION(ring);
        if (!(needs_builder = may_start && !ring->has_builder))
            shed = offer_object(ring, object, size, priority, flags, &result);
        Py_END_CRITICAL_SECTION();
        if (shed)
            Py_DECREF(shed);
        else if (!needs_builder)
            break;
        else if ((may_start = start_builder(ring)) < 0)
            return PUSH_FAILED;
    }
    return result;
}

PyObject *ring_pop_held(Ring *ring, size_t keep, int *priority)
{
    PyObject *object = NULL;
    Py_BEGIN_CRITICAL_SECTION(ring);
    if (object_count(ring) > keep) {
        *priority = oldest_priority(ring);
        object = pop_object(ring, *priority);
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

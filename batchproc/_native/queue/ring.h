/* The bounded queue between the application's threads and the builder.
 *
 * Encoded records lie in segments, which are mapped files or heap blocks, and a circular index
 * keeps their order. SDK objects wait in one circular queue per priority. A ring for OTLP uses both: there,
 * objects are records that cannot be encoded yet.
 *
 * Every mutable field is guarded by the ring's critical section. "Locked" means that the caller is in it. */
#pragma once

#include "os/mappings.h"
#include "os/threads.h"
#include "queue/slots.h"

typedef struct Ring Ring;
struct Codec;

typedef struct Segment {
    struct Segment *next;
    uint8_t *data;
    size_t size, start, used; /* records go between start and size */
    size_t live;              /* records not yet released; at 0 the segment may be reused */
    PyObject *path;           /* NULL on the heap */
    Mapping *mapping;         /* likewise */
    bool unsynced;
    bool disowned; /* its file has been deleted or has failed, so it takes no more records */
} Segment;

/* The encoded resource and scope that many records share. It belongs to one ring, whose critical section guards it. */
typedef struct ResourceScope {
    PyObject_HEAD
    PyObject *head;  /* bytes: the resource, or the tenant of whole requests */
    PyObject *scope; /* bytes, or None for whole requests */
    uint64_t ring_id;
    uint64_t epoch; /* `frame` is valid while this equals the ring's `epoch` */
    size_t frame;   /* the offset of its frame in the active segment */
    uint64_t take;  /* `group` is valid while this equals the ring's `takes` */
    uint32_t group[PRIORITIES]; /* its groups in the chunk that is being filled */
} ResourceScope;

typedef struct {
    union {
        ResourceScope *resource_scope; /* owned, while an encoded record is in the ring */
        PyObject *object;              /* owned */
        uint32_t group;                /* in a chunk */
    };
    union {
        uint8_t *body;
        uint64_t number; /* an object's place in arrival order */
    };
    Segment *segment;
    uint32_t size;
    uint32_t count : 30, priority : 2;
} Entry;

typedef struct {
    Entry *entries;
    size_t first, length, capacity; /* capacity is 0 or a power of two */
} Queue;

static inline Entry *queue_at(Queue *queue, size_t index)
{
    return &queue->entries[(queue->first + index) & (queue->capacity - 1)];
}

static inline Entry queue_pop(Queue *queue)
{
    Entry entry = *queue_at(queue, 0);
    queue->first++;
    queue->length--;
    return entry;
}

/* What an encoded record is charged against the memory budget. */
static inline size_t entry_cost(size_t size)
{
    return size + sizeof(Entry);
}

/* The order is that of Ring.counts() and of pipeline/ledger.py. */
typedef enum { DROP_QUEUE_FULL, DROP_TOO_LARGE, DROP_UNENCODABLE, DROP_SHUT_DOWN, DROP_REASONS } Drop;

/* Why `grow_slots` gave no file. It is not asked again before the next heartbeat. */
typedef enum { NOT_REFUSED, AT_THE_BOUND, NO_FILES } Refusal;

/* queue/open_spans.h has its functions. */
typedef struct {
    struct OpenSpan **buckets; /* NULL until the first span */
    size_t count;
    uint64_t untracked, beats, idle_beats;
    bool watched; /* heartbeats have been arranged */
    bool stopped; /* no span is added or stored any more */
    Refusal refusal;
} OpenTable;

struct Ring {
    PyObject_HEAD
    /* Fixed at construction. */
    uint64_t id;
    unsigned long generation;
    bool encodes, blocks;
    size_t max_bytes, max_items;
    size_t min_items; /* this many records are taken even over `max_bytes` */
    Notifier *notifier;
    PyObject *grow;  /* called to add a mapped segment; NULL if the ring uses only the heap */
    PyObject *grow_slots; /* called to add a file for open spans; NULL if they are kept only in memory */
    PyObject *start; /* called to start a builder thread, before a record joins a ring that has none */

    bool closed;
    bool has_builder; /* a builder thread is running, or is being started */
    Queue encoded, objects[PRIORITIES];
    uint64_t records_taken, objects_added, takes;
    size_t items, priority_items[PRIORITIES], waiting_bytes; /* of what has not been taken */
    size_t in_transit; /* objects that were removed to be encoded */
    size_t used_bytes; /* what the records that have not been taken are charged */
    size_t store_bytes, store_items;
    int store_priority; /* the lowest priority that the store could shed */
    size_t wake_items, wake_bytes;
    bool wake_on_loss;
    uint64_t received, dropped[DROP_REASONS];

    size_t details_bytes; /* of the last span whose details estimate.c measured */
    uint32_t similar_spans, random; /* how many in a row were about that size, and the sampler's generator */

    Segment *segments, *active;
    uint64_t epoch; /* changes whenever ResourceScopes must be written again */
    size_t epoch_start;
    PyObject *written_head; /* the resource most recently written in this epoch */
    size_t written_head_frame;

    OpenTable open;
    Slots slots;
};

/* Locked. Whether the memory budget allows `cost` more bytes. */
static inline bool within_budget(Ring *ring, size_t cost)
{
    return ring->used_bytes + ring->store_bytes + cost <= ring->max_bytes ||
           (ring->items + ring->store_items < ring->min_items && cost <= ring->max_bytes);
}

extern PyTypeObject RingType, ResourceScopeType, ChunkType;

/* push.c. These are not locked unless they say so. */

typedef enum {
    PUSH_FAILED = -1, /* an exception is set, and nothing was counted */
    PUSH_DONE,        /* queued, or counted as dropped */
    PUSH_WAIT,        /* a blocking ring is full, and nothing was counted */
} Push;

enum {
    COUNTED = 1,  /* it came from ring_pop_held, so it was received then, even if the ring has since closed */
    NO_WAIT = 2,  /* drop it rather than return PUSH_WAIT */
    RESERVED = 4, /* the caller has checked for room */
};

/* May call `start` and `grow`, and so run Python code. If the record is of a span that has `held` a slot while it was
 * open, that is settled before the builder can see the record. */
Push ring_push(Ring *ring, ResourceScope *rs, const uint8_t *body, size_t size, size_t count, int priority, int flags,
               HeldSlot *held);

/* Queues a new reference to the object, charged as `size` bytes. May call `start` or free other objects,
 * and so run Python code. */
Push ring_push_object(Ring *ring, PyObject *object, size_t size, int priority, int flags);

/* Removes the oldest object if more than `keep` wait, else returns NULL. The caller owns it, and must
 * push or drop it as COUNTED and then call ring_transit_done. */
PyObject *ring_pop_held(Ring *ring, size_t keep, int *priority);
void ring_transit_done(Ring *ring);

void ring_drop(Ring *ring, Drop reason, int flags);
bool ring_is_closed(Ring *ring);

/* Locked. Notifying may suspend the critical section, so this and its callers come last in one. */
void wake_if_due(Ring *ring);

/* Locked. */
size_t object_count(Ring *ring);
int oldest_priority(Ring *ring);                /* of the object that has waited longest, or -1 */
PyObject *pop_object(Ring *ring, int priority); /* the caller owns the result */

/* sdk/estimate.c */

/* Not locked. Roughly how many bytes of memory the record holds. -1 with the application's exception set. */
Py_ssize_t estimate_record(Ring *ring, struct Codec *codec, PyObject *record);

/* segments.c */

/* Locked. The room that a record could need in a mapped segment. */
size_t segment_need(ResourceScope *rs, size_t size);

/* Locked. Copies a record into a segment, and fills in the entry's body and segment. Returns false if that
 * takes a new segment and either `heap` is false or memory has run out. `crc` is the body's. */
bool segment_write(Ring *ring, Entry *entry, const uint8_t *body, uint32_t crc, bool heap);

/* Locked. Whether the segment's records would survive the process. */
bool segment_is_durable(Segment *segment);

/* Locked. Gives up one record's room. */
void segment_release(Ring *ring, Entry *entry);

void segments_free(Ring *ring);
PyObject *Ring_add_segment(Ring *ring, PyObject *args);
PyObject *Ring_disown_segments(Ring *ring, PyObject *ignored);
PyObject *Ring_stop_tracking(Ring *ring, PyObject *empties);
PyObject *Ring_trim(Ring *ring, PyObject *keep);
PyObject *Ring_sync(Ring *ring, PyObject *ignored);

/* chunk.c */

PyObject *Ring_take(Ring *ring, PyObject *args);
PyObject *Ring_resource_scope(Ring *ring, PyObject *args);

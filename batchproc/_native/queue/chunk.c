/* A Chunk is the oldest encoded records, taken from the ring and grouped by ResourceScope. Python lays out
 * the requests; the records are copied once, straight into them. Their space in the ring is freed on release. */
#include "proto/wire.h"
#include "queue/frames.h"
#include "queue/ring.h"

#include <structmember.h>

enum {
    RECORD_TAG = DELIMITED(2), /* ScopeSpans.spans and ScopeLogs.log_records */
    ENVELOPE_BYTES = 12,       /* the tags and lengths around one resource and scope */
};

typedef struct {
    ResourceScope *resource_scope; /* owned */
    size_t count, size;
    int priority; /* the lowest priority among its records */
    bool released;
} Group;

/* Once it is shared, only `released` changes, under the chunk's critical section. */
typedef struct {
    PyObject_HEAD
    Ring *ring;
    Entry *entries;
    Group *groups;
    size_t length, group_count;
    Py_ssize_t damaged; /* records that were discarded because their file had been truncated or overwritten */
    bool mapped, in_files;
} Chunk;

static size_t encoded_size(ResourceScope *rs, size_t size)
{
    return rs->scope == Py_None ? size : field_size(size);
}

static size_t envelope_size(ResourceScope *rs)
{
    if (rs->scope == Py_None)
        return 0;
    return (size_t)(PyBytes_GET_SIZE(rs->head) + PyBytes_GET_SIZE(rs->scope)) + ENVELOPE_BYTES;
}

/* Locked. Removes the oldest record from the ring's queue and from its counts. */
static Entry pop_record(Ring *ring)
{
    Entry entry = queue_pop(&ring->encoded);
    ring->records_taken++;
    ring->items -= entry.count;
    ring->priority_items[entry.priority] -= entry.count;
    ring->waiting_bytes -= entry.size;
    ring->used_bytes -= entry_cost(entry.size);
    Py_DECREF(entry.resource_scope);
    return entry;
}

/* Locked. Takes at least one record if there is one. */
static bool fill(Chunk *chunk, Ring *ring, size_t max_items, size_t max_bytes, bool by_priority)
{
    size_t most = Py_MIN(Py_MIN(ring->encoded.length, max_items), max_bytes), items = 0, bytes = 0;
    chunk->entries = PyMem_RawMalloc(most * sizeof(Entry));
    chunk->groups = PyMem_RawMalloc(most * sizeof(Group));
    if (!chunk->entries || !chunk->groups)
        return false;
    ring->takes++;
    while (chunk->length < most) {
        Entry *next = queue_at(&ring->encoded, 0);
        ResourceScope *rs = next->resource_scope;
        if (rs->take != ring->takes) {
            rs->take = ring->takes;
            memset(rs->group, 0xFF, sizeof rs->group);
        }
        uint32_t *index = &rs->group[by_priority ? next->priority : 0];
        size_t size = encoded_size(rs, next->size);
        bool mapped = segment_is_durable(next->segment);
        bytes += size + (*index == UINT32_MAX ? envelope_size(rs) : 0);
        if (chunk->length && (bytes > max_bytes || items + next->count > max_items || mapped != chunk->mapped))
            break;
        chunk->mapped = mapped;
        chunk->in_files |= next->segment->path != NULL;
        if (*index == UINT32_MAX) {
            *index = (uint32_t)chunk->group_count++;
            chunk->groups[*index] = (Group){.resource_scope = (ResourceScope *)Py_NewRef(rs)};
        }
        Group *group = &chunk->groups[*index];
        group->count += next->count;
        group->size += size;
        group->priority = Py_MAX(group->priority, (int)next->priority);
        items += next->count;
        /* From now on the record counts against the store's share of the budget. */
        ring->store_bytes += entry_cost(next->size);
        ring->store_priority = Py_MAX(ring->store_priority, (int)next->priority);
        chunk->entries[chunk->length] = pop_record(ring);
        chunk->entries[chunk->length++].group = *index;
    }
    ring->store_items += items;
    return true;
}

PyObject *Ring_take(Ring *ring, PyObject *args)
{
    Py_ssize_t max_items, max_bytes;
    int by_priority;
    if (!PyArg_ParseTuple(args, "nnp", &max_items, &max_bytes, &by_priority))
        return NULL;
    if (max_items < 1 || max_bytes < 1)
        return PyErr_Format(PyExc_ValueError, "a chunk's limits must be positive");
    Chunk *chunk = (Chunk *)ChunkType.tp_alloc(&ChunkType, 0);
    if (!chunk)
        return NULL;
    chunk->ring = (Ring *)Py_NewRef(ring);
    bool filled;
    Py_BEGIN_CRITICAL_SECTION(ring);
    filled = fill(chunk, ring, (size_t)max_items, (size_t)max_bytes, by_priority);
    Py_END_CRITICAL_SECTION();
    if (filled)
        return (PyObject *)chunk;
    Py_DECREF(chunk);
    return PyErr_NoMemory();
}

static PyObject *Chunk_groups(Chunk *chunk, PyObject *Py_UNUSED(ignored))
{
    PyObject *groups = PyList_New(0);
    for (size_t i = 0; groups && i < chunk->group_count; i++) {
        Group *group = &chunk->groups[i];
        ResourceScope *rs = group->resource_scope;
        if (list_append_new(groups, Py_BuildValue("OOinn", rs->head, rs->scope, group->priority,
                                                  (Py_ssize_t)group->count, (Py_ssize_t)group->size)) < 0)
            Py_CLEAR(groups);
    }
    return groups;
}

/* Checks a layout, and returns its size and a zeroed cursor for each group. NULL with an exception set. */
static uint8_t **check_layout(Chunk *chunk, PyObject *layout, size_t *size)
{
    if (!PyTuple_Check(layout) || chunk->ring->generation != fork_generation) {
        PyErr_SetString(PyExc_TypeError, "a layout is a tuple, for a chunk of this process");
        return NULL;
    }
    if (chunk->ring->grow) /* the caller is about to touch the records */
        mappings_guard();
    *size = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(layout); i++) {
        PyObject *part = PyTuple_GET_ITEM(layout, i);
        if (PyBytes_Check(part))
            *size += (size_t)PyBytes_GET_SIZE(part);
        else if (PyLong_AsSize_t(part) < chunk->group_count)
            *size += chunk->groups[PyLong_AsSize_t(part)].size;
        else {
            PyErr_SetString(PyExc_ValueError, "a layout holds bytes and the numbers of groups");
            return NULL;
        }
    }
    uint8_t **cursors = PyMem_RawCalloc(chunk->group_count, sizeof *cursors);
    if (!cursors)
        PyErr_NoMemory();
    return cursors;
}

static PyObject *Chunk_render(Chunk *chunk, PyObject *layout)
{
    size_t size;
    uint8_t **cursors = check_layout(chunk, layout, &size);
    PyObject *request = cursors ? PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size) : NULL;
    bool valid = true;
    /* The chunk's own lock keeps release out, and leaves producers free to use the ring. */
    Py_BEGIN_CRITICAL_SECTION(chunk);
    uint8_t *at = request ? (uint8_t *)PyBytes_AS_STRING(request) : NULL;
    for (Py_ssize_t i = 0; request && i < PyTuple_GET_SIZE(layout); i++) {
        PyObject *part = PyTuple_GET_ITEM(layout, i);
        if (PyBytes_Check(part)) {
            memcpy(at, PyBytes_AS_STRING(part), (size_t)PyBytes_GET_SIZE(part));
            at += PyBytes_GET_SIZE(part);
            continue;
        }
        size_t index = PyLong_AsSize_t(part);
        valid &= !cursors[index] && !chunk->groups[index].released;
        cursors[index] = at;
        at += chunk->groups[index].size;
    }
    for (size_t i = 0; request && valid && i < chunk->length; i++) {
        Entry *entry = &chunk->entries[i];
        if (!(at = cursors[entry->group]))
            continue;
        if (chunk->groups[entry->group].resource_scope->scope != Py_None)
            at = put_header(at, RECORD_TAG, entry->size);
        memcpy(at, entry->body, entry->size);
        cursors[entry->group] = at + entry->size;
    }
    Py_END_CRITICAL_SECTION();
    PyMem_RawFree(cursors);
    if (valid)
        return request;
    Py_DECREF(request);
    return PyErr_Format(PyExc_ValueError, "a group was repeated, or has been released");
}

static PyObject *Chunk_release(Chunk *chunk, PyObject *layout)
{
    size_t size;
    uint8_t **chosen = check_layout(chunk, layout, &size);
    if (!chosen)
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(chunk);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(layout); i++) {
        PyObject *part = PyTuple_GET_ITEM(layout, i);
        Group *group = PyBytes_Check(part) ? NULL : &chunk->groups[PyLong_AsSize_t(part)];
        if (group && !group->released) {
            group->released = true;
            chosen[group - chunk->groups] = (uint8_t *)group;
        }
    }
    Py_END_CRITICAL_SECTION();
    Py_BEGIN_CRITICAL_SECTION(chunk->ring);
    for (size_t i = 0; i < chunk->length; i++)
        if (chosen[chunk->entries[i].group])
            segment_release(chunk->ring, &chunk->entries[i]);
    Py_END_CRITICAL_SECTION();
    PyMem_RawFree(chosen);
    Py_RETURN_NONE;
}

/* Only for the thread that took the chunk, before it has shared it. */
static PyObject *Chunk_discard_damaged(Chunk *chunk, PyObject *Py_UNUSED(ignored))
{
    Ring *ring = chunk->ring;
    if (!ring->grow || ring->generation != fork_generation)
        Py_RETURN_FALSE;
    mappings_guard();
    size_t kept = 0, length;
    Py_BEGIN_CRITICAL_SECTION(ring);
    length = chunk->length;
    for (size_t i = 0; i < length; i++) {
        Entry *entry = &chunk->entries[i];
        Group *group = &chunk->groups[entry->group];
        if (group->released || !entry->segment->path ||
            frame_is_intact(entry->segment->data, entry->body, entry->size)) {
            chunk->entries[kept++] = *entry;
            continue;
        }
        group->count -= entry->count;
        group->size -= encoded_size(group->resource_scope, entry->size);
        chunk->damaged += entry->count;
        chunk->mapped = false;
        segment_release(ring, entry);
    }
    chunk->length = kept;
    Py_END_CRITICAL_SECTION();
    return PyBool_FromLong(kept < length);
}

static int Chunk_traverse(Chunk *chunk, visitproc visit, void *arg)
{
    Py_VISIT(chunk->ring);
    return 0;
}

/* Records that were never released stay in their file, for the next process. */
static void Chunk_dealloc(Chunk *chunk)
{
    PyObject_GC_UnTrack(chunk);
    for (size_t i = 0; i < chunk->group_count; i++)
        Py_DECREF(chunk->groups[i].resource_scope);
    PyMem_RawFree(chunk->entries);
    PyMem_RawFree(chunk->groups);
    Py_XDECREF(chunk->ring);
    Py_TYPE(chunk)->tp_free(chunk);
}

PyTypeObject ChunkType = {
    TYPE_HEAD(Chunk, Py_TPFLAGS_HAVE_GC),
    .tp_dealloc = (destructor)Chunk_dealloc,
    .tp_traverse = (traverseproc)Chunk_traverse,
    .tp_members = (PyMemberDef[]){
        {"mapped", T_BOOL, offsetof(Chunk, mapped), READONLY, NULL},
        {"in_files", T_BOOL, offsetof(Chunk, in_files), READONLY, NULL},
        {"damaged", T_PYSSIZET, offsetof(Chunk, damaged), READONLY, NULL},
        {0},
    },
    .tp_methods = (PyMethodDef[]){
        {"groups", METHOD(Chunk_groups), METH_NOARGS, NULL},
        {"discard_damaged", METHOD(Chunk_discard_damaged), METH_NOARGS, NULL},
        {"render", METHOD(Chunk_render), METH_O, NULL},
        {"release", METHOD(Chunk_release), METH_O, NULL},
        {0},
    },
};

PyObject *Ring_resource_scope(Ring *ring, PyObject *args)
{
    PyObject *head, *scope;
    if (!PyArg_ParseTuple(args, "OO", &head, &scope))
        return NULL;
    if (!PyBytes_CheckExact(head) || !(scope == Py_None || PyBytes_CheckExact(scope)))
        return PyErr_Format(PyExc_TypeError, "a ResourceScope is made of bytes");
    ResourceScope *rs = (ResourceScope *)ResourceScopeType.tp_alloc(&ResourceScopeType, 0);
    if (rs) {
        rs->head = Py_NewRef(head);
        rs->scope = Py_NewRef(scope);
        rs->ring_id = ring->id;
    }
    return (PyObject *)rs;
}

static void ResourceScope_dealloc(ResourceScope *rs)
{
    Py_DECREF(rs->head);
    Py_DECREF(rs->scope);
    Py_TYPE(rs)->tp_free(rs);
}

PyTypeObject ResourceScopeType = {
    TYPE_HEAD(ResourceScope, 0),
    .tp_dealloc = (destructor)ResourceScope_dealloc,
};

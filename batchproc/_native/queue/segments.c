/* The ring's memory: mapped files that outlive the process, or else heap blocks. */
#include "queue/frames.h"
#include "queue/ring.h"

enum {
    HEAP_SEGMENT = (256 << 10) - sizeof(Segment),
    /* ResourceScopes are written again after this many bytes, which bounds what damage to one can cost. */
    EPOCH_BYTES = 64 << 10,
};

/* Whole pages from the system, which go back to it when freed. What malloc frees after a burst stays resident. */
static PyObjectArenaAllocator page_allocator(void)
{
    PyObjectArenaAllocator pages;
    PyObject_GetArenaAllocator(&pages);
    return pages;
}

size_t segment_need(ResourceScope *rs, size_t size)
{
    size_t scope = rs->scope == Py_None ? 0 : (size_t)PyBytes_GET_SIZE(rs->scope);
    return FRAME_BEGUN_SIZE + frame_size((size_t)PyBytes_GET_SIZE(rs->head)) + frame_size(scope) + frame_size(size);
}

static bool fits(Segment *segment, Entry *entry)
{
    size_t need = segment->path ? segment_need(entry->resource_scope, entry->size) : entry->size;
    return segment->size - segment->used >= need;
}

static void begin_epoch(Ring *ring)
{
    ring->epoch++;
    ring->epoch_start = ring->active->used;
    Py_CLEAR(ring->written_head);
}

bool segment_is_durable(Segment *segment)
{
    return segment->path && !segment->disowned && !mapping_faulted(segment->mapping);
}

/* Locked. Empties a segment that holds nothing live. */
static void recycle(Segment *segment)
{
    if (segment->path) {
        mappings_guard();
        frames_wipe(segment->data + segment->start, segment->used - segment->start);
    }
    segment->used = segment->start;
}

static void deactivate(Ring *ring)
{
    if (ring->active && ring->active->live == 0)
        recycle(ring->active);
    ring->active = NULL;
}

/* Locked. Makes a segment with room for the entry the active one. */
static bool activate(Ring *ring, Entry *entry, bool heap)
{
    deactivate(ring);
    Segment *segment = ring->segments;
    while (segment && (segment->live || segment->disowned || !(segment->path || heap) || !fits(segment, entry)))
        segment = segment->next;
    if (!segment) {
        size_t size = Py_MAX(Py_MIN(HEAP_SEGMENT, ring->max_bytes / 16), entry->size);
        PyObjectArenaAllocator pages = page_allocator();
        if (!heap || !(segment = pages.alloc(pages.ctx, sizeof(Segment) + size)))
            return false;
        *segment = (Segment){.next = ring->segments, .data = (uint8_t *)(segment + 1), .size = size};
        ring->segments = segment;
    }
    ring->active = segment;
    begin_epoch(ring);
    return true;
}

/* Returns the new frame's offset. */
static size_t write_bytes(Segment *segment, int kind, size_t parent, PyObject *bytes)
{
    size_t offset = segment->used;
    frame_write_bytes(segment->data, offset, kind, parent, bytes);
    segment->used += frame_size((size_t)PyBytes_GET_SIZE(bytes));
    return offset;
}

static void write_resource_scope(Ring *ring, ResourceScope *rs)
{
    rs->epoch = ring->epoch;
    if (rs->scope == Py_None) {
        rs->frame = PyBytes_GET_SIZE(rs->head) ? write_bytes(ring->active, FRAME_TENANT, 0, rs->head) : 0;
        return;
    }
    if (ring->written_head != rs->head) {
        ring->written_head_frame = write_bytes(ring->active, FRAME_RESOURCE, 0, rs->head);
        Py_XSETREF(ring->written_head, Py_NewRef(rs->head));
    }
    rs->frame = write_bytes(ring->active, FRAME_SCOPE, ring->written_head_frame, rs->scope);
}

bool segment_write(Ring *ring, Entry *entry, const uint8_t *body, uint32_t crc, bool heap)
{
    if (!(ring->active && fits(ring->active, entry)) && !activate(ring, entry, heap))
        return false;
    Segment *segment = entry->segment = ring->active;
    segment->live++;
    if (!segment->path) {
        entry->body = memcpy(segment->data + segment->used, body, entry->size);
        segment->used += entry->size;
        return true;
    }
    ResourceScope *rs = entry->resource_scope;
    mappings_guard();
    if (segment->used == segment->start)
        segment->used += frame_begun(segment->data, segment->used);
    if (segment->used - ring->epoch_start > EPOCH_BYTES)
        begin_epoch(ring);
    if (rs->epoch != ring->epoch) {
        size_t before = segment->used;
        write_resource_scope(ring, rs);
        ring->epoch_start += segment->used - before; /* or a large resource would be written for every record */
    }
    int kind = rs->scope == Py_None ? FRAME_REQUEST : FRAME_RECORD;
    frame_write(segment->data, segment->used, kind, rs->frame, entry->priority, body, entry->size, crc);
    entry->body = segment->data + segment->used + FRAME_HEAD;
    segment->used += frame_size(entry->size);
    segment->unsynced = true;
    if (!mapping_faulted(segment->mapping))
        return true;
    /* The file no longer backs this segment, so write the record again in another. */
    segment->disowned = true;
    segment_release(ring, entry);
    deactivate(ring);
    return segment_write(ring, entry, body, crc, heap);
}

void segment_release(Ring *ring, Entry *entry)
{
    Segment *segment = entry->segment;
    if (segment->path)
        frame_settle(entry->body);
    if (--segment->live)
        return;
    if (segment != ring->active)
        recycle(segment);
    else if (!segment->path) /* so that the next record asks for a mapped one again */
        deactivate(ring);
}

static void segment_free(Segment *segment)
{
    if (segment->path) {
        mapping_close(segment->mapping);
        Py_DECREF(segment->path);
        PyMem_RawFree(segment);
    }
    else {
        PyObjectArenaAllocator pages = page_allocator();
        pages.free(pages.ctx, segment, sizeof(Segment) + segment->size);
    }
}

/* Locked. The files of open spans join the segments as disowned ones, which the next trim gives up. */
static void retire_slots(Ring *ring, bool emptied)
{
    for (Segment *file = slots_detach(&ring->slots, emptied), *next; file; file = next) {
        next = file->next;
        file->disowned = true;
        file->next = ring->segments;
        ring->segments = file;
    }
}

void segments_free(Ring *ring)
{
    retire_slots(ring, false);
    for (Segment *next; ring->segments; ring->segments = next) {
        next = ring->segments->next;
        segment_free(ring->segments);
    }
    Py_CLEAR(ring->written_head);
}

PyObject *Ring_add_segment(Ring *ring, PyObject *args)
{
    int fd;
    PyObject *path;
    const char *header;
    Py_ssize_t start, size;
    int for_slots;
    if (!PyArg_ParseTuple(args, "iUy#np", &fd, &path, &header, &start, &size, &for_slots))
        return NULL;
    if (start == 0 || start % 8 || size < start + 8 || size > INT32_MAX)
        return PyErr_Format(PyExc_ValueError, "bad segment header or size");
    Segment *segment = PyMem_RawMalloc(sizeof(Segment));
    if (!segment)
        return PyErr_NoMemory();
    uint8_t *data;
    Mapping *mapping;
    Py_BEGIN_ALLOW_THREADS
    if ((mapping = mapping_create(fd, (size_t)size, &data))) {
        mappings_guard();
        memcpy(data, header, (size_t)start);
        if (mapping_faulted(mapping)) {
            mapping_close(mapping);
            mapping = NULL;
            errno = EIO;
        }
    }
    Py_END_ALLOW_THREADS
    if (!mapping) {
        PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path);
        PyMem_RawFree(segment);
        return NULL;
    }
    Py_BEGIN_CRITICAL_SECTION(ring);
    Segment **list = for_slots ? &ring->slots.files : &ring->segments;
    *segment = (Segment){.next = *list, .data = data, .size = (size_t)size, .start = (size_t)start,
                         .used = (size_t)start, .path = Py_NewRef(path), .mapping = mapping};
    *list = segment;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

PyObject *Ring_disown_segments(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    deactivate(ring);
    retire_slots(ring, true);
    for (Segment *segment = ring->segments; segment; segment = segment->next)
        segment->disowned = true;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

PyObject *Ring_stop_tracking(Ring *ring, PyObject *empties)
{
    Py_BEGIN_CRITICAL_SECTION(ring);
    ring->open.stopped = true;
    if (empties == Py_True)
        retire_slots(ring, true);
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

/* It must not run during Ring_sync, which uses segments outside the lock. */
PyObject *Ring_trim(Ring *ring, PyObject *keep)
{
    Py_ssize_t spare = PyLong_AsSsize_t(keep);
    PyObject *paths = spare == -1 && PyErr_Occurred() ? NULL : PyList_New(0);
    if (!paths)
        return NULL;
    Segment *unwanted = NULL;
    Py_BEGIN_CRITICAL_SECTION(ring);
    if (ring->closed)
        deactivate(ring);
    if (!spare && !ring->slots.in_use && ring->slots.files && (ring->closed || ring->slots.files->next))
        retire_slots(ring, false); /* a single file is kept for the next span */
    for (Segment **link = &ring->segments, *segment; (segment = *link);) {
        if (segment->live || segment == ring->active ||
            (!segment->disowned && (spare -= (Py_ssize_t)segment->size) >= 0))
            link = &segment->next;
        else {
            *link = segment->next;
            segment->next = unwanted;
            unwanted = segment;
        }
    }
    Py_END_CRITICAL_SECTION();
    for (Segment *next; unwanted; unwanted = next) {
        next = unwanted->next;
        if (paths && unwanted->path && PyList_Append(paths, unwanted->path) < 0)
            Py_CLEAR(paths);
        segment_free(unwanted);
    }
    return paths;
}

PyObject *Ring_sync(Ring *ring, PyObject *Py_UNUSED(ignored))
{
    bool all_mapped = true;
    Segment *segment;
    Py_BEGIN_CRITICAL_SECTION(ring);
    segment = ring->segments; /* other threads only add segments at the head of the list */
    Py_END_CRITICAL_SECTION();
    for (; segment; segment = segment->next) {
        size_t size = 0;
        int status = 0;
        Py_BEGIN_CRITICAL_SECTION(ring);
        if (segment->live && segment->unsynced)
            size = segment->used;
        segment->unsynced = false;
        all_mapped &= segment_is_durable(segment) || !segment->live;
        Py_END_CRITICAL_SECTION();
        if (size) {
            Py_BEGIN_ALLOW_THREADS
            status = mapping_sync(segment->data, size);
            Py_END_ALLOW_THREADS
        }
        if (status < 0) {
            PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, segment->path);
            /* The system reports a failed write once, so a later sync of this file would prove nothing. */
            Py_BEGIN_CRITICAL_SECTION(ring);
            segment->disowned = true;
            if (segment == ring->active)
                deactivate(ring);
            Py_END_CRITICAL_SECTION();
            return NULL;
        }
    }
    return PyBool_FromLong(all_mapped);
}

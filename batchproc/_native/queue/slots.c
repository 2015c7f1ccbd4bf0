#include "queue/frames.h"
#include "queue/ring.h"

/* A slot's frames come after its size and its span's earliest end. The time of `Slots.alive` ends a file's header. */
enum { AT_SIZE = 0, AT_EARLIEST_END = 8, SLOT_HEAD = 16, ALIVE_SIZE = 8 };

struct Slot {
    Slot *next, *next_free;
    uint8_t *data;
    int order;         /* its size is SMALLEST_SLOT << order */
    ResourceScope *rs; /* owned: the one whose frames it has, or NULL */
    size_t scope, record; /* the offsets of those frames, after the slot's head */
    size_t size;          /* of the record's body */
    uint32_t crc;
};

static size_t bytes_size(PyObject *bytes)
{
    return (size_t)PyBytes_GET_SIZE(bytes);
}

size_t slot_need(ResourceScope *rs, size_t size)
{
    size_t need = SLOT_HEAD + frame_size(bytes_size(rs->head)) + frame_size(bytes_size(rs->scope)) + frame_size(size);
    size_t room = SMALLEST_SLOT;
    while (room < need)
        room *= 2;
    return room;
}

static Slot *pop_free(Slots *slots, int order)
{
    Slot *slot = slots->free[order];
    if (slot)
        slots->free[order] = slot->next_free;
    return slot;
}

static Slot *new_slot(Slots *slots, int order)
{
    size_t room = (size_t)SMALLEST_SLOT << order;
    Segment *file = slots->files;
    while (file && file->size - file->used < room)
        file = file->next;
    Slot *slot = file ? PyMem_RawMalloc(sizeof(Slot)) : NULL;
    if (slot) {
        *slot = (Slot){.next = slots->all, .data = file->data + file->used, .order = order};
        slots->all = slot;
        file->used += room;
        word_write(slot->data + AT_SIZE, room);
    }
    return slot;
}

static Slot *take_slot(Slots *slots, size_t room)
{
    int order = 0;
    while ((size_t)SMALLEST_SLOT << order < room)
        order++;
    Slot *slot = pop_free(slots, order);
    if (!slot)
        slot = new_slot(slots, order);
    while (!slot && ++order < SLOT_SIZES)
        slot = pop_free(slots, order);
    return slot;
}

static void write_resource_scope(Slot *slot, ResourceScope *rs)
{
    uint8_t *frames = slot->data + SLOT_HEAD;
    slot->scope = frame_size(bytes_size(rs->head));
    slot->record = slot->scope + frame_size(bytes_size(rs->scope));
    word_write(frames + slot->record, 0); /* or what an earlier span left there could pass for a frame */
    frame_write_bytes(frames, 0, FRAME_RESOURCE, 0, rs->head);
    frame_write_bytes(frames, slot->scope, FRAME_SCOPE, 0, rs->scope);
    Py_XSETREF(slot->rs, (ResourceScope *)Py_NewRef(rs));
}

static Slot *slot_of(Slots *slots, HeldSlot *held)
{
    return held->epoch == slots->epoch ? held->slot : NULL;
}

bool slot_write(Slots *slots, HeldSlot *held, ResourceScope *rs, const uint8_t *body, size_t size, uint32_t crc)
{
    Slot *old = slot_of(slots, held);
    if (old && old->rs == rs && old->size == size && old->crc == crc)
        return true;
    size_t room = slot_need(rs, size);
    if (!slots->files || room > LARGEST_SLOT)
        return false;
    mappings_guard();
    Slot *slot = take_slot(slots, room);
    if (!slot)
        return false;
    if (slot->rs != rs)
        write_resource_scope(slot, rs);
    if (old)
        memcpy(slot->data + AT_EARLIEST_END, old->data + AT_EARLIEST_END, 8);
    frame_write(slot->data + SLOT_HEAD, slot->record, FRAME_RECORD, slot->scope, PRIORITY_HIGH, body, size, crc);
    slot->size = size;
    slot->crc = crc;
    slots->in_use++;
    slot_release(slots, held);
    *held = (HeldSlot){slot, slots->epoch};
    return true;
}

void slot_set_earliest_end(Slots *slots, HeldSlot *held, uint64_t time)
{
    Slot *slot = slot_of(slots, held);
    if (slot) {
        mappings_guard();
        word_write(slot->data + AT_EARLIEST_END, time);
    }
}

void slot_release(Slots *slots, HeldSlot *held)
{
    Slot *slot = slot_of(slots, held);
    held->slot = NULL;
    if (!slot)
        return;
    mappings_guard();
    uint8_t *body = slot->data + SLOT_HEAD + slot->record + FRAME_HEAD;
    frame_settle(body);
    word_write(slot->data + AT_EARLIEST_END, 0);
    memset(body, 0, slot->size); /* the application may since have redacted what it held */
    slot->next_free = slots->free[slot->order];
    slots->free[slot->order] = slot;
    slots->in_use--;
}

uint64_t slots_note_alive(Slots *slots)
{
    uint64_t now = wall_clock_nanos();
    if (now > slots->alive && slots->in_use) {
        mappings_guard();
        word_write(slots->files->data + slots->files->start - ALIVE_SIZE, slots->alive = now);
    }
    return now;
}

Segment *slots_detach(Slots *slots, bool emptied)
{
    Segment *files = slots->files;
    for (Segment *file = files; emptied && slots->in_use && file; file = file->next) {
        mappings_guard();
        word_write(file->data + file->start + AT_SIZE, 0);
    }
    for (Slot *next; slots->all; slots->all = next) {
        next = slots->all->next;
        Py_XDECREF(slots->all->rs);
        PyMem_RawFree(slots->all);
    }
    *slots = (Slots){.epoch = slots->epoch + 1};
    return files;
}

/* The mapped files that hold a ring's open spans. docs/stored-formats.md gives their layout.
 *
 * A slot holds one span's resource, scope and record frames. Its size is a power of two, and never changes. */
#pragma once

#include "native.h"

enum { SMALLEST_SLOT = 512, SLOT_SIZES = 12, LARGEST_SLOT = SMALLEST_SLOT << (SLOT_SIZES - 1) };

struct Segment;
struct ResourceScope;
typedef struct Slot Slot;

/* Part of a ring, whose critical section guards it. All of these functions are locked. */
typedef struct {
    struct Segment *files;
    Slot *all, *free[SLOT_SIZES];
    size_t in_use;
    uint64_t epoch; /* changes when the files are given up */
    uint64_t alive; /* the last time at which this process was seen to live, in nanoseconds since 1970 */
} Slots;

/* A span's hold on a slot. It is void once the epoch has changed. */
typedef struct {
    Slot *slot;
    uint64_t epoch;
} HeldSlot;

/* The size of the slot for a record. It may be over LARGEST_SLOT. */
size_t slot_need(struct ResourceScope *rs, size_t size);

/* Writes the record, and only then settles the one that it replaces. False if there is no room. `crc` is the body's. */
bool slot_write(Slots *slots, HeldSlot *held, struct ResourceScope *rs, const uint8_t *body, size_t size, uint32_t crc);

/* Records that the span must not be given an earlier end than this, if it holds a slot. */
void slot_set_earliest_end(Slots *slots, HeldSlot *held, uint64_t time);

/* Settles and erases the record, and frees the slot, if one is held. */
void slot_release(Slots *slots, HeldSlot *held);

/* Records that the process lives, and returns the time. */
uint64_t slots_note_alive(Slots *slots);

/* Forgets every slot, and returns the list of files. If they are `emptied`, none of their spans will be recovered. */
struct Segment *slots_detach(Slots *slots, bool emptied);

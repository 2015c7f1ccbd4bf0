/* A ring's table of the spans that have started and not yet ended. The ring's critical section guards it.
 * None of these functions is locked, and none may be given a ring that is the parent's, after a fork. */
#pragma once

#include "queue/ring.h"

/* A weak reference to a span, whose callback removes it from the table. */
typedef struct OpenSpan {
    PyWeakReference reference;
    Ring *ring;       /* owned */
    const void *span; /* only to be compared */
    uint64_t key;     /* made of the span's ids */
    struct OpenSpan *next;
    bool listed, on_disk, counted;
    int ended_beats;
    uint64_t earliest_end; /* that of a child which was given an end in the future */
    HeldSlot held;
} OpenSpan;

extern PyTypeObject OpenSpanType;

/* The span's entry, which is added if need be. NULL if the table is full or stopped, or with an exception set.
 * It stays off the disk until a call says `on_disk`. Sets *unwatched if the caller must arrange for heartbeats. */
OpenSpan *open_span_add(Ring *ring, PyObject *span, uint64_t key, bool on_disk, bool *unwatched);

/* Heartbeats could not be arranged, so the next span must try. */
void open_spans_unwatched(Ring *ring);

/* Stores the span's record, unless it has ended or is to stay off the disk. A NULL `body` is too large.
 * May call `grow_slots`, and so run Python code. -1 with an exception set. */
int open_span_write(OpenSpan *open, ResourceScope *rs, const uint8_t *body, size_t size);

/* Takes the span off the disk. */
void open_span_withdraw(OpenSpan *open);

bool has_open_spans(Ring *ring);

/* Removes the entry of a span that has ended, or returns NULL. It keeps its slot until ring_push has the span or
 * open_span_close is called, which the caller must do. Sets *now to the time. */
OpenSpan *open_span_end(Ring *ring, uint64_t key, uint64_t *now);
void open_span_close(OpenSpan *open);

/* The span with this key, if it is open, must not be given an earlier end. */
void open_span_outlast(Ring *ring, uint64_t key, uint64_t time);

/* The ring's methods. */
PyObject *Ring_open_spans(Ring *ring, PyObject *ignored);
PyObject *Ring_open_state(Ring *ring, PyObject *ignored);
PyObject *Ring_heartbeat(Ring *ring, PyObject *ignored);

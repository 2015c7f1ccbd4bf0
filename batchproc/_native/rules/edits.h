/* A list of changes to a serialized message, in the order of their places. The message is copied once, at the end,
 * and not at all if nothing changes. */
#pragma once

#include "proto/reader.h"
#include "proto/wire.h"

typedef struct {
    const uint8_t *from, *to; /* what it replaces */
    const uint8_t *bytes;     /* NULL if they are in `own` */
    size_t size;
    uint8_t own[10];
} Edit;

typedef struct {
    Edit *items;
    size_t count, capacity;
    size_t limit;      /* on the bytes of the edited message; the list itself may take four times that */
    Py_ssize_t growth; /* of the whole message, in bytes */
    bool failed;       /* memory or the limit ran out, and edits_apply will say so */
    Edit first[32];
} Edits;

/* Where the edits of one delimited field begin. The first is kept for its length. */
typedef struct {
    size_t index;
    Py_ssize_t growth;
} Mark;

static inline void edits_init(Edits *edits, size_t limit)
{
    edits->limit = limit;
    edits->items = edits->first;
    edits->count = 0;
    edits->capacity = Py_ARRAY_LENGTH(edits->first);
    edits->growth = 0;
    edits->failed = false;
}

void edits_free(Edits *edits);
void edits_grow(Edits *edits);

static inline Mark edits_open(Edits *edits)
{
    if (edits->count == edits->capacity)
        edits_grow(edits);
    return (Mark){edits->count++, edits->growth};
}

/* The `text` must outlast the edits. */
void edits_replace(Edits *edits, const uint8_t *from, const uint8_t *to, WireReader text);
void edits_delete(Edits *edits, const uint8_t *from, const uint8_t *to);
void edits_insert_tag(Edits *edits, const uint8_t *at, uint32_t number); /* of a delimited field */

/* Gives the field a new length. */
void edits_resize(Edits *edits, Mark mark, const WireField *field);

/* Ends the edits within a field that exists. */
static inline void edits_close(Edits *edits, Mark mark, const WireField *field)
{
    if (edits->count == mark.index + 1)
        edits->count--;
    else
        edits_resize(edits, mark, field);
}

/* Ends the insertions that make up a new field, whose tag has been inserted. */
void edits_close_new(Edits *edits, Mark mark, const uint8_t *at);

/* Deletes the whole field, in place of the edits within it. */
void edits_close_deleted(Edits *edits, Mark mark, const WireField *field);

/* Appends the edited message. -1 with an exception set. */
int edits_apply(Edits *edits, WireReader message, Buffer *out);

/* The checksummed frames that make up every spool file. docs/stored-formats.md is the specification. */
#pragma once

#include "queue/checksum.h"

enum { FRAME_HEADER = 1, FRAME_RESOURCE, FRAME_SCOPE, FRAME_TENANT, FRAME_RECORD, FRAME_REQUEST, FRAME_BEGUN };

#define FRAME_HEAD 16

/* The room that a frame with a body of this size takes. */
static inline size_t frame_size(size_t body)
{
    return (FRAME_HEAD + body + 7) & ~(size_t)7;
}

/* Writes a frame into zeroed or settled room at file + offset. `parent` is an earlier frame's offset, or 0;
 * `crc` is that of the body. A process that dies part-way leaves no frame, rather than a bad one. */
void frame_write(uint8_t *file, size_t offset, int kind, size_t parent, int priority, const uint8_t *body,
                 size_t size, uint32_t crc);

/* As frame_write, for the contents of a bytes object. */
void frame_write_bytes(uint8_t *file, size_t offset, int kind, size_t parent, PyObject *bytes);

/* Writes 64 bits at an aligned place, in one store, after all earlier writes and before all later ones. */
void word_write(uint8_t *at, uint64_t value);

uint64_t wall_clock_nanos(void);

/* Writes the frame that says when a ring's file was taken into use, and returns the room that it takes. */
size_t frame_begun(uint8_t *file, size_t offset);
#define FRAME_BEGUN_SIZE frame_size(8)

/* Marks the frame with this body as no longer to be recovered. */
void frame_settle(uint8_t *body);

/* Whether the frame that was written with this body is still intact. */
bool frame_is_intact(const uint8_t *file, const uint8_t *body, size_t size);

/* Zeroes a run of frames so that a process that dies part-way leaves nothing that looks damaged. */
void frames_wipe(uint8_t *first, size_t size);

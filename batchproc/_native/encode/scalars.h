/* The fixed fields of a record: names, times, ids, counts and enums.
 *
 * Each take_ function consumes a reference to its object, and fails if that is NULL, so that it can be handed
 * the result of a read. None and zero are left out, as protobuf leaves out defaults. */
#pragma once

#include "encode/fields.h"

/* A ready str for any object: its str(), else its repr(), else a placeholder. */
PyObject *text_of(PyObject *object);

int take_text(Buffer *out, uint8_t tag, PyObject *text);
int take_fixed64(Buffer *out, uint8_t tag, PyObject *number, const char *what);
int take_count(Buffer *out, uint8_t tag, PyObject *count); /* a uint32, which saturates */
int take_sint32(Buffer *out, uint8_t tag, PyObject *number);
int take_double(Buffer *out, uint8_t tag, PyObject *number); /* optional, so zero is written */

static inline int take_time(Buffer *out, uint8_t tag, PyObject *nanoseconds)
{
    return take_fixed64(out, tag, nanoseconds, "a timestamp");
}

/* An int as a sfixed64, and any other number as a double. */
int take_number(Buffer *out, uint8_t int_tag, uint8_t double_tag, PyObject *number);

/* A sequence of numbers, as one packed field. */
typedef enum { PACKED_UINT64, PACKED_FIXED64, PACKED_DOUBLE } Packing;
int take_packed(Buffer *out, uint8_t tag, PyObject *numbers, Packing packing);

/* An id of 8 or 16 bytes. A required one is written even if zero. */
int take_id(Buffer *out, uint8_t tag, PyObject *id, size_t size, bool required);

/* These return the value instead of writing it. */
int take_truth(PyObject *object);
int take_trace_flags(PyObject *flags);

/* The items of an iterable, or of None, in a tuple that other threads cannot change. */
PyObject *take_tuple(PyObject *iterable);
PyObject *copy_list(PyObject *list);

/* The number of a field that holds one of codec->levels, such as a status code. Zero for what has no number. */
int read_level(FieldReader from, Name name);

/* Writes what read_level or take_truth returned, which may be -1. */
static inline int write_enum(Buffer *out, uint8_t tag, int value)
{
    return value > 0 ? write_varint(out, tag, (uint64_t)value) : value;
}

static inline int index_of(PyObject *members, PyObject *member)
{
    for (int i = 0; i < PyTuple_GET_SIZE(members); i++)
        if (PyTuple_GET_ITEM(members, i) == member)
            return i;
    return -1;
}

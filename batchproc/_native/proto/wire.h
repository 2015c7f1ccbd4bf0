/* Writing protobuf's wire format. */
#pragma once

#include "native.h"

/* A growing byte string that starts on the caller's stack, so that encoding is re-entrant. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
    size_t limit;   /* growing past it fails with OverflowError */
    bool full;      /* that has happened */
    PyObject *heap; /* the bytes object that `data` is in, once `first` is outgrown */
    uint8_t first[4096];
} Buffer;

static inline void buffer_init(Buffer *buffer, size_t limit)
{
    buffer->data = buffer->first;
    buffer->size = 0;
    buffer->capacity = sizeof buffer->first;
    buffer->limit = limit;
    buffer->full = false;
    buffer->heap = NULL;
}

static inline void buffer_free(Buffer *buffer)
{
    Py_XDECREF(buffer->heap);
}

static inline size_t varint_size(uint64_t value)
{
    size_t size = 1;
    for (; value >= 0x80; value >>= 7)
        size++;
    return size;
}

/* Of a length-delimited field with a one-byte tag and this much in it. */
static inline size_t field_size(size_t size)
{
    return 1 + varint_size(size) + size;
}

/* Returns the position after the value. The caller has made room. */
static inline uint8_t *put_varint(uint8_t *at, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *at++ = (uint8_t)(value | 0x80);
    *at++ = (uint8_t)value;
    return at;
}

/* The tag, and then a varint or a length. */
static inline uint8_t *put_header(uint8_t *at, uint8_t tag, uint64_t value)
{
    *at++ = tag;
    return put_varint(at, value);
}

static inline uint64_t double_bits(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline uint8_t *put_little_endian(uint8_t *at, uint64_t value, size_t size)
{
#if PY_LITTLE_ENDIAN
    memcpy(at, &value, size);
#else
    for (size_t i = 0; i < size; i++)
        at[i] = (uint8_t)(value >> 8 * i);
#endif
    return at + size;
}

/* The one-byte tags of fields 1 to 15. */
#define VARINT(field) ((uint8_t)((field) << 3))
#define FIXED64(field) ((uint8_t)((field) << 3 | 1))
#define DELIMITED(field) ((uint8_t)((field) << 3 | 2))
#define FIXED32(field) ((uint8_t)((field) << 3 | 5))

/* Below, NULL and -1 mean that an exception is set. Nothing runs Python code. */

/* A writer may ask for this much more room than it uses. */
#define BUFFER_SLACK 64

/* If memory runs out, the contents are gone: `data` is NULL, and the buffer may only be freed. */
uint8_t *buffer_grow(Buffer *buffer, size_t room);

/* The contents as a bytes object, with no copy of large ones. The buffer may then only be freed. */
PyObject *buffer_finish(Buffer *buffer);

/* Raises the OverflowError of a buffer that is past its limit. */
int buffer_overflow(Buffer *buffer);

/* The end of the contents, with room after it. Write there, then call buffer_commit. */
static inline uint8_t *buffer_reserve(Buffer *buffer, size_t room)
{
    return room <= buffer->capacity - buffer->size ? buffer->data + buffer->size : buffer_grow(buffer, room);
}

static inline int buffer_commit(Buffer *buffer, const uint8_t *end)
{
    buffer->size = (size_t)(end - buffer->data);
    return 0;
}

/* False with an exception set. */
static inline bool append(Buffer *out, const void *bytes, size_t size)
{
    uint8_t *at = buffer_reserve(out, size);
    return at && buffer_commit(out, (uint8_t *)memcpy(at, bytes, size) + size) == 0;
}

static inline int write_varint(Buffer *out, uint8_t tag, uint64_t value)
{
    uint8_t *at = buffer_reserve(out, 11);
    return at ? buffer_commit(out, put_header(at, tag, value)) : -1;
}

static inline int write_fixed(Buffer *out, uint8_t tag, uint64_t value, size_t size)
{
    uint8_t *at = buffer_reserve(out, 9);
    if (!at)
        return -1;
    *at++ = tag;
    return buffer_commit(out, put_little_endian(at, value, size));
}

static inline int write_bytes(Buffer *out, uint8_t tag, const void *bytes, size_t size)
{
    uint8_t *at = buffer_reserve(out, 11 + size);
    if (!at)
        return -1;
    at = put_header(at, tag, size);
    memcpy(at, bytes, size);
    return buffer_commit(out, at + size);
}

/* Starts a field whose length is not yet known. Returns where its contents begin, for close_field. */
static inline Py_ssize_t open_field(Buffer *out, uint8_t tag)
{
    return write_varint(out, tag, 0) < 0 ? -1 : (Py_ssize_t)out->size;
}

int close_long_field(Buffer *out, size_t start);

static inline int close_field(Buffer *out, Py_ssize_t start)
{
    size_t size = out->size - (size_t)start;
    if (size >= 0x80)
        return close_long_field(out, (size_t)start);
    out->data[start - 1] = (uint8_t)size;
    return 0;
}

/* UTF-8 is made straight from a str's own storage, so that no copy stays cached on it.
 * A surrogate becomes U+FFFD. The str must be ready, as all are since Python 3.12. */
size_t wide_text_size(PyObject *text);
uint8_t *put_wide_text(uint8_t *at, PyObject *text);

static inline size_t text_size(PyObject *text)
{
    return PyUnicode_IS_ASCII(text) ? (size_t)PyUnicode_GET_LENGTH(text) : wide_text_size(text);
}

/* Writes the text_size(text) bytes of a str. */
static inline uint8_t *put_text(uint8_t *at, PyObject *text, size_t size)
{
    if (!PyUnicode_IS_ASCII(text))
        return put_wide_text(at, text);
    memcpy(at, PyUnicode_DATA(text), size);
    return at + size;
}

static inline int ready_text(PyObject *text)
{
#if PY_VERSION_HEX < 0x030C0000
    return PyUnicode_READY(text);
#else
    (void)text;
    return 0;
#endif
}

/* Appends a ready str, with no tag or length. False with an exception set. */
static inline bool append_text(Buffer *out, PyObject *text)
{
    size_t size = text_size(text);
    uint8_t *at = buffer_reserve(out, size);
    return at && buffer_commit(out, put_text(at, text, size)) == 0;
}

int write_text(Buffer *out, uint8_t tag, PyObject *text);

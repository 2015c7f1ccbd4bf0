#include "proto/wire.h"

int buffer_overflow(Buffer *buffer)
{
    buffer->full = true;
    PyErr_Format(PyExc_OverflowError, "the record is larger than %zu bytes", buffer->limit);
    return -1;
}

uint8_t *buffer_grow(Buffer *buffer, size_t room)
{
    size_t most = Py_MIN(buffer->limit, (size_t)PY_SSIZE_T_MAX / 2) + BUFFER_SLACK;
    if (buffer->size > most || room > most - buffer->size) {
        buffer_overflow(buffer);
        return NULL;
    }
    /* The spare room is for the small fields that follow a large value. */
    size_t wanted = Py_MAX(buffer->size + room + sizeof buffer->first, 2 * buffer->capacity);
    size_t capacity = Py_MIN(wanted, most);
    buffer->data = NULL;
    if (buffer->heap)
        _PyBytes_Resize(&buffer->heap, (Py_ssize_t)capacity);
    else if ((buffer->heap = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)capacity)))
        memcpy(PyBytes_AS_STRING(buffer->heap), buffer->first, buffer->size);
    if (!buffer->heap)
        return NULL;
    buffer->data = (uint8_t *)PyBytes_AS_STRING(buffer->heap);
    buffer->capacity = capacity;
    return buffer->data + buffer->size;
}

PyObject *buffer_finish(Buffer *buffer)
{
    if (!buffer->heap)
        return PyBytes_FromStringAndSize((const char *)buffer->data, (Py_ssize_t)buffer->size);
    return _PyBytes_Resize(&buffer->heap, (Py_ssize_t)buffer->size) < 0 ? NULL : Py_NewRef(buffer->heap);
}

int close_long_field(Buffer *out, size_t start)
{
    size_t size = out->size - start, extra = varint_size(size) - 1;
    if (!buffer_reserve(out, extra))
        return -1;
    memmove(out->data + start + extra, out->data + start, size);
    put_varint(out->data + start - 1, size);
    out->size += extra;
    return 0;
}

/* With a constant kind, each of these compiles to code for that width of character.
 * Loops over one block are simple enough for the compiler to vectorize. */
#define BLOCK 16

static inline unsigned extra_bytes(int kind, const void *data, Py_ssize_t from, Py_ssize_t count)
{
    uint16_t extra = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_UCS4 c = PyUnicode_READ(kind, data, from + i);
        extra = (uint16_t)(extra + (c >= 0x80) + (c >= 0x800) + (c >= 0x10000));
    }
    return extra;
}

static inline size_t utf8_size(int kind, const void *data, Py_ssize_t length)
{
    enum { STRETCH = UINT16_MAX / 3 };
    size_t size = (size_t)length;
    for (Py_ssize_t i = 0; i < length; i += STRETCH)
        size += extra_bytes(kind, data, i, Py_MIN(length - i, STRETCH));
    return size;
}

static inline uint8_t *put_character(uint8_t *at, Py_UCS4 c)
{
    if (c < 0x80) {
        *at = (uint8_t)c;
        return at + 1;
    }
    if (c < 0x800)
        *at++ = (uint8_t)(0xC0 | c >> 6);
    else if (c < 0x10000) {
        if (Py_UNICODE_IS_SURROGATE(c))
            c = 0xFFFD;
        *at++ = (uint8_t)(0xE0 | c >> 12);
        *at++ = (uint8_t)(0x80 | (c >> 6 & 0x3F));
    }
    else {
        *at++ = (uint8_t)(0xF0 | c >> 18);
        *at++ = (uint8_t)(0x80 | (c >> 12 & 0x3F));
        *at++ = (uint8_t)(0x80 | (c >> 6 & 0x3F));
    }
    *at = (uint8_t)(0x80 | (c & 0x3F));
    return at + 1;
}

/* Copies a block, if it is all ASCII, as most are in a text that is wide for a few quotation marks or emoji. */
static inline bool put_ascii_block(uint8_t *at, int kind, const uint8_t *block)
{
    uint64_t words[BLOCK * 4 / 8], seen = 0;
    uint8_t narrow[BLOCK];
    memcpy(words, block, (size_t)(BLOCK * kind));
    for (int i = 0; i < BLOCK * kind / 8; i++)
        seen |= words[i];
    if (seen & (kind == 1 ? 0x8080808080808080 : kind == 2 ? 0xFF80FF80FF80FF80 : 0xFFFFFF80FFFFFF80))
        return false;
    for (int i = 0; i < BLOCK; i++)
        narrow[i] = (uint8_t)PyUnicode_READ(kind, block, i);
    memcpy(at, narrow, BLOCK);
    return true;
}

static inline uint8_t *put_utf8(uint8_t *at, int kind, const uint8_t *data, Py_ssize_t length)
{
    for (; length >= BLOCK; length -= BLOCK, data += BLOCK * kind) {
        if (put_ascii_block(at, kind, data))
            at += BLOCK;
        else
            for (int i = 0; i < BLOCK; i++)
                at = put_character(at, PyUnicode_READ(kind, data, i));
    }
    for (Py_ssize_t i = 0; i < length; i++)
        at = put_character(at, PyUnicode_READ(kind, data, i));
    return at;
}

size_t wide_text_size(PyObject *text)
{
    const void *data = PyUnicode_DATA(text);
    Py_ssize_t length = PyUnicode_GET_LENGTH(text);
    switch (PyUnicode_KIND(text)) {
    case PyUnicode_1BYTE_KIND:
        return utf8_size(PyUnicode_1BYTE_KIND, data, length);
    case PyUnicode_2BYTE_KIND:
        return utf8_size(PyUnicode_2BYTE_KIND, data, length);
    default:
        return utf8_size(PyUnicode_4BYTE_KIND, data, length);
    }
}

uint8_t *put_wide_text(uint8_t *at, PyObject *text)
{
    const void *data = PyUnicode_DATA(text);
    Py_ssize_t length = PyUnicode_GET_LENGTH(text);
    switch (PyUnicode_KIND(text)) {
    case PyUnicode_1BYTE_KIND:
        return put_utf8(at, PyUnicode_1BYTE_KIND, data, length);
    case PyUnicode_2BYTE_KIND:
        return put_utf8(at, PyUnicode_2BYTE_KIND, data, length);
    default:
        return put_utf8(at, PyUnicode_4BYTE_KIND, data, length);
    }
}

int write_text(Buffer *out, uint8_t tag, PyObject *text)
{
    if (ready_text(text) < 0)
        return -1;
    size_t size = text_size(text);
    uint8_t *at = buffer_reserve(out, 11 + size);
    return at ? buffer_commit(out, put_text(put_header(at, tag, size), text, size)) : -1;
}

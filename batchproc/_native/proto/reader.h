/* Reading protobuf's wire format. Every read is checked against the end of its message. */
#pragma once

#include "native.h"

enum { READ_VARINT = 0, READ_FIXED64 = 1, READ_DELIMITED = 2, READ_FIXED32 = 5 };

/* A resource's scopes before OTLP 0.19. The Collector still parses it. */
enum { RETIRED_FIELD = 1000 };

/* The bytes of a message that are still to be read. */
typedef struct {
    const uint8_t *at, *end;
} WireReader;

typedef struct {
    const uint8_t *start; /* of its tag */
    uint32_t number, type;
    uint64_t value;  /* a varint's value, or else the size of the body */
    WireReader body; /* empty for a varint */
} WireField;

static inline WireReader whole(const Py_buffer *payload)
{
    const uint8_t *start = payload->buf;
    return (WireReader){start, start + payload->len};
}

/* Fails on a varint that is cut short, is longer than `most` bytes, or overflows 64 bits. */
static inline bool read_varint(WireReader *reader, int most, uint64_t *value)
{
    if (reader->at < reader->end && (*value = *reader->at) < 0x80) {
        reader->at++;
        return true;
    }
    *value = 0;
    for (int i = 0; i < most && reader->at < reader->end; i++) {
        uint8_t byte = *reader->at++;
        *value |= (uint64_t)(byte & 0x7F) << 7 * i;
        if (byte < 0x80)
            return i < 9 || byte < 2;
    }
    return false;
}

/* Returns NULL, or what is wrong with the field. Groups count as wrong: proto3 has none. */
static inline const char *read_field(WireReader *reader, WireField *field)
{
    uint64_t tag, size = 0;
    field->start = reader->at;
    if (!read_varint(reader, 5, &tag) || tag < 8 || tag > UINT32_MAX)
        return "invalid field tag";
    field->number = (uint32_t)tag >> 3;
    field->type = tag & 7;
    if (field->type == READ_DELIMITED) {
        if (!read_varint(reader, 5, &size))
            return "truncated or overlong length";
        field->value = size;
    }
    else if (field->type == READ_VARINT) {
        if (!read_varint(reader, 10, &field->value))
            return "truncated or overlong varint";
    }
    else if (field->type == READ_FIXED64 || field->type == READ_FIXED32)
        field->value = size = field->type == READ_FIXED64 ? 8 : 4;
    else
        return "invalid wire type";
    if (size > (uint64_t)(reader->end - reader->at))
        return "truncated field";
    field->body.at = reader->at;
    field->body.end = reader->at += size;
    return NULL;
}

/* For messages that have been validated: a malformed field simply ends the reading. */
static inline bool next_delimited(WireReader *message, WireField *field)
{
    while (message->at < message->end && !read_field(message, field))
        if (field->type == READ_DELIMITED)
            return true;
    return false;
}

static inline bool next_numbered(WireReader *message, uint32_t number, WireField *field)
{
    while (next_delimited(message, field))
        if (field->number == number)
            return true;
    return false;
}

/* Getting the GIL back can take 5 ms, so it is given up only for work that takes about as long. */
static inline PyThreadState *release_gil_if_large(const Py_buffer *payload)
{
    return payload->len >= 4 << 20 ? PyEval_SaveThread() : NULL;
}

static inline void restore_gil(PyThreadState *state)
{
    if (state)
        PyEval_RestoreThread(state);
}

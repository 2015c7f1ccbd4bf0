/* The rules that a serialized message must follow, and the path to a field that breaks one.
 *
 * The schema is a table that batchproc.otlp.requests derives from protobuf's descriptors: a row for
 * each message type, the first for the outermost, and in it one byte, a rule, for each field number.
 * The retired field's rule takes the place of field 0, which cannot exist. */
#pragma once

#include "proto/reader.h"

enum { ROW_SIZE = 32, MAX_NESTING = 100 };

enum {
    RULE_UNKNOWN,
    RULE_VARINT,
    RULE_FIXED32,
    RULE_FIXED64,
    RULE_BYTES,
    RULE_TEXT,
    RULE_SPAN_ID,
    RULE_TRACE_ID,
    RULE_VARINTS,
    RULE_FIXED32S,
    RULE_FIXED64S,
    RULE_MESSAGE, /* plus the row of its type */
};

static bool is_ascii(const uint8_t *at, const uint8_t *end)
{
    uint64_t seen = 0, word;
    if (end - at < 8) {
        while (at < end)
            seen |= *at++;
        return seen < 0x80;
    }
    for (; end - at > 8; at += 8) {
        memcpy(&word, at, 8);
        seen |= word;
    }
    memcpy(&word, end - 8, 8);
    return !((seen | word) & 0x8080808080808080);
}

/* Overlong forms, surrogates and values past U+10FFFF are invalid. */
static bool is_utf8(const uint8_t *at, const uint8_t *end)
{
    while (at < end) {
        if (end - at >= 8 && is_ascii(at, at + 8)) {
            at += 8;
            continue;
        }
        uint8_t lead = *at++;
        if (lead < 0x80)
            continue;
        int more = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
        uint8_t least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
        uint8_t most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
        if (lead < 0xC2 || lead > 0xF4 || end - at < more || *at < least || *at > most)
            return false;
        for (; more; more--)
            if ((*at++ & 0xC0) != 0x80)
                return false;
    }
    return true;
}

#define WRONG_TYPE "wrong wire type"

/* The check_ functions return NULL, or what is wrong. A repeated number comes packed or singly. */
static const char *check_numbers(const WireField *field, uint32_t type)
{
    if (field->type != READ_DELIMITED)
        return field->type == type ? NULL : WRONG_TYPE;
    if (type != READ_VARINT)
        return field->value % (type == READ_FIXED64 ? 8 : 4) ? "truncated packed number" : NULL;
    uint64_t value;
    for (WireReader numbers = field->body; numbers.at < numbers.end;)
        if (!read_varint(&numbers, 10, &value))
            return "truncated or overlong varint";
    return NULL;
}

static inline const char *check_scalar(const WireField *field, unsigned rule)
{
    if (rule == RULE_TEXT && field->type == READ_DELIMITED) {
        WireReader text = field->body;
        return is_ascii(text.at, text.end) || is_utf8(text.at, text.end) ? NULL : "invalid UTF-8";
    }
    switch (rule) {
    case RULE_UNKNOWN:
        return NULL;
    case RULE_VARINT:
        return field->type == READ_VARINT ? NULL : WRONG_TYPE;
    case RULE_FIXED32:
        return field->type == READ_FIXED32 ? NULL : WRONG_TYPE;
    case RULE_FIXED64:
        return field->type == READ_FIXED64 ? NULL : WRONG_TYPE;
    case RULE_VARINTS:
        return check_numbers(field, READ_VARINT);
    case RULE_FIXED32S:
        return check_numbers(field, READ_FIXED32);
    case RULE_FIXED64S:
        return check_numbers(field, READ_FIXED64);
    }
    if (field->type != READ_DELIMITED)
        return WRONG_TYPE;
    if (rule == RULE_SPAN_ID && field->value && field->value != 8)
        return "a span id must be 8 bytes or empty";
    if (rule == RULE_TRACE_ID && field->value && field->value != 16)
        return "a trace id must be 16 bytes or empty";
    return NULL;
}

/* Checks that a message field can be entered, from `depth` and in a schema of this many rows. */
static inline const char *check_nested(const WireField *field, unsigned rule, int depth, size_t rows)
{
    if (field->type != READ_DELIMITED)
        return WRONG_TYPE;
    if (depth == MAX_NESTING)
        return "messages are nested more than 100 deep";
    return rule - RULE_MESSAGE < rows ? NULL : "the schema has no such message";
}

static inline unsigned rule_of(const uint8_t *row, uint32_t number)
{
    return number < ROW_SIZE ? row[number] : number == RETIRED_FIELD ? row[0] : RULE_UNKNOWN;
}

/* The fields that lead to a fault, innermost first. */
typedef struct {
    struct {
        uint32_t number;
        Py_ssize_t index; /* among the message's fields of that number */
    } steps[MAX_NESTING];
    int length;
} FaultPath;

/* Adds the field that follows `before` in its message. It reads all of `before` to find the index. */
void note_step(FaultPath *path, WireReader before, uint32_t number);

/* The cause, and a list of (number, index) steps, outermost first. */
PyObject *describe_fault(const FaultPath *path, const char *cause);

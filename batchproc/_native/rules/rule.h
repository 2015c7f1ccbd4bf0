/* One rule, compiled for one signal. otlp/rules/compiled.py builds it, and documents each field.
 * It is immutable, apart from `dropped`. */
#pragma once

#include "proto/reader.h"

typedef enum { DROP, REMOVE, MASK, TRUNCATE, SET, SAMPLE } Action;

/* What a message is. From RESOURCES on, each lies within the one before. */
typedef enum { PART, KEY_VALUE, RESOURCES, SCOPES, METRIC, POINTS, RECORD } Kind;

/* What a field is. A message's role is MESSAGE plus the row of its type. */
enum { UNTOUCHED, TEXT, MASKED_TEXT, BYTES, MESSAGE };

/* A row has a role for each field number, the retired field's at 0, and then these two. */
enum { ROW_FIELDS = 32, AT_KIND = ROW_FIELDS, AT_ATTRIBUTES, ROW_BYTES };

typedef enum { ON_RESOURCE, ON_SCOPE, ON_NAME, ON_SEVERITY, ON_ATTRIBUTE } Subject;

typedef struct {
    int kind, subject; /* the kind of message that has the subject */
    WireReader key;
    PyObject *wanted; /* a glob as bytes, an int of 64 bits, a float or a bool */
} Condition;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* the constructor's tuple, from which the rest is borrowed */
    int signal, action, overwrites;
    const uint8_t *rows;
    Py_ssize_t row_count, record_row;
    Condition *conditions;
    Py_ssize_t condition_count;
    int innermost; /* the kind of its innermost condition. It changes nothing outside such a message. */
    PyObject *keys, *find, *resource_pairs, *record_pairs;
    WireReader text; /* a mask's replacement, or a sample's threshold as the trace state has it */
    unsigned long long number; /* the most bytes, or the threshold */
    unsigned long long dropped; /* guarded by the rule's critical section */
} Rule;

extern PyTypeObject RuleType;

static inline size_t length_of(WireReader text)
{
    return (size_t)(text.end - text.at);
}

static inline WireReader contents_of(PyObject *bytes)
{
    const uint8_t *start = (const uint8_t *)PyBytes_AS_STRING(bytes);
    return (WireReader){start, start + PyBytes_GET_SIZE(bytes)};
}

static inline bool same_text(WireReader one, WireReader other)
{
    return length_of(one) == length_of(other) && memcmp(one.at, other.at, length_of(one)) == 0;
}

/* The last delimited field with this number, which is the one that a parser keeps. Empty if there is none. */
static inline WireReader last_body(WireReader message, uint32_t number)
{
    WireReader body = {message.end, message.end};
    for (WireField field; next_numbered(&message, number, &field);)
        body = field.body;
    return body;
}

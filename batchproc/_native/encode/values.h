/* The fields that nest or repeat: OTLP's AnyValue and KeyValue, and lists of messages.
 * The take_ functions consume a reference, like those of scalars.h. */
#pragma once

#include "encode/scalars.h"

/* Writes any object as an AnyValue field. */
int take_value(Codec *codec, Buffer *out, uint8_t tag, PyObject *value);

/* Writes a KeyValue field for each item of a mapping, which may be None. */
int take_attributes(Codec *codec, Buffer *out, uint8_t tag, PyObject *attributes);

int write_plain_attributes(Codec *codec, Buffer *out, uint8_t tag, const Attributes *attributes);

/* Writes the attributes of `holder` as field `number`, and the owner's count of dropped ones as the next. */
int write_counted_attributes(FieldReader owner, FieldReader holder, Buffer *out, int number);

/* Writes the fields of the message for an object, with no tag or length before them. */
typedef int (*WritePart)(Codec *codec, Buffer *out, PyObject *part);

/* Writes a message field for each item of a sequence, which may be None. */
int take_parts(Codec *codec, Buffer *out, uint8_t tag, PyObject *parts, WritePart write);

/* Reading the SDK's records. Any of these functions may run Python code: hold no lock. */
#pragma once

#include "proto/wire.h"

/* One signal's encoder, with the SDK types whose private layout it may rely on. Immutable. */
typedef struct Codec Codec;
extern PyTypeObject CodecType;

/* 1 if the record is to be exported, 0 if not (an unsampled span), -1 with an exception set. */
int codec_wanted(Codec *codec, PyObject *record);

/* The record's default priority, or -1 with an exception set. */
int codec_priority(Codec *codec, PyObject *record);

/* New references to the record's resource and scope; either may be None. -1 with an exception set. */
int codec_source(Codec *codec, PyObject *record, PyObject **resource, PyObject **scope);

/* Appends the fields of the Span or LogRecord message, with no tag or length before them.
 * -1 with an exception set: OverflowError if, and only if, the buffer's limit was the cause. */
int codec_encode(Codec *codec, PyObject *record, Buffer *out);

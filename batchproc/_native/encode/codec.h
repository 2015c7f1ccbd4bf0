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

/* As codec_encode, for an open span: it has no end, status or events. Without its `text`, it has only ids and a start.
 * Only a span that has a codec_chain may be given its text. */
int codec_encode_open(Codec *codec, PyObject *span, bool text, Buffer *out);

/* A new reference to the processor that an open span will end through. None unless it is the SDK's own kind of span. */
PyObject *codec_chain(Codec *codec, PyObject *span);

/* Of a span that may be open. -1 with an exception set. */
int codec_has_ended(Codec *codec, PyObject *span);

/* A hash of the ids of a span or of its `parent`, and the time at which it ended. -1 with an exception set. */
int codec_span_key(Codec *codec, PyObject *span, bool parent, uint64_t *key);
int codec_end_time(Codec *codec, PyObject *span, uint64_t *time);

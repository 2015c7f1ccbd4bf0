/* The attribute names that the accelerator looks up, as interned strs. */
#pragma once

#include "native.h"

#define EACH_ATTRIBUTE(X) \
    X(__enter__) X(__exit__) X(_batchproc) X(_context) X(_status_code) X(end) X(get_span_context) \
    X(_attributes_aggregation) X(_max) X(_measurements_seen) X(_min) X(_sum) X(_value) X(consume_measurement) \
    X(offer) X(_ExemplarBucket__attributes) X(_ExemplarBucket__offered) X(_ExemplarBucket__span_id) \
    X(_ExemplarBucket__time_unix_nano) X(_ExemplarBucket__trace_id) X(_ExemplarBucket__value) X(_dict) \
    X(_immutable) X(max_value_len) X(maxlen)

#define X(name) ATTRIBUTE_##name,
enum { EACH_ATTRIBUTE(X) ATTRIBUTES };
#undef X

extern PyObject *attribute_names[ATTRIBUTES];

#define NAMED(name) attribute_names[ATTRIBUTE_##name]

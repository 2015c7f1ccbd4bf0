/* OTLP's LogRecord. The field numbers are those of logs.proto. */
#include "proto/priorities.h"
#include "encode/values.h"

int log_priority(Codec *codec, PyObject *record)
{
    PyObject *log = read_field(public_reader(codec, record), NAME_log_record);
    if (!log)
        return -1;
    int severity = read_level(public_reader(codec, log), NAME_severity_number);
    Py_DECREF(log);
    return severity < 0 ? -1 : priority_by_severity(severity);
}

static int write_log(FieldReader record, FieldReader log, Buffer *out)
{
    int flags;
    if (take_time(out, FIXED64(1), read_field(log, NAME_timestamp)) < 0
        || write_enum(out, VARINT(2), read_level(log, NAME_severity_number)) < 0
        || take_text(out, DELIMITED(3), read_field(log, NAME_severity_text)) < 0
        || take_value(log.codec, out, DELIMITED(5), read_field(log, NAME_body)) < 0
        || write_counted_attributes(record, log, out, 6) < 0
        || (flags = take_trace_flags(read_field(log, NAME_trace_flags))) < 0
        || (flags && write_fixed(out, FIXED32(8), (uint64_t)flags, 4) < 0)
        || take_id(out, DELIMITED(9), read_field(log, NAME_trace_id), 16, false) < 0
        || take_id(out, DELIMITED(10), read_field(log, NAME_span_id), 8, false) < 0
        || take_time(out, FIXED64(11), read_field(log, NAME_observed_timestamp)) < 0)
        return -1;
    return take_text(out, DELIMITED(12), read_field(log, NAME_event_name));
}

/* A log record's fields are all public. Knowing its shape only saves calling `dropped_attributes`. */
int write_log_record(Codec *codec, Buffer *out, PyObject *record)
{
    PyObject *log = read_field(public_reader(codec, record), NAME_log_record);
    if (!log)
        return -1;
    bool direct = has_shape(codec, record, SHAPE_ReadWriteLogRecord)
                  || has_shape(codec, record, SHAPE_ReadableLogRecord);
    int result = write_log((FieldReader){codec, record, direct, false}, public_reader(codec, log), out);
    Py_DECREF(log);
    return result;
}

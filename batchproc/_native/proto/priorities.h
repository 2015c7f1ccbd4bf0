/* A record's default priority, by OTLP's numbers. */
#pragma once

#include "native.h"

enum { STATUS_ERROR = 2 };
enum { SEVERITY_TRACE = 1, SEVERITY_INFO = 9, SEVERITY_ERROR = 17 };

static inline int priority_by_status(int code)
{
    return code == STATUS_ERROR ? PRIORITY_HIGH : PRIORITY_NORMAL;
}

static inline int priority_by_severity(int severity)
{
    if (severity >= SEVERITY_ERROR)
        return PRIORITY_HIGH;
    return severity >= SEVERITY_TRACE && severity < SEVERITY_INFO ? PRIORITY_LOW : PRIORITY_NORMAL;
}

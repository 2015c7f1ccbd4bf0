/* A record's default priority, by OTLP's numbers. */
#ifndef BATCHPROC_LANES_H
#define BATCHPROC_LANES_H

#include "native.h"

enum { STATUS_ERROR = 2 };
enum { SEVERITY_TRACE = 1, SEVERITY_INFO = 9, SEVERITY_ERROR = 17 };

static inline int lane_by_status(int code)
{
    return code == STATUS_ERROR ? LANE_HIGH : LANE_NORMAL;
}

static inline int lane_by_severity(int severity)
{
    if (severity >= SEVERITY_ERROR)
        return LANE_HIGH;
    return severity >= SEVERITY_TRACE && severity < SEVERITY_INFO ? LANE_LOW : LANE_NORMAL;
}

#endif

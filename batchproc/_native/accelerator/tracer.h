/* Starting a span. */
#pragma once

#include "accelerator/plan.h"

/* The parameters of start_span and start_as_current_span. */
enum {
    ARG_NAME = 1, ARG_CONTEXT, ARG_KIND, ARG_ATTRIBUTES, ARG_LINKS, ARG_START_TIME, ARG_RECORD_EXCEPTION,
    ARG_SET_STATUS_ON_EXCEPTION, ARG_END_ON_EXIT, ARG_TYPE
};

extern PyTypeObject TracerPlanType;

PyObject *start_span(TracerPlan *plan, PyObject *const *values);

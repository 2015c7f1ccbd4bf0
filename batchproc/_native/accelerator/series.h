/* A Series is where one view of one reader aggregates the measurements that have certain attributes. */
#pragma once

#include "accelerator/plan.h"

typedef struct Series Series;
extern PyTypeObject SeriesType;

typedef struct {
    Api *api;
    PyObject *instrument, *amount, *attributes, *context;
    PyObject *span_context; /* or None */
    double value;           /* the amount, exactly */
    bool exemplar;          /* what the exemplar filter said */
    PyObject *Measurement;
    PyObject *time, *stock; /* owned, and NULL until needed; the last is the SDK's Measurement */
} Measurement;

/* Aggregates the measurement, in C or by the SDK. 0 if the SDK has replaced the series since we found it, which
 * loses nothing; otherwise 1, or -1 with an exception set. */
int series_consume(Series *series, Measurement *measurement);

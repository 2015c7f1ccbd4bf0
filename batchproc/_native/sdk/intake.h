/* An Intake puts one processor's records into the ring of one process. */
#pragma once

#include "native.h"

typedef struct Intake Intake;
extern PyTypeObject IntakeType;

/* False in the child of a fork, which must not touch its parent's ring. Any callback may fork. */
bool intake_is_current(Intake *intake);

/* Queues the record, now or later, or counts its loss. -1 with the application's exception set. */
int intake_accept(Intake *intake, PyObject *record);

/* The same for a PlainSpan, which no other processor will see. */
int intake_accept_plain(Intake *intake, PyObject *span);

/* Prints the current exception and clears it, unless it is the application's, such as KeyboardInterrupt: then -1. */
int report_fault(PyObject *source);

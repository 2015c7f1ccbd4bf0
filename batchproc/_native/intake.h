/* One processor's way into one process's ring. */
#ifndef BATCHPROC_INTAKE_H
#define BATCHPROC_INTAKE_H

#include "native.h"

typedef struct Intake Intake;
extern PyTypeObject IntakeType;

/* False in the child of a fork, which must not touch its parent's ring. Any callback may fork. */
bool intake_is_current(Intake *intake);

/* Queues the record, now or later, or counts its loss. -1 with an exception set. May run Python code. */
int intake_accept(Intake *intake, PyObject *record);

#endif

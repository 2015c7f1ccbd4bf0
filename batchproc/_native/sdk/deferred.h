/* The commits that wait for one call of a provider's chain of processors to return. */
#pragma once

#include "native.h"

typedef struct DeferredCommit DeferredCommit;
extern PyTypeObject DeferredCommitType;

/* 1 if `queue(record)` will be called when the deferred commit ends, 0 if it has ended, -1 with an exception set. */
int deferred_add(DeferredCommit *deferred, PyObject *queue, PyObject *record);

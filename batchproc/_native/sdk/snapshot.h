/* A Snapshot records what some dicts held when a decision was made, so that the hot path can tell that it stands. */
#pragma once

#include "native.h"

typedef struct Snapshot Snapshot;
extern PyTypeObject SnapshotType;

/* Never fails. */
bool snapshot_holds(Snapshot *snapshot);

/* A `__reduce__` for what is kept in other people's objects, which must stay picklable. Its copy is None. */
PyObject *reduce_to_none(PyObject *object, PyObject *ignored);
#define REDUCE_TO_NONE {"__reduce__", reduce_to_none, METH_NOARGS, NULL}

/* A Snapshot records what some dicts held when a decision was made, so that the hot path can tell that it stands. */
#pragma once

#include "native.h"

typedef struct Snapshot Snapshot;
extern PyTypeObject SnapshotType;

/* Never fails. */
bool snapshot_holds(Snapshot *snapshot);

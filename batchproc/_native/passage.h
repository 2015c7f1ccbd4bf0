/* One record's trip down a chain of processors, and what is to be done with it when the chain returns. */
#ifndef BATCHPROC_PASSAGE_H
#define BATCHPROC_PASSAGE_H

#include "native.h"

typedef struct Passage Passage;
extern PyTypeObject PassageType;

/* Calls `queue(record)` when the passage ends, or now if it has. -1 with an exception set. */
int passage_then(Passage *passage, PyObject *queue, PyObject *record);

#endif

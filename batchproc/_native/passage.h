/* One record's trip down a chain of processors, and what is to be done with it when the chain returns. */
#ifndef BATCHPROC_PASSAGE_H
#define BATCHPROC_PASSAGE_H

#include "native.h"

typedef struct Passage Passage;
extern PyTypeObject PassageType;

/* 1 if `queue(record)` will be called when the passage ends, 0 if it has ended, -1 with an exception set. */
int passage_add(Passage *passage, PyObject *queue, PyObject *record);

#endif

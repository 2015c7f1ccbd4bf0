/* Operating-system threads and wake-ups, which no monkey-patching can turn green. */
#ifndef BATCHPROC_THREADS_H
#define BATCHPROC_THREADS_H

#include "native.h"

/* Wakes one waiter. A ring that nobody is waiting for is kept for the next wait. */
typedef struct Notifier Notifier;
extern PyTypeObject NotifierType;

/* Never blocks, never fails and runs no Python code. */
void notify(Notifier *notifier);

/* Changes in the child of every fork, including one made from C that Python never hears of. */
extern unsigned long fork_generation;

/* Whether the calling thread was made by start_thread, or is running a greenlet for one that was. */
bool on_own_thread(void);

/* Calls `function`, which must never be freed, on a new thread of the main interpreter. The thread does not
 * count as our own, so it may wait for ours. The caller has no thread state. */
void start_guest_thread(PyObject *function, const char *name);

/* Names the calling thread, for debuggers and ps. */
void name_thread(const char *name);

#endif

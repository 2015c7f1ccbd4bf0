/* Operating-system threads and wake-ups, which gevent and eventlet cannot replace with greenlets. */
#pragma once

#include "native.h"

/* Wakes one waiter. A notification that nobody is waiting for is kept for the next wait. Any thread may notify. */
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

#ifndef _WIN32
#include <signal.h>

/* Both are safe in a signal handler, and need no GIL. */
int64_t monotonic_nanos(void);
void unblock_signal(int number); /* in the calling thread */
#endif

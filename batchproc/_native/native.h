/* What every file of the extension shares. */
#ifndef BATCHPROC_NATIVE_H
#define BATCHPROC_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

/* Before 3.13 the GIL is the only lock, and these are plain braces. Code between them
 * runs no Python code and never releases the GIL, so both builds see it as atomic. */
#if PY_VERSION_HEX < 0x030D0000
#define Py_BEGIN_CRITICAL_SECTION(op) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* Casts a function of any calling convention for a PyMethodDef. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

enum { SIGNAL_TRACES, SIGNAL_LOGS, SIGNAL_METRICS };
enum { PRIORITY_HIGH, PRIORITY_NORMAL, PRIORITY_LOW, PRIORITIES };

/* Each adds its file's names to the module. Returns -1 with an exception set on failure. */
int codec_init(PyObject *module);
int counters_init(PyObject *module);
int files_init(PyObject *module);
int frames_init(PyObject *module);
int gc_init(PyObject *module);
int intake_init(PyObject *module);
int json_init(PyObject *module);
int deferred_init(PyObject *module);
int processor_init(PyObject *module);
int repair_init(PyObject *module);
int requests_init(PyObject *module);
int resources_init(PyObject *module);
int ring_init(PyObject *module);
int schema_init(PyObject *module);
int sigterm_init(PyObject *module);
int threads_init(PyObject *module);

#endif

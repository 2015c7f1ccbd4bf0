/* Plain attributes: those that every SDK stores as they are, but for making a list a tuple. */
#pragma once

#include "encode/plain_span.h"

/* More than this are left to the SDK, since finding a key takes a scan. */
enum { MAX_PLAIN_ATTRIBUTES = 256 };

/* The value to store, or NULL if the pair is not plain. It never leaves an exception set. */
PyObject *plain_value(PyObject *key, PyObject *value, Py_ssize_t max_length);

/* Reads a dict, None or NULL into empty `attributes`. False if anything is not plain, which leaves them empty. */
bool attributes_read(Attributes *attributes, PyObject *given, Py_ssize_t max_count, Py_ssize_t max_length);

/* Adds or replaces `count` plain pairs. False, with nothing changed, if they might not all fit. Runs no Python code. */
bool attributes_update(Attributes *attributes, PyObject *const *items, int count, Py_ssize_t max_count);

PyObject *attributes_as_dict(Attributes *attributes);
void attributes_free(Attributes *attributes);

#pragma once

#include "proto/wire.h"

/* Applies a tuple of Rules to the span or log record in the buffer, whose resource and scope they suit.
 * 1 if it is kept, 0 if it is dropped, -1 with an exception set. It may run Python code.
 * A span that is `open` may yet come to match, so it gets every change that hides something, and is not counted. */
int rules_apply(PyObject *rules, Buffer *record, bool open);

#pragma once

#include "sdk/intake.h"

/* Notes that a span has started: in memory and, if `on_disk`, in the spool. -1 with the application's exception set. */
int track_span(Intake *intake, PyObject *span, bool on_disk);

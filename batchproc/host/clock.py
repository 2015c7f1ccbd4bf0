"""The clocks. They are read in C, so that a test's frozen time stops none of our timers or deadlines."""

from batchproc._native import monotonic, time_ns

__all__ = ["monotonic", "time_ns"]

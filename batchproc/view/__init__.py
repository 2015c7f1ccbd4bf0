"""Draws traces, logs and metrics as text, for `batchproc view` and for `batchproc serve` on a terminal."""

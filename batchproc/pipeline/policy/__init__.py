"""What to send and when, and what each answer means for the data. docs/guarantees.md states the rules.

Nothing here does I/O, takes a lock or reads a clock of its own, so a simulation can run days in seconds.
"""

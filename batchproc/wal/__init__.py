"""The write-ahead log: the ring's mapped segments, syncing them, and the recovery of orphaned files."""

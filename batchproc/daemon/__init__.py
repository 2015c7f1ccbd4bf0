"""The OTLP daemon: receivers, admin endpoints and lifecycle."""

"""The processors that plug into the OpenTelemetry SDK."""

"""Rules that drop, redact and annotate serialized records. docs/rules.md says what each does."""

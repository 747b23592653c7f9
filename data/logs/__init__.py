"""The in-memory event log, and the readers and writers of its files."""

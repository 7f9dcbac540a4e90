"""The event log, and LISTEN/NOTIFY."""

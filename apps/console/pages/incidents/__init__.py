"""Pages for incidents and alerts, and the signal sections of classes and hosts."""

"""Running trial jobs on a reserved host and observing it. Measurements and comparisons both use this."""

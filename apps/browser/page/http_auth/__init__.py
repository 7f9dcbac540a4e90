"""HTTP authentication for a job's requests."""

"""One executor for each kind of job: a capture, steps, a recording or a Python function."""

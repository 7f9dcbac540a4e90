"""The console log, the failed requests and the trace that a job can ask for."""

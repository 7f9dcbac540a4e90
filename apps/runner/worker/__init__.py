"""The worker process, which owns one browser and runs jobs in it."""

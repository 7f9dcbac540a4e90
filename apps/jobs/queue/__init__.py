"""Reading the queue: claimable jobs, backlog, wait forecasts, ceilings, and what a job waits for."""

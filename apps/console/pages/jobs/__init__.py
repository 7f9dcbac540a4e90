"""Pages for jobs and recurring jobs, and the "Try a job" form."""

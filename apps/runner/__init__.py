"""The processes on a host: the agent, and the django-q2 workers that own browsers."""

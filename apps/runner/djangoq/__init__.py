"""The django-q2 broker, and django-q2 clusters as child processes."""

"""Django's PostgreSQL backend, on connections that give up on a silent database."""

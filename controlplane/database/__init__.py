"""Django's PostgreSQL backend, with connections that require a writable server and time out on a silent one."""

"""`loadline up`: the embedded PostgreSQL, migrations, the process supervisor and the banner."""

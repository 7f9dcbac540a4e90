"""PostgreSQL connections, outages, advisory locks and helpers for raw SQL."""

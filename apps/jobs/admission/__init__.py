"""Accepting or refusing a submitted job: parsing, policy checks, backpressure and manual retries."""

"""Monitoring the fleet: metrics, alerts, backlog diagnosis, and incidents from opening to recovery."""

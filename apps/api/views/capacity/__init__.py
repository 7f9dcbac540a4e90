"""Endpoints for measurements, limits and the capacity planner."""

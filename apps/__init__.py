"""Loadline's Django apps and the libraries under them. docs/architecture.md lists them in import order."""

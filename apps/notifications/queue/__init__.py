"""Queueing deliveries from events, bounding the backlog, and running the lanes that send them."""

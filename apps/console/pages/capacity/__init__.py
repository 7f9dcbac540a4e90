"""Pages for measurements, limits, limit requests, the planner and peaks."""

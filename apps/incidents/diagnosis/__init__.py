"""Finding the bottleneck behind a class's backlog."""

"""Jobs, from admission to their final state."""

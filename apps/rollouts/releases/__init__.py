"""Adding candidate releases, recording each class's active release, and pruning local browser builds."""

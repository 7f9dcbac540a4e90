"""Forms that edit policy entries, generated from the entries' schemas."""

"""One module per kind of policy entry, with its schema and its rules for saving."""

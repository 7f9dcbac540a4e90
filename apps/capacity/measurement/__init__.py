"""Starting a measurement, searching for the limit, and drawing conclusions from its steps."""

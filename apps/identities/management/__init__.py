"""The `identity` management command."""

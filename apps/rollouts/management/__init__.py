"""The `loadline release` command."""

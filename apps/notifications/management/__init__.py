"""The `notifications` command."""

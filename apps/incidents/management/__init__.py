"""The `loadline incident` and `loadline why` commands."""

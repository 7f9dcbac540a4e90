"""The REST API. It holds no rule."""

"""The helpers that a class's Python function may import."""

from apps.browser.steps.python_functions import fan_out, save, secret, totp

__all__ = ["fan_out", "save", "secret", "totp"]

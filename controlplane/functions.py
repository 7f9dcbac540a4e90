"""What a class's Python function may call."""

from apps.browser.steps.python_functions import fan_out, save, secret

__all__ = ["fan_out", "save", "secret"]

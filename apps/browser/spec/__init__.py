"""What a job asks of a browser, as users write it."""

from apps.browser.spec.base import Model
from apps.browser.spec.outputs import Content, Output, Pdf, Screenshot
from apps.browser.spec.steps import Step
from apps.browser.spec.work import Viewport, Work

__all__ = ["Content", "Model", "Output", "Pdf", "Screenshot", "Step", "Viewport", "Work"]

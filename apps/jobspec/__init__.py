"""What a job asks of a browser, and what an attempt returns. No Django or Playwright."""

from apps.jobspec.base import Model
from apps.jobspec.outputs import Content, Output, Pdf, Screenshot
from apps.jobspec.steps import Step
from apps.jobspec.work import Viewport, Work

__all__ = ["Content", "Model", "Output", "Pdf", "Screenshot", "Step", "Viewport", "Work"]

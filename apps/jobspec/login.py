"""A class's `login` setting: how to tell that a session is logged in, and how to log in."""

from functools import cached_property
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from apps.core.auth import totp
from apps.jobspec.base import Model, Phrase, Selector, Url, field_check
from apps.jobspec.recording import Recording
from apps.jobspec.steps import Step
from apps.jobspec.work import Work, expand_selector

DEFAULT_STEP_TIMEOUT_S = 15
"""For a login step without its own timeout, so that a missing form is a failed login and not a slow job."""


class Sign(Model):
    """Something that a page shows. All that is given must hold."""

    selector: Selector | None = None
    """An element that is visible."""
    text: Phrase | None = None
    """Text in that element, or without `selector` in the page."""
    url: Phrase | None = None
    """Part of the page's URL. With `*` for any characters, it must match to the end."""
    title: Phrase | None = None
    """Part of the page's title."""

    _require_condition = field_check(Model.require_any, "selector", "text", "url", "title")


GivenSign = Annotated[Sign, BeforeValidator(expand_selector, json_schema_input_type=Selector | Sign)]


class Login(Model):
    logged_in: GivenSign | None = None
    """What every page shows while the session is logged in; with `check_url`, what that page shows."""
    logged_out: GivenSign | None = None
    """What a page shows once the session has lapsed, such as the login form."""
    check_url: Url | None = None
    """A page on which to tell, before the job's own."""
    url: Url | None = None
    """The login page."""
    steps: list[Step] = []
    """What to do there."""
    recording: Recording | None = None
    """In place of `steps`."""

    @model_validator(mode="after")
    def _require_sign_and_steps(self) -> Self:
        if not self.get_set_fields("logged_in", "logged_out"):
            raise ValueError("Give `logged_in` or `logged_out`, or both.")
        if bool(self.steps) == bool(self.recording):
            raise ValueError("Give the `steps` that log in, or a `recording` of them.")
        if not self.work.urls:
            raise ValueError("No page is ever opened. Give the login page's `url`.")
        if both := {name for _, name in self.work.sent_secrets} & {name for _, name in self.work.totp_secrets}:
            raise ValueError(totp.describe_sent_seed(min(both)))
        return self

    @property
    def page(self) -> str:
        return self.work.urls[0][1]

    @cached_property
    def work(self) -> Work:
        timeout = {"timeout_s": DEFAULT_STEP_TIMEOUT_S}
        steps = [step if step.timeout_s or step.optional else step.model_copy(update=timeout) for step in self.steps]
        return Work.model_construct(url=self.url, steps=steps, recording=self.recording)

"""The steps of a job."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from apps.jobspec.base import FileName, LoadState, Model, Name, Phrase, Pixels, Script, Selector, Text, Url, field_check
from apps.jobspec.outputs import PdfOptions, ScreenshotOptions

Offset = Annotated[float, Field(ge=-10_000_000, le=10_000_000)]
Index = Annotated[int, Field(ge=0, le=1_000_000)]


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def validate_strict_json(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        raise ValueError("Must be JSON, with finite numbers and valid Unicode.") from None
    return value


Frames = Annotated[
    list[Selector],
    Field(min_length=1, max_length=10),
    BeforeValidator(as_list, json_schema_input_type=Selector | list[Selector]),
]
Choices = Annotated[
    list[Text], Field(max_length=1000), BeforeValidator(as_list, json_schema_input_type=str | list[str])
]


class Condition(Model):
    """One thing to wait for."""

    selector: Selector | None = None
    """Wait for an element that matches."""
    state: Literal["visible", "hidden", "attached", "detached"] | None = None
    """With `selector` or `text`: the state to wait for; visible by default."""
    text: Phrase | None = None
    """Wait for this text on the page."""
    url: Phrase | None = None
    """Wait until the page's URL contains this. With `*` for any characters, it must match to the end."""
    script: Script | None = None
    """Wait until this JavaScript expression or function gives something true, once awaited. It must change nothing."""
    ms: Annotated[int, Field(ge=0, le=3_600_000)] | None = None
    """Wait this many milliseconds."""

    @model_validator(mode="after")
    def _require_one_condition(self) -> Self:
        self.require_one("selector", "text", "url", "script", "ms")
        if self.state and not self.get_set_fields("selector", "text"):
            raise ValueError("`state` needs `selector` or `text`.")
        return self


class BaseStep(Model):
    acts: ClassVar[bool] = False
    """The step may change something at the site."""

    timeout_s: Annotated[float, Field(gt=0, le=3600)] | None = None
    """How long the step may take. By default, what is left of the job's time."""
    optional: bool = False
    """Skip the step if its element or frame does not appear within `timeout_s`, or by default within 3 seconds."""

    @model_validator(mode="after")
    def _require_element_if_optional(self) -> Self:
        names = ("selector", "frame", "text") if isinstance(self, Condition) else ("selector", "frame")
        if self.optional and not any(getattr(self, name, None) for name in names):
            raise ValueError("`optional` skips a step whose element does not appear, and this step has no element.")
        return self


class FramedStep(BaseStep):
    frame: Frames | None = None
    """The selector of the iframe to work in, or a list of them from the outermost in."""


class Position(Model):
    """CSS pixels from the element's top left corner."""

    x: Pixels
    y: Pixels


class Goto(BaseStep):
    """Opens a URL."""

    do: Literal["goto"]
    url: Url
    """An http or https address."""
    wait_until: LoadState | None = None
    """By default the job's `wait_until`."""


class PointerStep(FramedStep):
    acts = True
    selector: Selector
    """Must match one element."""
    position: Position | None = None
    """By default the element's centre."""
    force: bool = False
    """Do not wait for the element to be still, enabled and uncovered."""
    popup: bool = False
    """The step opens a window, and the job goes on in that window until it closes."""


class Click(PointerStep):
    """Clicks an element."""

    do: Literal["click"]
    button: Literal["left", "right", "middle"] = "left"
    """The mouse button."""
    click_count: Annotated[int, Field(ge=1, le=3)] = 1
    """2 for a double click."""
    modifiers: Annotated[list[Literal["Alt", "Control", "ControlOrMeta", "Meta", "Shift"]], Field(max_length=5)] = []
    """Keys to hold."""


class Tap(PointerStep):
    """Touches an element. The job's profile must have `touch`."""

    do: Literal["tap"]


class Fill(FramedStep):
    """Replaces the text of a field."""

    acts = True
    do: Literal["fill"]
    selector: Selector
    """Must match one element."""
    value: Text | None = None
    """The text."""
    secret: Name | None = None
    """In place of `value`: the name of a secret of the job's identity."""
    totp: Name | None = None
    """In place of `value`: the name of a secret with a TOTP seed, whose current one-time code is typed."""

    _require_one_text = field_check(Model.require_one, "value", "secret", "totp")


class Select(FramedStep):
    """Chooses options of a `<select>`."""

    acts = True
    do: Literal["select"]
    selector: Selector
    """Must match one element."""
    value: Choices | None = None
    """The value of an option, or a list of them."""
    label: Choices | None = None
    """The label of an option, or a list of them."""
    index: Index | None = None
    """The position of an option, from 0."""

    _require_one_choice = field_check(Model.require_one, "value", "label", "index")


class UploadStep(FramedStep):
    """Chooses files in a file input, or in the file chooser that a click on the element opens."""

    acts = True
    do: Literal["upload"]
    selector: Selector
    """Must match one element. A file input may be hidden."""
    files: Annotated[list[Phrase], Field(min_length=1, max_length=1000)]
    """Names of the job's `assets`."""


class Press(FramedStep):
    """Presses a key."""

    acts = True
    do: Literal["press"]
    key: Name
    """Such as "Enter", "a" or "Control+A"."""
    selector: Selector | None = None
    """The element to focus first. By default the key goes where the focus is."""


class Hover(FramedStep):
    """Moves the mouse over an element."""

    do: Literal["hover"]
    selector: Selector
    """Must match one element."""


class Scroll(FramedStep):
    """Scrolls the page or an element. With only `selector`, brings that element into view."""

    do: Literal["scroll"]
    selector: Selector | None = None
    """The element to scroll, or to bring into view."""
    to: Literal["top", "bottom"] | None = None
    """The end to scroll to."""
    x: Offset | None = None
    """Pixels to scroll to the right."""
    y: Offset | None = None
    """Pixels to scroll down."""

    _require_destination = field_check(Model.require_any, "selector", "to", "x", "y")
    _allow_to_or_x = field_check(Model.allow_one, "to", "x")
    _allow_to_or_y = field_check(Model.allow_one, "to", "y")


class WaitFor(FramedStep, Condition):
    """Waits for one thing."""

    do: Literal["wait_for"]


class Expect(FramedStep):
    """Fails the job unless all that it names becomes true, within 5 seconds by default."""

    do: Literal["expect"]
    selector: Selector | None = None
    """The elements to judge. Alone, it expects one of them to be visible."""
    state: (
        Literal["visible", "hidden", "attached", "detached", "enabled", "disabled", "checked", "unchecked"] | None
    ) = None
    """The element's state."""
    text: Phrase | None = None
    """Text that the element shows, or without `selector` the page."""
    value: Text | None = None
    """The field's exact value."""
    count: Index | None = None
    """How many elements match."""
    url: Phrase | None = None
    """Part of the page's URL. With `*` for any characters, it must match to the end."""
    title: Phrase | None = None
    """Part of the page's title."""

    @model_validator(mode="after")
    def _require_expectation(self) -> Self:
        if self.selector is None and (set_fields := self.get_set_fields("state", "value", "count")):
            raise ValueError(f"`{set_fields[0]}` needs `selector`.")
        self.require_any("selector", "text", "url", "title")
        return self


class Evaluate(FramedStep):
    """Runs JavaScript in the page, and waits for the promise if it gives one."""

    acts = True
    do: Literal["evaluate"]
    script: Script
    """An expression, statements, or a function that is called with `arg`. It may use `await` and `return`."""
    arg: Annotated[Any, AfterValidator(validate_strict_json)] = None
    """Any JSON value."""
    as_: Name | None = Field(None, alias="as")
    """The name of the value in the job's `result`. Without it the value is dropped."""


class Extract(FramedStep):
    """Reads from elements into the job's `result`."""

    do: Literal["extract"]
    selector: Selector
    """The first match is read, once there is one."""
    as_: Name = Field(alias="as")
    """The name of the value in the job's `result`."""
    property: Literal["text", "html", "value"] | None = None
    """What to read: the text as shown (the default), the inner HTML, or a field's value."""
    attribute: Name | None = None
    """In place of `property`: an attribute to read; null where it is absent."""
    all: bool = False
    """Read a list from every match, without waiting for one."""

    _allow_property_or_attribute = field_check(Model.allow_one, "property", "attribute")


class ScreenshotStep(FramedStep, ScreenshotOptions):
    """Keeps a screenshot as an artifact."""

    do: Literal["screenshot"]
    name: FileName | None = None
    """The artifact's name; `step-N.png` by default."""

    @model_validator(mode="after")
    def _require_selector_with_frame(self) -> Self:
        if self.frame and not self.selector:
            raise ValueError("`frame` needs `selector`.")
        return self


class PdfStep(BaseStep, PdfOptions):
    """Keeps a PDF as an artifact."""

    do: Literal["pdf"]
    name: FileName | None = None
    """The artifact's name; `step-N.pdf` by default."""


class Download(FramedStep):
    """Keeps a file as an artifact."""

    acts = True
    do: Literal["download"]
    selector: Selector | None = None
    """The element to click to start the download."""
    url: Url | None = None
    """In place of `selector`: the file's address, fetched with the job's cookies."""
    name: FileName | None = None
    """The artifact's name; by default the one that the site suggests."""

    _require_selector_or_url = field_check(Model.require_one, "selector", "url")


Step = Annotated[
    Goto
    | Click
    | Tap
    | Fill
    | Select
    | UploadStep
    | Press
    | Hover
    | Scroll
    | WaitFor
    | Expect
    | Evaluate
    | Extract
    | ScreenshotStep
    | PdfStep
    | Download,
    Field(discriminator="do"),
]

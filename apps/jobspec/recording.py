"""The format of a recording, as Chrome DevTools' Recorder exports it."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator
from pydantic.alias_generators import to_camel

from apps.egress.url_parsing import parse_url
from apps.jobspec.base import Model, Name, Script, Text
from apps.jobspec.steps import Index, Offset, as_list, validate_strict_json

BLANK = "about:blank"
MAIN = "main"

_FAKE_PATH = "C:\\fakepath\\"
"""What a browser puts before the file's name in the `value` of a file input, on every platform."""
_NEW_TAB = re.compile(r"about:blank|(chrome|edge|brave)://(newtab|new-tab-page(-third-party)?)/?")


def _parse_url_or_blank(url: str) -> str:
    """Parse a URL, treating the browser's new-tab page as blank. A recording often begins there."""
    return BLANK if _NEW_TAB.fullmatch(url) else parse_url(url)


def _validate_target(target: str) -> str:
    if target not in (MAIN, "") and not re.match("[a-z][a-z+.-]*:", target):
        raise ValueError("Must be `main`, or the URL of a window or a frame.")
    return target or MAIN


def _drop_empty_chains(chains: list[list[str]]) -> list[list[str]]:
    if not (usable := [chain for chain in chains if chain and all(chain)]):
        raise ValueError("Must not be empty.")
    return usable


# An accessible name may be all the text of a large element.
SelectorPart = Annotated[str, Field(max_length=100_000)]
Chain = Annotated[
    list[SelectorPart], Field(max_length=30), BeforeValidator(as_list, json_schema_input_type=str | list[str])
]
Selectors = Annotated[list[Chain], Field(max_length=20), AfterValidator(_drop_empty_chains)]
Milliseconds = Annotated[float, Field(ge=0, le=3_600_000)]
Side = Annotated[int, Field(ge=1, le=16_384)]
Throughput = Annotated[float, Field(ge=-1, le=1e12)]


class Exported(Model):
    """Recorder and its extensions save more than a replay needs. The rest is dropped, and so never stored."""

    model_config = ConfigDict(extra="ignore", alias_generator=to_camel)


class AssertedEvent(Exported):
    type: Literal["navigation"]


class BaseRecorded(Exported):
    acts: ClassVar[bool] = False
    """The step may change something at the site."""

    timeout: Milliseconds | None = None
    """Milliseconds that the step may take. By default, the recording's."""
    asserted_events: Annotated[list[AssertedEvent], Field(max_length=100)] = []
    """The step leads to a navigation, which is waited for."""
    target: Annotated[str, Field(max_length=32_768), AfterValidator(_validate_target)] = MAIN
    """`main`, or the URL of another window or of a frame."""
    frame: Annotated[list[Index], Field(max_length=20)] = []
    """The position of each frame among its parent's, from the target inwards."""
    optional: bool = False
    """Added by hand: skip the step if its element does not appear within `timeout`, or by default within 3 seconds."""

    @model_validator(mode="after")
    def _require_element_if_optional(self) -> Self:
        if self.optional and (isinstance(self, RecordedElementWait) or not getattr(self, "selectors", None)):
            raise ValueError("Only a step that clicks, hovers over, changes or scrolls an element can be `optional`.")
        return self


class OnElement(BaseRecorded):
    selectors: Selectors
    """Alternatives, best first. Each is a selector, or a chain of them from an ancestor down."""


class RecordedNavigate(BaseRecorded):
    type: Literal["navigate"]
    url: Annotated[str, Field(min_length=1, max_length=32_768), AfterValidator(_parse_url_or_blank)]


class RecordedClick(OnElement):
    acts = True
    type: Literal["click", "doubleClick"]
    offset_x: Offset | None = None
    offset_y: Offset | None = None
    button: Literal["primary", "auxiliary", "secondary", "back", "forward"] = "primary"
    device_type: Literal["mouse", "pen", "touch"] = "mouse"
    duration: Milliseconds = 0
    """Milliseconds for which the button is held."""


class RecordedHover(OnElement):
    type: Literal["hover"]


class TotpSecret(Model):
    """In a job's `secrets`: the step types a one-time code, and not the secret itself."""

    totp: Name
    """The name of a secret with a TOTP seed."""


RecordedSecret = Annotated[
    Annotated[Name, Tag("name")] | Annotated[TotpSecret, Tag("object")],
    Discriminator(lambda value: "object" if isinstance(value, dict | TotpSecret) else "name"),
]


class RecordedChange(OnElement):
    acts = True
    type: Literal["change"]
    value: Text | None = None
    secret: Name | None = None
    """In place of `value`: the name of a secret of the job's identity. The job's `secrets` puts it here."""
    totp: Name | None = None
    """In place of `value`: the name of a secret with a TOTP seed, whose current one-time code is typed."""
    digit: Annotated[int, Field(ge=1, le=8)] | None = None
    """With `totp`, where each digit of the code has its own field: which digit this step types."""

    @model_validator(mode="after")
    def _require_one_text(self) -> Self:
        self.require_one("value", "secret", "totp")
        if self.digit and not self.totp:
            raise ValueError("`digit` needs `totp`.")
        return self

    @property
    def file_name(self) -> str | None:
        """Return the name of the file that was chosen, if the step changed a file input."""
        return self.value.removeprefix(_FAKE_PATH) if self.value and self.value.startswith(_FAKE_PATH) else None


class RecordedKey(BaseRecorded):
    acts = True
    type: Literal["keyDown", "keyUp"]
    key: Name


class RecordedScroll(BaseRecorded):
    type: Literal["scroll"]
    selectors: Selectors | None = None
    """The element that scrolls; by default the page."""
    x: Offset = 0
    y: Offset = 0


class RecordedClose(BaseRecorded):
    type: Literal["close"]


class RecordedViewport(BaseRecorded):
    type: Literal["setViewport"]
    width: Side
    height: Side
    device_scale_factor: Annotated[float, Field(ge=0.1, le=8)] = 1
    is_mobile: bool = False
    has_touch: bool = False
    is_landscape: bool = False


class RecordedNetwork(BaseRecorded):
    type: Literal["emulateNetworkConditions"]
    download: Throughput
    """Bytes a second; 0 or -1 for no limit."""
    upload: Throughput
    latency: Milliseconds


class RecordedElementWait(OnElement):
    type: Literal["waitForElement"]
    operator: Literal[">=", "==", "<="] = ">="
    count: Index = 1
    visible: bool | None = None
    """If given, only visible elements count. False waits for the opposite of the rest."""
    properties: Annotated[dict[str, Any], Field(max_length=50), AfterValidator(validate_strict_json)] = {}
    attributes: Annotated[dict[Name, Text | None], Field(max_length=50)] = {}


class RecordedExpressionWait(BaseRecorded):
    type: Literal["waitForExpression"]
    expression: Script


RecordedStep = Annotated[
    RecordedNavigate
    | RecordedClick
    | RecordedHover
    | RecordedChange
    | RecordedKey
    | RecordedScroll
    | RecordedClose
    | RecordedViewport
    | RecordedNetwork
    | RecordedElementWait
    | RecordedExpressionWait,
    Field(discriminator="type"),
]


class Recording(Exported):
    """An export of Chrome DevTools' Recorder, in JSON."""

    title: Annotated[str, Field(max_length=4096)] = ""
    timeout: Milliseconds | None = None
    """Milliseconds that each step may take. By default, what is left of the job's time."""
    steps: Annotated[list[RecordedStep], Field(min_length=1)]

    def to_stored_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

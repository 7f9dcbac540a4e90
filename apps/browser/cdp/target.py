"""A target of a context: a page, an out-of-process iframe or a worker."""

from dataclasses import dataclass

from apps.browser.cdp.connection import CdpSession
from apps.browser.cdp.page import Page

TOP_LEVEL_TYPES = ("page", "shared_worker", "service_worker")
NESTED_TYPES = ("iframe", "worker")


@dataclass(eq=False)
class Target:
    id: str
    type: str
    session: CdpSession
    page: Page | None
    """None for a shared or a service worker, and for the workers that they start."""
    frame_id: str
    """The target's own frame, or the one that started the worker."""
    pause_count: int = 1
    """A new target runs no script and loads nothing until `release` has been called this many times."""

    @property
    def has_documents(self) -> bool:
        return self.type in ("page", "iframe")

    def release(self) -> None:
        self.pause_count -= 1
        if not self.pause_count:
            self.session.post("Runtime.runIfWaitingForDebugger")


def build_auto_attach_params(types: tuple[str, ...]) -> dict[str, object]:
    wanted = [{"type": target_type} for target_type in types]
    return {"autoAttach": True, "waitForDebuggerOnStart": True, "flatten": True, "filter": wanted}

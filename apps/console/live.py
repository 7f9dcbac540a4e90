from typing import Any

from apps.core.events import Hint


def hear(hint: Hint) -> None: ...


async def application(scope: Any, receive: Any, send: Any) -> None: ...

"""Storage errors. Every backend raises FileNotFoundError for a missing file, and this for anything else."""

from apps.core.errors import Unavailable


class StorageUnavailable(Unavailable):
    """The storage is unreachable or refuses a request. Users see `cause`, so it has no address, path or credential."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The artifacts' storage is unreachable or refusing: {cause}.", retry_after_s=5)

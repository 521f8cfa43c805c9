"""The only way in for torch's private names.

Each module here takes its names inside `required_of_torch`. It imports nothing of ours but
`errors`, so a name that cannot be found is torch's doing and never a slip of our own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from inductor_safe.errors import UnsupportedTorchError

NEWEST_TESTED = (2, 16)


@contextlib.contextmanager
def required_of_torch() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UnsupportedTorchError(f"torch {torch.__version__}: {error}") from error


def why_untested() -> str | None:
    """A sentence for the user if this torch is newer than any that the tests have run on."""
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if release <= NEWEST_TESTED:
        return None
    newest = ".".join(map(str, NEWEST_TESTED))
    return (
        f"torch {torch.__version__} is newer than {newest}, the newest that inductor_safe was "
        "tested with; keep the run-time check on"
    )

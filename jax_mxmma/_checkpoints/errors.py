"""How a fault in a checkpoint is reported."""

import contextlib
from collections.abc import Iterator


class CheckpointError(ValueError):
    """A fault in a checkpoint, in a message that starts with the file."""


@contextlib.contextmanager
def interpreting(file: object, what: str) -> Iterator[None]:
    """Blames `what`, in `file`, for JSON that is not as its producer writes it."""
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file}: {what} is malformed ({error!r})") from error

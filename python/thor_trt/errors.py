"""The exceptions that thor-trt raises, and the wording that messages share."""

_LISTED_NAMES = 8


class Error(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class BadRequest(Error):
    """A caller's mistake in one request to a language model, which goes on working."""


class ContextFull(BadRequest):
    """The prompt is longer than the model's context."""


class QueueFull(Error):
    """Too many requests are waiting. The same one may succeed later."""


class Closed(Error):
    """The model was closed before the request ended."""


class MachineFault(Error):
    """The GPU, the memory or the bundle failed, and the request was not to blame."""


class OutOfMemory(MachineFault):
    """An Error of its own, so that a caller can name the option that needs less."""


def amount(size: int) -> str:
    """A count of bytes, as messages give it."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def abridge(names: list[str]) -> str:
    rest = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")

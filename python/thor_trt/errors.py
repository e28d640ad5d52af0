"""The exceptions that a user's mistake raises, and the wording that messages share."""


class Error(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class OutOfMemory(Error):
    """An Error of its own, so that a caller can name the option that needs less."""


def amount(size: int) -> str:
    """A count of bytes, as messages give it."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"

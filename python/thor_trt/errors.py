"""The one exception that a user's mistake raises."""


class Error(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class OutOfMemory(Error):
    """An Error of its own, so that a caller can name the option that needs less."""

"""The one exception that a user's mistake raises."""


class Error(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""

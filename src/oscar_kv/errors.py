"""The one exception type of the public interface."""


class OscarError(Exception):
    """A problem that the user can fix. The message is one line: the cause, then the fix."""

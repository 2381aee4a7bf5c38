"""The one exception that users are meant to read."""


class Nas3dError(Exception):
    """Bad input or an unmet request. The message names the file or field, and the cause."""

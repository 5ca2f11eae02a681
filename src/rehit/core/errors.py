"""Every error that rehit raises on purpose.

RehitError
├── ConfigError        a flag, setting or argument is wrong
├── InputError         a file or value that the user brought cannot be used
├── MissingExtraError  a feature needs an extra that is not installed
└── StoreError         a store failed; look-ups turn this into a counted miss
"""


class RehitError(Exception):
    """The base of rehit's errors. The message names the cause and is fit to show to a user."""


class ConfigError(RehitError, ValueError):
    """A flag, setting or argument is wrong."""


class InputError(RehitError, ValueError):
    """A file or value that the user brought cannot be used."""


class MissingExtraError(RehitError, ImportError):
    """A feature needs an extra that is not installed."""


class StoreError(RehitError):
    """A store failed."""


def first_line(error: BaseException) -> str:
    """The first line of another library's error, for quoting in a message."""
    return str(error).strip().partition("\n")[0]

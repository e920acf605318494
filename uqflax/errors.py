"""The errors and warnings that uqflax raises on purpose."""

import sys
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """Data, options or a work directory cannot be used. One line names the cause and the fix."""


class FitError(RuntimeError):
    """A fit went wrong while it ran, such as a member that diverged."""


class UqflaxWarning(UserWarning):
    """The result is right, but it may not be what the user hoped for."""


class NotAssessableError(InputError):
    """The draws cannot answer the question, as when one member is asked for its disagreement."""


class Stopped(SystemExit):
    """A fit has saved its state after SIGTERM or Ctrl-C. Running it again resumes it."""

    def __init__(self, signal_number: int):
        self.status = 128 + signal_number
        super().__init__(self.status)


def storage_errors() -> tuple[type[Exception], ...]:
    """For an `except` clause. A bucket that is busy or out of reach raises no OSError."""
    gcsfs = sys.modules.get("gcsfs.retry")  # It is slow to import, and raises nothing until it is.
    return (OSError, gcsfs.HttpError, *gcsfs.RETRIABLE_EXCEPTIONS) if gcsfs else (OSError,)


def warn(notes: Iterable[str], stacklevel: int = 2) -> None:
    """Warn once of each distinct note. `stacklevel` counts as it would in the caller."""
    for note in dict.fromkeys(notes):
        warnings.warn(note, UqflaxWarning, stacklevel=stacklevel + 1)

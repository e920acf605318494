"""Exit statuses."""

from uqflax.errors import InputError

DONE, FAILED, BAD_INPUT, FAILED_VERDICT, INTERRUPTED = 0, 1, 2, 3, 130


def of_error(error: Exception) -> int:
    return BAD_INPUT if isinstance(error, InputError) else FAILED

"""Options for reading a table."""

from typing import Any

from uqflax.errors import InputError
from uqflax.options import Options, option


def _mark(given: Any) -> str:
    if given not in (".", ","):
        raise InputError(f"--decimal must be '.' or ',', not {given!r}.")
    return given


def _markers(given: Any) -> tuple[str, ...]:
    each = given if isinstance(given, tuple | list) else [given]
    return tuple(str(value).strip() for value in each)


class Reading(Options):
    """How a table is written down. Whatever is None is guessed, and the guess is reported."""

    delimiter: str | None = option(None, "What separates cells: one character, tab or space.")
    decimal: str | None = option(
        None, "The decimal mark, . or , (the other one groups thousands).", convert=_mark
    )
    encoding: str | None = option(None, "The text encoding, such as utf-8 or cp1252.")
    header_row: int | None = option(
        None, "The line that names the columns, from 1; 0 for none.", at_least=0
    )
    missing: tuple[str, ...] = option(
        (), "Further values that mean missing, such as -200.", convert=_markers
    )

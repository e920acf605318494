"""Match column names and labels as a person would: case, spacing and Unicode form aside."""

import difflib
import itertools
import unicodedata
from collections.abc import Callable, Collection, Iterable
from typing import Any

from uqflax.errors import InputError


def tidy(text: str) -> str:
    """One spelling for text that looks the same: one Unicode form, single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def fold(text: str) -> str:
    """A key that also ignores letter case and variants such as full-width letters."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def match(text: str, choices: Collection[str]) -> str | None:
    """The choice that `text` spells, if exactly one does."""
    if text in choices:
        return text
    alike = [choice for choice in choices if fold(choice) == fold(text)]
    return alike[0] if len(alike) == 1 else None


def find_columns(
    names: Iterable[str], columns: Collection[str], taken: Collection[str] = ()
) -> tuple[str, ...]:
    """Each name as `columns` spells it. A column in `taken` answers only to its exact name."""
    free = [column for column in columns if column not in taken]
    found = []
    for name in names:
        column = name if name in columns else match(name, free)
        if column is None:
            raise InputError(f"There is no column {name!r}. {suggest(name, free or columns)}")
        if column != name:
            free.remove(column)  # One column must not answer to two different names.
        found.append(column)
    return tuple(found)


def suggest(text: str, choices: Collection[str]) -> str:
    """A sentence that offers the nearest choice, or else lists the first few."""
    by_key = {fold(choice): choice for choice in choices}
    near = difflib.get_close_matches(fold(text), by_key, n=1)
    near = near or [key for key in by_key if key.startswith(fold(text))]
    if near:
        return f"Did you mean {by_key[near[0]]!r}?"
    return f"There are only {listing(choices)}."


def listing(items: Collection[str], limit: int = 12) -> str:
    """The first few items, quoted, for a message."""
    return few(items, limit, repr)


def few(items: Collection[Any], limit: int = 8, text: Callable[[Any], str] = str) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(map(text, itertools.islice(items, limit)))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"

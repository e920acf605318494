"""Match column names and labels as a person would: case, spacing and Unicode form aside."""

import difflib
import fnmatch
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from uqflax.errors import InputError

COMPARED = 100  # characters of a long name, since likeness takes more than linear time


def tidy(text: str) -> str:
    """One spelling for text that looks the same: one Unicode form, single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def fold(text: str) -> str:
    """A key that also ignores letter case and variants such as full-width letters."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def words_of(name: str) -> str:
    """A name such as galaxyID or run_no as lower-case words."""
    return re.sub(r"[\s_.-]+", " ", fold(re.sub(r"([a-z])([A-Z])", r"\1 \2", name))).strip()


def match(text: str, choices: Collection[str]) -> str | None:
    """The choice that `text` spells, if exactly one does."""
    if text in choices:
        return text
    key = fold(text)
    alike = [choice for choice in choices if fold(choice) == key]
    return alike[0] if len(alike) == 1 else None


def with_patterns(names: Iterable[str], columns: Collection[str]) -> tuple[str, ...]:
    """The names, with each one such as "D*" replaced by all the columns that it matches, in order.

    A name that is a column's own is no pattern. That of a 2-d array, "D", stands for its columns
    "D_0", "D_1" and so on. Letter case counts only if some column has it so.
    """
    found: list[str] = []
    columns = dict.fromkeys(columns)
    for name in names:
        if "*" not in name or match(name, columns):
            is_array = f"{name}_0" in columns and not match(name, columns)
            numbered = (f"{name}_{i}" for i in itertools.count())
            found += itertools.takewhile(columns.__contains__, numbered) if is_array else [name]
            continue
        pattern = name.replace("[", "[[]").replace("?", "[?]")
        exact = [column for column in columns if fnmatch.fnmatchcase(column, pattern)]
        alike = exact or [c for c in columns if fnmatch.fnmatchcase(fold(c), fold(pattern))]
        if not alike:
            raise InputError(f"No column matches {name!r}, among {listing(columns)}.")
        found += alike
    return tuple(found)


def in_order_of(targets: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Columns that a pattern found, each in the place of the target whose name or numbers it has.

    If they do not pair off so, they stay as they are.
    """
    for before, _, after in (names[0].partition(t) for t in targets if t in names[0]):
        if set(wanted := tuple(before + target + after for target in targets)) == set(names):
            return wanted
    ours, theirs = ([tuple(re.findall(r"\d+", n)) for n in each] for each in (targets, names))
    by_numbers = dict(zip(theirs, names, strict=True))
    is_paired = len(by_numbers) == len(names) and sorted(ours) == sorted(theirs)
    return tuple(map(by_numbers.__getitem__, ours) if is_paired else names)


def find_all(names: Iterable[str], columns: Collection[str]) -> tuple[str, ...]:
    """`find_columns`, for names that may be patterns."""
    return find_columns(with_patterns(names, columns), dict.fromkeys(columns))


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
    text, by_key = fold(text)[:COMPARED], {fold(choice)[:COMPARED]: choice for choice in choices}
    near = difflib.get_close_matches(text, by_key, n=1)
    near = near or [key for key in by_key if key.startswith(text)]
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

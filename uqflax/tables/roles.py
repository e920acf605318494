"""Give each column its role: target, feature, known error, or left out."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uqflax.errors import InputError
from uqflax.options import Options, option
from uqflax.tables.containers import (
    as_floats,
    as_pandas,
    column_names,
    names_columns,
    require_same_rows,
)
from uqflax.tables.kinds import (
    MAX_CATEGORIES,
    ROW_NUMBERS,
    categories_of,
    counts_rows,
    holds_dates,
    holds_numbers,
    seldom_repeats,
    why_left_out,
)
from uqflax.tables.names import find_columns, in_order_of, listing, match, with_patterns, words_of
from uqflax.tables.table import Table, encode_labels, encode_numbers

ROLES = ("target", "features", "drop", "categorical", "errors")
# Why a column is left out, where the user asked for that.
ASKED = DROPPED, UNCHOSEN, GROUPED = "named in --drop", "not in --features", "named in --groups"
COMMON_SENTINELS = (-99999, -9999, -999.9, -999, -200, -99.99, -99.9, -99, 999, 9999, 99999)


def _names(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))


class Columns(Options):
    """The role of each column."""

    target: tuple[str, ...] = option((), "The columns to predict; 'D*' names many.", convert=_names)
    features: tuple[str, ...] = option(
        (), "The input columns; by default every usable one.", convert=_names
    )
    drop: tuple[str, ...] = option((), "Columns to leave out.", convert=_names)
    categorical: tuple[str, ...] = option(
        (), "Columns of categories, with labels taken as written.", convert=_names
    )
    task: str | None = option(
        None, "By default, as the target looks.", choices=("regression", "classification")
    )
    errors: tuple[str, ...] = option(
        (), "Columns of known measurement sds, one per target.", convert=_names
    )


@dataclasses.dataclass(frozen=True)
class Feature:
    """One input column of a table."""

    name: str
    categories: tuple[str, ...] | None = None  # None for numbers
    has_missing: bool = False


def resolve_columns(columns: Columns, table: Table) -> Columns:
    """The same roles under the table's own spelling of each name, checked for conflicts."""
    found: dict[str, Any] = {}
    # A pattern leaves out the columns that are named outright, and "D*" those of "D*_err".
    names = dict.fromkeys(table.names)
    taken = {match(n, names) for role in ROLES[:3] for n in getattr(columns, role) if "*" not in n}
    labelled = {match(name, names) for name in columns.categorical}
    for role in "errors", "drop", "target", "features", "categorical":
        given = getattr(columns, role)
        skipped = {"categorical": set(), "target": taken | labelled}.get(role, taken) - set(given)
        expanded = with_patterns(given, [name for name in names if name not in skipped])
        found[role] = find_columns(expanded, names)
        taken.update(found[role])
    if len(found["errors"]) > len(columns.errors):
        found["errors"] = in_order_of(found["target"], found["errors"])
    columns = columns.replace(**found)
    if not columns.target:
        raise InputError(
            f"Name the column to predict with --target: one of {listing(table.names)}."
        )
    if columns.errors and len(columns.errors) != len(columns.target):
        raise InputError(f"--errors must name one column for each of {listing(columns.target)}.")
    uses = Counter([*columns.target, *columns.features, *columns.drop, *set(columns.errors)])
    name, count = uses.most_common(1)[0]
    if count > 1:
        raise InputError(f"Name {name!r} only once in --target, --features, --drop and --errors.")
    return columns


def choose_features(
    table: Table, columns: Columns, required: bool = True
) -> tuple[list[str], dict[str, str]]:
    """The features, and why each other column that has no role is left out.

    Features are not `required` where the inputs are given apart from the table, as images are.
    """
    others = [name for name in table.names if name not in columns.target + columns.errors]
    left_out = dict.fromkeys(columns.drop, DROPPED)
    if columns.features:
        unused = [name for name in others if name not in columns.features]
        return list(columns.features), dict.fromkeys(unused, UNCHOSEN) | left_out
    exempt = {*left_out, *table.unnamed, *columns.categorical}
    screened = [name for name in others if name not in exempt]
    reasons = table.share.map(functools.partial(why_left_out, table), screened)
    left_out |= {name: why for name, why in zip(screened, reasons, strict=True) if why}
    # A bare 1, 2, 3, ... is a real input when nothing else is left to learn from.
    counts = table.share.map(
        lambda name: name not in left_out and counts_rows(table, name), screened
    )
    counters = list(itertools.compress(screened, counts))
    if len(left_out) + len(counters) < len(others) or not required:
        left_out |= dict.fromkeys(counters, ROW_NUMBERS)
    if required and len(left_out) == len(others):
        listed = "".join(f"; {name!r}: {why}" for name, why in list(left_out.items())[:6])
        raise InputError(f"No column is left as an input{listed}. Name the inputs in --features.")
    return [name for name in others if name not in left_out], left_out


def describe_features(
    table: Table, names: list[str], categorical: tuple[str, ...]
) -> tuple[Feature, ...]:
    """Learn the categories of these columns, and which of them have missing values."""

    def labels_of(name: str) -> tuple[str, ...] | None:
        if name in table.unnamed and table.frame[name].dtype.kind in "biuf":
            is_numeric = True
        elif name not in categorical and holds_dates(table, name):
            raise InputError(
                f"Column {name!r} holds dates or times. Convert them to numbers, such as days."
            )
        else:
            is_numeric = holds_numbers(table, name)
        is_label = name in categorical or not is_numeric
        return categories_of(table, name, verbatim=name in categorical) if is_label else None

    def count_gaps(group: list[str]) -> np.ndarray:
        if (labels := categories[group[0]]) is not None:
            return np.isnan(encode_labels(table, group[0], labels)).sum(keepdims=True)
        return np.isnan(encode_numbers(table, group)).sum(axis=0)

    categories = dict(zip(names, table.share.map(labels_of, names), strict=True))
    numeric = [name for name in names if categories[name] is None]
    groups = [[name] for name in names if table.is_on_disk or categories[name] is not None]
    groups += [numeric] if numeric and not table.is_on_disk else []
    counts = table.share.map(count_gaps, groups)
    gaps = dict(zip(itertools.chain(*groups), itertools.chain(*counts), strict=True))
    if empty := [name for name in names if gaps[name] == len(table)]:
        raise InputError(f"Column {empty[0]!r} has no values. Leave it out of the features.")
    return tuple(Feature(name, categories[name], bool(gaps[name])) for name in names)


def find_classes(table: Table, columns: Columns) -> tuple | None:
    """The target's labels, sorted unless they have their own order; None for regression."""
    labelled = [
        n for n in columns.target if n in columns.categorical or not holds_numbers(table, n)
    ]
    if columns.task == "regression" or (columns.task is None and not labelled):
        is_empty = np.isnan(encode_numbers(table, columns.target)).all(axis=0)
        if is_empty.any():
            raise InputError(
                f"The target {columns.target[is_empty.argmax()]!r} has no values. Check --target."
            )
        return None
    name = (labelled or columns.target)[0]
    if len(columns.target) > 1:
        raise InputError(f"{name!r} holds classes, so it must be the only --target.")
    if columns.errors:
        raise InputError(f"{name!r} holds classes, which have no sd. Leave out --errors.")
    if has_ordered_classes(table, name):
        return _declared_classes(table, name)
    if name not in columns.categorical and seldom_repeats(table, name):
        if columns.task is None:
            problem = "it is neither a number nor a class that repeats. Correct it, or pass --task."
            raise table.cell_error(name, table.labels(name).codes >= 0, problem)
        if not labelled and (encode_numbers(table, [name]) % 1 > 0).any():
            raise InputError(
                f"{name!r} looks like a measurement, and nearly every value would be a class of "
                "its own. Use --task=regression, or name it in --categorical."
            )
    labels = categories_of(table, name, verbatim=name in columns.categorical)
    if len(labels) < 2:
        raise InputError(
            f"The target {name!r} needs two classes or more, but has {len(labels)}. Check --target."
        )
    if pd.api.types.infer_dtype(table.frame[name]) == "boolean":
        return (False, True)
    return tuple(sorted(_as_integers(labels)))


def has_ordered_classes(table: Table, name: str) -> bool:
    """Whether a column declares its categories and their order."""
    dtype = table.frame[name].dtype
    return isinstance(dtype, pd.CategoricalDtype) and bool(dtype.ordered)


def find_sentinels(table: Table, names: list[str]) -> dict[str, list[str]]:
    """Each value that can only mean missing, with those of the numeric columns that hold it."""
    columns = {name: table.numbers(name).values for name in names}
    suspects: dict[float, list[str]] = {}
    for name, values in columns.items():
        for extreme in {np.nanmin(values), np.nanmax(values)} & set(COMMON_SENTINELS):
            if (values == extreme).sum() > 1 and _stands_apart(extreme, values):
                suspects.setdefault(extreme, []).append(name)
    for value, found in suspects.items():
        for name, values in columns.items():
            if (values == value).any() and not _stands_apart(value, values):
                raise InputError(
                    f"{value:g} looks like a missing value in {listing(found, 3)}, but like a real "
                    f"one in {name!r}. Pass --missing={value:g}, or --missing=NA to keep it."
                )
    return {f"{value:g}": found for value, found in suspects.items()}


def mark_sentinels(table: Table, names: Sequence[str]) -> Table:
    """The table, with any sentinels in these numeric columns counted as missing, and a note.

    Only columns that were text are searched. Typed data can say NaN, and is taken as it is.
    """
    written = set(table.written)
    if not (found := find_sentinels(table, [name for name in names if name in written])):
        return table
    notes = tuple(
        f"Took {value} to mean missing, as in {listing(columns, 3)}. "
        "If it is a real value, pass --missing=NA."
        for value, columns in found.items()
    )
    return table.with_missing(tuple(found)).replace(notes=table.notes + notes)


def read_errors(
    errors: Any, index: pd.Index | None, targets: Sequence[str], known: Sequence[str] = ()
) -> np.ndarray:
    """Known measurement sds as float64, with any named columns in the order of the targets.

    `index` labels the rows of x, and `known` names the fit's columns of sds.
    """
    named = as_pandas(errors, "errors")
    if named is None:
        return as_floats(errors, "errors")
    if isinstance(named, pd.Series) and names_columns(named.index, targets):
        return as_floats(named, "errors", targets)[None]
    require_same_rows(x=index, errors=errors)
    names = column_names(named, "errors")
    if not names or len(names) == len(targets) == 1:
        return as_floats(named, "errors")
    for wanted in (known, targets):
        if wanted and all(match(name, names) for name in wanted):
            return as_floats(named, "errors", wanted)
    return as_floats(named, "errors", _named_after(targets, names))


def _declared_classes(table: Table, name: str) -> tuple:
    """All the categories, even those with no row here, since a network's outputs follow them."""
    declared = pd.Series(table.frame[name].dtype.categories)
    labels = table.notation.labels(declared).levels
    if not 2 <= len(labels) <= MAX_CATEGORIES:
        raise InputError(
            f"The target {name!r} needs from 2 to {MAX_CATEGORIES} classes, but has {len(labels)}."
        )
    return _as_integers(labels)


def _as_integers(labels: Sequence[str]) -> tuple:
    """The labels as integers, if they all are."""
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", label) for label in labels)
    return tuple(map(int, labels)) if are_integers else tuple(labels)


def _stands_apart(value: float, values: np.ndarray) -> bool:
    others = values[(values != value) & ~np.isnan(values)]
    # With one other value, as in a dose of 0 or 999, the column is more likely a switch.
    return len(np.unique(others)) > 1 and np.abs(others - value).min() > abs(value) / 2


def _named_after(targets: Sequence[str], names: Sequence[str]) -> list[str]:
    """For each target, the one column whose name holds it, as mass_err holds mass."""
    columns: dict[str, list[str]] = {target: [] for target in targets}
    for name in names:
        held = [t for t in targets if f" {words_of(t)} " in f" {words_of(name)} "]
        longest = max(held, key=len, default="")
        if held and all(words_of(other) in words_of(longest) for other in held):
            columns[longest].append(name)
    if any(len(found) != 1 for found in columns.values()):
        raise InputError(
            f"Cannot tell which of the errors {listing(names)} goes with each of "
            f"{listing(targets)}. Name them as the targets, or pass an array in that order."
        )
    return [name for (name,) in columns.values()]

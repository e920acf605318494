"""Give each column its role: target, feature, known error, or left out."""

from collections import Counter
from typing import Any

from uqflax.data.columns import counts_rows, why_left_out
from uqflax.data.names import find_columns, listing
from uqflax.data.table import Table
from uqflax.errors import InputError
from uqflax.options import Options, option

ROLES = ("target", "features", "drop", "categorical", "errors")
# Why a column is left out, where the user asked for that.
ASKED = DROPPED, UNCHOSEN, GROUPED = "named in --drop", "not in --features", "named in --groups"


def _names(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))


class Columns(Options):
    """The role of each column."""

    target: tuple[str, ...] = option((), "The columns to predict.", convert=_names)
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


def resolve(columns: Columns, table: Table) -> Columns:
    """The same roles under the table's own spelling of each name, checked for conflicts."""
    found: dict[str, Any] = {
        role: find_columns(getattr(columns, role), table.frame.columns) for role in ROLES
    }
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


def choose_features(table: Table, columns: Columns) -> tuple[list[str], dict[str, str]]:
    """The features, and why each other column that has no role is left out."""
    others = [name for name in table.names if name not in columns.target + columns.errors]
    left_out = dict.fromkeys(columns.drop, DROPPED)
    if columns.features:
        unused = [name for name in others if name not in columns.features]
        return list(columns.features), dict.fromkeys(unused, UNCHOSEN) | left_out
    exempt = {*left_out, *table.unnamed, *columns.categorical}
    screened = [name for name in others if name not in exempt]
    left_out |= {name: why for name in screened if (why := why_left_out(table, name))}
    # A bare 1, 2, 3, ... is a real input when nothing else is left to learn from.
    counters = [n for n in screened if n not in left_out and counts_rows(table, n)]
    if len(left_out) + len(counters) < len(others):
        left_out |= dict.fromkeys(counters, "row numbers")
    if len(left_out) == len(others):
        reasons = "".join(f"; {name!r}: {why}" for name, why in list(left_out.items())[:6])
        raise InputError(f"No column is left as an input{reasons}. Name the inputs in --features.")
    return [name for name in others if name not in left_out], left_out

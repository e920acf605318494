"""Known measurement sds, matched to their rows by index and to their targets by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uqflax.data.arrays import as_floats, as_pandas, column_names, names_columns, require_same_rows
from uqflax.data.names import listing, match, words_of
from uqflax.data.table import Table, as_table
from uqflax.errors import InputError


def sds_of(errors: Any, x: Any, targets: Sequence[str], known: Sequence[str] = ()) -> np.ndarray:
    """`errors` as float64, with any named columns in the order of the targets.

    `x` is the container or `pd.Index` of the rows, and `known` names the fit's columns of sds.
    """
    named = as_pandas(errors, "errors")
    if named is None:
        return as_floats(errors, "errors")
    if isinstance(named, pd.Series) and names_columns(named.index, targets):
        return as_floats(named, "errors", targets)[None]
    require_same_rows(x=x, errors=errors)
    names = column_names(named, "errors")
    if not names or len(names) == len(targets) == 1:
        return as_floats(named, "errors")
    for wanted in (known, targets):
        if wanted and all(match(name, names) for name in wanted):
            return as_floats(named, "errors", wanted)
    return as_floats(named, "errors", _named_after(targets, names))


def sd_table(
    errors: Any, index: pd.Index | None, targets: Sequence[str], names: Sequence[str]
) -> Table:
    """`errors` as a table with the columns `names`, one for each target."""
    sds = sds_of(errors, index, targets, names)
    if sds.ndim not in (1, 2) or sds[:1].size != len(names):
        raise InputError(
            f"errors has shape {sds.shape}, but the fit takes {len(names)} for each row."
        )
    return as_table(dict(zip(names, sds.reshape(len(sds), -1).T, strict=True)))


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

"""Draws, predictions and their truths, lined up by the names that they carry."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.errors import InputError
from uqflax.tables.containers import as_array, as_floats, as_pandas, column_names, require_same_rows
from uqflax.tables.names import fold, listing
from uqflax.tables.notation import Notation
from uqflax.tables.table import Table, encode_labels

LEADING = ("replicate", "chain", "draw")  # in the order that every function takes them
SYNONYMS = {"member": "draw", "sample": "draw", "classes": "target", "class": "target"}
CHAINS, DRAWS = ("chain", "draw"), ("draw",)


class Labelled(NamedTuple):
    """An array with NaN where it was masked, and the labels of each axis that has any."""

    name: str  # for messages
    values: np.ndarray
    axes: tuple[pd.Index | None, ...]

    def require_axes(self, other: str, axes: Sequence[pd.Index | None]) -> None:
        """Refuse names or labels that differ from those of the `other` argument's axes."""
        for ours, theirs in zip(self.axes, axes, strict=False):
            if ours is None or theirs is None:
                continue
            roles = {_role(axis.name) for axis in (ours, theirs) if axis.name is not None}
            if len(roles) > 1 or not ours.equals(theirs):
                raise InputError(
                    f"{self.name} and {other} have different labels or dimensions, so their values "
                    "may not correspond. Put them in one order, or pass plain arrays."
                )


def labelled(values: Any, name: str, *layouts: tuple[str, ...]) -> Labelled:
    """Any container of numbers, whose leading axes are those of one of the `layouts`.

    Named dimensions are put in that order. Chains are joined where only draws are asked for.
    """
    if isinstance(values, list | tuple) and any(map(_has_labels, values[:1])):
        parts = [labelled(part, name, *(layout[1:] for layout in layouts)) for part in values]
        for part in parts:
            part.require_axes("its first item", parts[0].axes)
        return Labelled(name, as_floats([p.values for p in parts], name), (None, *parts[0].axes))
    if hasattr(values, "data_vars"):
        raise InputError(f"{name} is a Dataset. Pass one of {listing(list(values.data_vars))}.")
    if hasattr(values, "get_index"):  # xarray
        axes = tuple(pd.Index(values.get_index(dim), name=dim) for dim in values.dims)
        return _in_order(Labelled(name, _numbers(values.to_numpy(), name), axes), layouts)
    if (table := as_pandas(values, name)) is None:
        array = _numbers(values, name)
        return Labelled(name, array, (None,) * array.ndim)
    found = Labelled(name, _numbers(table.to_numpy(), name), tuple(table.axes))
    if any(_role(axis.name) in LEADING for axis in table.axes):
        return _in_order(found, layouts)
    columns = column_names(table, name)
    if columns and (min(map(len, layouts)) > 1 or any(_role(c) in LEADING for c in columns)):
        raise _not_laid_out(name, f"the columns {listing(columns)}", layouts)
    return found


def predictions(values: Any, name: str) -> Labelled:
    """(draws, rows) or (draws, rows, columns), where columns are targets or classes."""
    found = labelled(values, name, DRAWS)
    is_text = [axis is not None and axis.inferred_type == "string" for axis in found.axes]
    if is_text == [False, True] and found.axes[0] is not None and found.axes[0].name is None:
        raise InputError(f"{name} must be (draws, rows, ...). Pass one table as [{name}].")
    names = [None if axis is None else _role(axis.name) for axis in found.axes[1:]]
    if len(names) == 2 and all(names) and names[1] != "target" and is_text[1:] != [False, True]:
        raise InputError(
            f"{name} has the dimensions {names}. Call one of them 'target' or 'class'."
        )
    return found


def column_labels(axis: pd.Index | None) -> tuple | None:
    """Labels 0, 1, 2, ... are only positions, so give none."""
    return None if axis is None or list(axis) == list(range(len(axis))) else tuple(axis.tolist())


def aligned(columns: Sequence[str] | None = None, /, **given: Any) -> list[np.ndarray]:
    """Arguments for the same rows, as float64, with named columns in the order of `columns`.

    By default that is the first one's order. A single column needs no name to be matched by.
    """
    require_same_rows(**given)
    names = {name: column_names(values, name) for name, values in given.items()}
    columns = columns or next(filter(None, names.values()), ())

    def read(name: str) -> np.ndarray:
        is_ambiguous = columns and max(len(columns), len(names[name])) > 1
        return as_floats(given[name], name, columns if is_ambiguous else None)

    return list(map(read, given))


def class_indices(y: Any, classes: Sequence, rows: int, numbered: bool = False) -> np.ndarray:
    """(rows,) each label's place among the classes, as `encode_labels` finds it."""
    table = Table.from_container(y, Notation(), "y")
    if table.frame.shape != (rows, 1):
        raise InputError(
            f"y has shape {table.frame.shape}. Give one label for each of {rows} rows."
        )
    (name,) = table.names
    indices = encode_labels(table, name, [str(label) for label in classes], numbered)
    if (missing := np.isnan(indices)).any():
        raise table.cell_error(name, missing, "the label is missing. Remove the row.")
    return indices.astype(int)


def _has_labels(values: Any) -> bool:
    return isinstance(values, pd.DataFrame | pd.Series) or hasattr(values, "to_pandas")


def _numbers(values: Any, name: str) -> np.ndarray:
    """Of their own type where they have one, since draws can fill the memory."""
    array = as_array(values, name)
    return array if array.dtype.kind in "biuf" else as_floats(array, name)


def _role(name: Any) -> str | None:
    """'Chains', 'chain__' and '.chain' are all 'chain'."""
    if name is None:
        return None
    word = fold(str(name)).strip("._")
    return SYNONYMS.get(word) or SYNONYMS.get(word.removesuffix("s"), word.removesuffix("s"))


def _in_order(found: Labelled, layouts: Sequence[tuple[str, ...]]) -> Labelled:
    name, values, axes = found
    roles = [_role(axis.name) for axis in axes if axis is not None]
    places = {role: place for place, role in enumerate(LEADING)} | {"target": len(LEADING) + 1}
    order = np.argsort([places.get(role or "", len(LEADING)) for role in roles], kind="stable")
    values, axes = values.transpose(order), tuple(axes[i] for i in order)
    leading = tuple(roles[i] for i in order if roles[i] in LEADING)
    if leading in layouts:
        return Labelled(name, values, axes)
    if leading[-2:] == CHAINS and (*leading[:-2], *DRAWS) in layouts:
        at = len(leading) - 2
        values = values.reshape(*values.shape[:at], -1, *values.shape[at + 2 :])
        return Labelled(name, values, (*axes[:at], None, *axes[at + 2 :]))
    raise _not_laid_out(name, f"the dimensions {listing(list(map(str, roles)))}", layouts)


def _not_laid_out(name: str, what: str, layouts: Sequence[tuple[str, ...]]) -> InputError:
    shapes = " or ".join(f"({', '.join([*layout, '...'])})" for layout in layouts)
    return InputError(
        f"{name} has {what}, but must be {shapes}. Name its dimensions so, or pass a plain array."
    )

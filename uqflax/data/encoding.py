"""Turn columns into float64 arrays, refusing any cell that would have to be guessed."""

import re
from collections.abc import Sequence

import numpy as np

from uqflax.data.cells import BITS, MISSING_LABELS, NUMBER_LIKE
from uqflax.data.names import fold, match, suggest
from uqflax.data.table import Table

NAME_THE_MARK = "Write all numbers alike, and name the decimal mark: --decimal=. or --decimal=,"


def encode_numbers(table: Table, names: Sequence[str]) -> np.ndarray:
    """Columns as a (rows, columns) array, NaN where missing. It may be a view of the table."""
    columns = table.frame[list(names)]
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in columns.dtypes)
    if is_plain and not table.notation.missing:
        values = columns.to_numpy(np.float64)
    else:
        values = np.stack([_checked_numbers(table, name) for name in names]).T
    if (infinite := np.isinf(values)).any():
        column = infinite.any(axis=0).argmax()
        marker = values[infinite[:, column].argmax(), column]
        problem = f"it is infinite. Correct it, or pass --missing={marker}."
        raise table.cell_error(names[column], infinite[:, column], problem)
    return values


def encode_labels(
    table: Table, name: str, categories: Sequence[str], numbered: bool = False
) -> np.ndarray:
    """A column as (rows,) positions in `categories`, NaN where missing.

    If the categories are `numbered`, a column may hold those positions in place of labels.
    """
    levels, index = table.labels(name)
    positions = {category: i for i, category in enumerate(categories)}
    if unknown := set(levels) - positions.keys() - MISSING_LABELS:
        ids = {str(i): i for i in range(len(categories))} if numbered else {}
        are_ids = unknown <= ids.keys() and positions.keys().isdisjoint(levels)
        positions = ids if are_ids else _other_bits(positions) | positions
    codes = np.full(len(levels) + 1, np.nan)  # The last entry serves the index -1.
    for level, label in enumerate(levels):
        if label in MISSING_LABELS and label not in positions:
            continue
        if (category := match(label, positions)) is None:
            problem = f"the fit saw no such category. {suggest(label, categories)}"
            raise table.cell_error(name, index == level, problem)
        codes[level] = positions[category]
    return codes[index]


def _other_bits(positions: dict[str, int]) -> dict[str, int]:
    """0 and 1 for the categories False and True, and the other way round."""
    others = BITS | {bit: word for word, bit in BITS.items()}
    if not all(fold(category) in others for category in positions):
        return {}
    known = set(map(fold, positions))
    return {o: i for label, i in positions.items() if (o := others[fold(label)]) not in known}


def _checked_numbers(table: Table, name: str) -> np.ndarray:
    values, stray = table.numbers(name)
    if stray.any():
        cell = str(table.frame[name].iloc[int(stray.argmax())]).strip()[:60]
        raise table.cell_error(name, stray, f"it cannot be read as a number. {_remedy(cell)}")
    if table.delimiter and not table.notation.grouped:
        _refuse_thousands(table, name)
    return values


def _remedy(cell: str) -> str:
    if re.fullmatch(r"[-+−]?[0-9.,]*[.,][0-9]+([eE][-+]?\d+)?", cell):
        return NAME_THE_MARK
    if NUMBER_LIKE.fullmatch(cell):
        return "Write plain numbers, with no units, spaces or brackets, or fit with --categorical."
    return f"Correct it, pass --missing={cell!r}, or fit with --categorical or --drop."


def _refuse_thousands(table: Table, name: str) -> None:
    """955, 1.046, 987, 1.174 reads without a fault, but the marks must group thousands."""
    cells = [cell.strip() for cell in table.frame[name].iloc[:200].tolist()]
    marked = [cell for cell in cells if re.search(r"\d[.,]\d", cell)]
    if len(marked) < 2 or not all(re.fullmatch(r"-?[1-9]\d?[.,]\d{3}", cell) for cell in marked):
        return
    whole = {cell for cell in cells if re.fullmatch(r"-?\d+", cell)}
    if sum(100 <= abs(float(cell)) < 1000 for cell in whole) > max(len(whole) / 2, 1):
        rows = np.arange(len(cells)) == cells.index(marked[0])
        raise table.cell_error(name, rows, f"it may be a decimal or thousands. {NAME_THE_MARK}")

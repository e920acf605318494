"""How a fit scales its inputs, what it does about outliers, and the notes that say so."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from uqflax.data import reshaping
from uqflax.data.dataset import Dataset
from uqflax.data.outliers import HANDFUL, Outliers, find_outliers, most_outliers
from uqflax.data.scaling import Scaler, merged_columns
from uqflax.tables.names import few

# How far past its column's range an outlier is put, as a share of that. There a network can tell
# its row from the others; among them, the row would pass for noise and widen their error bars.
STRAY_MARGIN = 0.5
REAL_MARGIN = 2.0  # for values that mean something, which a few rows must teach it
MOST_LEFT_OUT = 0.05  # of the rows
MOST_OF_A_CLASS = 0.1
SAMPLE_ROWS = 1000  # that are searched for merged values
CELLS_SHOWN = 20
AS_IT_IS = "Each is used as it is, and can spoil the results."
CLIPPED = "Each is clipped to lie near the others, where it stays distinct, and its row is used."
REMEDY = "Correct any that is wrong, or give it to --missing if it stands for no value."


def fit_x_scaler(
    data: Dataset,
    rows: np.ndarray,
    standardise: bool = True,
    robust: bool = True,
    bends: np.ndarray | None = None,
    whiten: bool = False,
) -> Scaler | None:
    """The scaler of the inputs, from these shuffled training rows; None for raw inputs.

    Indicators stay 0 or 1. If `robust`, the rows' outliers set no scale, and are clipped.
    """
    if data.schema.is_raw:
        return None
    if not standardise:
        return Scaler.identity(data.x.shape[-1])
    skip = data.schema.indicators if data.schema.is_table else None
    outliers = data.outliers if robust else None
    if outliers is None or not np.isin(outliers.rows, rows).any():
        scaler = Scaler.fit(data.x, rows, skip, bends=bends)
    else:
        limits = outliers.bounds(np.where(outliers.is_real, REAL_MARGIN, STRAY_MARGIN))
        scaler = Scaler.fit(data.x, rows, skip, outliers.bounds(), bends).clipping(limits)
    if not whiten:
        return scaler
    standard = scaler.apply(sample_of(data, rows))
    return scaler._replace(whitening=reshaping.find_whitening(standard, data.schema.indicators))


def fit_bends(data: Dataset, rows: np.ndarray) -> np.ndarray | None:
    """For the skewed inputs of a table, from these shuffled rows."""
    return reshaping.find_bends(sample_of(data, rows), data.schema.indicators)


def sample_of(data: Dataset, rows: np.ndarray) -> np.ndarray:
    return np.asarray(data.x[np.sort(rows[: reshaping.SAMPLE_ROWS])], float)


def outlier_rows(data: Dataset) -> np.ndarray:
    """The indices of the few rows with a stray outlier in an input, which a robust fit leaves out.

    Even with its cell clipped, such a row bends a small network, stops a member early, or sets
    the temperature and the RMSE. Rows like it are flagged as extrapolating.
    """
    if (outliers := data.outliers) is None:
        return np.empty(0, int)
    ends, counts = (outliers.ends, outliers.columns), np.zeros(outliers.is_real.shape, int)
    np.add.at(counts, ends, 1)
    is_stray = (~outliers.is_real & (counts <= most_outliers(len(data))))[ends]
    rows = np.intersect1d(outliers.rows[is_stray], data.usable)
    # Where many rows have some outlier, they are worth more than clipping costs.
    if len(rows) > MOST_LEFT_OUT * len(data.usable):
        return rows[:0]
    if not data.schema.classes:
        return rows
    labels, totals = (
        data.y_by_row[rows, 0].astype(int),
        np.bincount(data.y_by_row[data.usable, 0].astype(int)),
    )
    return rows[np.bincount(labels)[labels] <= MOST_OF_A_CLASS * totals[labels]]


def input_outlier_notes(data: Dataset) -> list[str]:
    """Name the outliers among the inputs of a robust fit, and say what became of their rows."""
    if (outliers := data.outliers) is None:
        return []
    left_out = outlier_rows(data)
    is_out = np.isin(outliers.rows, left_out)
    is_clipped = ~is_out & np.isin(outliers.rows, data.usable)
    return [
        *_input_note(data, outliers.select(is_out), f"Left out {len(left_out):,} row(s) for that."),
        *_input_note(data, outliers.select(is_clipped), CLIPPED),
    ]


def new_outlier_notes(data: Dataset, x_scaler: Scaler | None) -> list[str]:
    """Name the outliers among inputs that a fitted model is given, all of which it uses."""
    if x_scaler is None or (outliers := data.outliers) is None:
        return []
    is_clipped = np.zeros(len(outliers.rows), bool)
    if x_scaler.limits is not None:
        is_clipped = np.isfinite(x_scaler.limits)[outliers.ends, outliers.columns]
    return [
        *_input_note(data, outliers.select(~is_clipped), AS_IT_IS),
        *_input_note(data, outliers.select(is_clipped), CLIPPED),
    ]


def target_outlier_notes(data: Dataset, logged: np.ndarray | None) -> list[str]:
    """Name the outliers among the targets. `logged` is (targets,) bool, as a `Scaler` has it."""
    # On the scale that is modelled: a log target may span many decades.
    y = data.y_by_row
    if logged is not None:  # A support may allow zeros, which are then no outliers.
        y = np.log(y, where=logged & (y > 0), out=np.where(logged, np.nan, y))
    if data.schema.classes or (outliers := find_outliers(y)) is None:
        return []
    outliers = outliers._replace(values=data.y_by_row[outliers.rows, outliers.columns])
    cells = _list_cells(data, outliers, list(map(repr, data.schema.targets)))
    return [
        f"Target outlier, far from the rest of its column: {cells}. Each is used as it is, and can "
        f"spoil the fit or its scores. {REMEDY}"
    ]


def merged_value_notes(
    data: Dataset, rows: np.ndarray, x_scaler: Scaler | None, y_scaler: Scaler
) -> list[str]:
    """Name the columns whose distinct values in these rows are no longer distinct in float32."""
    sample, schema, names = rows[:SAMPLE_ROWS], data.schema, []
    if schema.is_table and x_scaler is not None:
        names += np.array(schema.input_names)[merged_columns(data.x[sample], x_scaler)].tolist()
    if y_scaler.logged is None:
        names += np.array(schema.targets)[merged_columns(data.y_by_row[sample], y_scaler)].tolist()
    return [
        f"Scaling merges many values of {name!r}, which spans too wide a range for float32. "
        "Look for an outlier, or take its logarithm."
        for name in names
    ]


def _input_note(data: Dataset, outliers: Outliers, effect: str) -> list[str]:
    if not len(outliers.rows):
        return []
    is_table, names = data.schema.is_table, data.schema.column_names
    cells = _list_cells(data, outliers, list(map(repr, names)) if is_table else names)
    remedy = REMEDY if is_table else "Correct any that is wrong."  # Only a table can have gaps.
    return [f"Input outlier, far from the rest of its column: {cells}. {effect} {remedy}"]


def _list_cells(data: Dataset, outliers: Outliers, names: Sequence[str]) -> str:
    """Each cell with its place, but a value that fills many cells of a column only once."""
    cells = pd.DataFrame({"column": outliers.columns, "value": outliers.values})
    counts = cells.groupby(["column", "value"])["value"].transform("size").to_numpy()

    def describe(cell: int) -> str:
        name, place = names[outliers.columns[cell]], data.table.where(outliers.rows[cell])
        more = f" and {counts[cell] - 1:,} more" if counts[cell] > HANDFUL else ""
        return f"{name} is {outliers.values[cell]:.7g} in {place}{more}"

    return few(np.flatnonzero((counts <= HANDFUL) | ~cells.duplicated()), CELLS_SHOWN, describe)

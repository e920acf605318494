"""What a fit says of its wild cells, and which rows it leaves out for them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.names import few
from uqflax.data.wild import HANDFUL, Wild, few_of
from uqflax.model.config import Config
from uqflax.model.predictor import Predictor

CELLS_SHOWN = 20
MOST_LEFT_OUT = 0.05  # of the rows
MOST_OF_A_CLASS = 0.1
AS_IT_IS = "Each is used as it is, and can spoil the results."
CLIPPED = "Each is clipped to lie near the others, where it stays distinct, and its row is used."
REMEDY = "Correct any that is wrong, or give it to --missing if it stands for no value."


def without_wild(data: Dataset, rows: np.ndarray, config: Config) -> np.ndarray:
    """These rows, less the few that have a stray wild input. `fit_notes` names those.

    Even with its cell clipped, such a row bends a small network, stops a member early, or sets
    the temperature and the RMSE. Rows like it are flagged as extrapolating.
    """
    return rows[~np.isin(rows, _left_out(data, config))]


def fit_notes(data: Dataset, config: Config, predictor: Predictor) -> list[str]:
    """Name the wild cells of a fit's data."""
    if not config.scaling.robust:
        return []
    inputs = []
    if config.scaling.standardise and (wild := data.wild):
        left_out = _left_out(data, config)
        is_out = np.isin(wild.rows, left_out)
        inputs = _of_inputs(data, wild.only(is_out), f"Left out {len(left_out):,} row(s) for that.")
        inputs += _of_inputs(data, wild.only(~is_out & np.isin(wild.rows, data.usable)), CLIPPED)
    return inputs + _of_targets(data, predictor)


def new_row_notes(data: Dataset, config: Config, predictor: Predictor) -> list[str]:
    """Name the wild cells of rows that a fitted model is given, all of which it uses."""
    if not config.scaling.robust:
        return []
    inputs = []
    if config.scaling.standardise and (wild := data.wild):
        is_clipped, limits = np.zeros(len(wild.rows), bool), predictor.x_scaler.limits
        if limits is not None:
            is_clipped = np.isfinite(limits)[wild.ends, wild.columns]
        inputs = _of_inputs(data, wild.only(~is_clipped), AS_IT_IS)
        inputs += _of_inputs(data, wild.only(is_clipped), CLIPPED)
    return inputs + _of_targets(data, predictor)


def _left_out(data: Dataset, config: Config) -> np.ndarray:
    if not (config.scaling.robust and config.scaling.standardise) or (wild := data.wild) is None:
        return np.empty(0, int)
    ends, counts = (wild.ends, wild.columns), np.zeros(wild.has_wild.shape, int)
    np.add.at(counts, ends, 1)
    is_stray = (~wild.is_real & (counts <= few_of(len(data.x))))[ends]
    rows = np.intersect1d(wild.rows[is_stray], data.usable)
    # Where many rows have some wild cell, they are worth more than clipping costs.
    if len(rows) > MOST_LEFT_OUT * len(data.usable):
        return rows[:0]
    if not data.schema.classes:
        return rows
    labels, totals = data.y[rows, 0].astype(int), np.bincount(data.y[data.usable, 0].astype(int))
    return rows[np.bincount(labels)[labels] <= MOST_OF_A_CLASS * totals[labels]]


def _of_inputs(data: Dataset, wild: Wild, effect: str) -> list[str]:
    if not len(wild.rows):
        return []
    shape, kind = data.schema.shape, "channel" if data.x.ndim > 2 else "column"
    names = [f"{kind} {i}" for i in range(shape[-1])] if shape else data.schema.input_names
    cells = _cells(data, wild, names if shape else list(map(repr, names)), wild.values)
    remedy = "Correct any that is wrong." if shape else REMEDY  # Tensors can have no gaps.
    return [f"Wild input, far from the rest of its column: {cells}. {effect} {remedy}"]


def _of_targets(data: Dataset, predictor: Predictor) -> list[str]:
    # On the scale that is modelled: a log target may span many decades.
    wild = None if data.schema.classes else Wild.find(_logged(data.y, predictor.units.logged))
    if wild is None:
        return []
    names = list(map(repr, data.schema.targets))
    cells = _cells(data, wild, names, data.y[wild.rows, wild.columns])
    return [
        f"Wild target, far from the rest of its column: {cells}. Each is used as it is, and can "
        f"spoil the fit or its scores. {REMEDY}"
    ]


def _logged(y: np.ndarray, logged: np.ndarray | None) -> np.ndarray:
    return y if logged is None else np.log(y, where=logged, out=y.copy())


def _cells(data: Dataset, wild: Wild, names: Sequence[str], values: np.ndarray) -> str:
    """Each cell with its place, but a value that fills many cells of a column only once."""
    cells = pd.DataFrame({"column": wild.columns, "value": values})
    counts = cells.groupby(["column", "value"])["value"].transform("size").to_numpy()

    def describe(cell: int) -> str:
        place = data.table.where(wild.rows[cell])
        more = f" and {counts[cell] - 1:,} more" if counts[cell] > HANDFUL else ""
        return f"{names[wild.columns[cell]]} is {values[cell]:.7g} in {place}{more}"

    return few(np.flatnonzero((counts <= HANDFUL) | ~cells.duplicated()), CELLS_SHOWN, describe)

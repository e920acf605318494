"""What a fit says of its wild cells, and which rows it leaves out for them."""

from collections.abc import Sequence

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.names import few
from uqflax.data.wild import Wild
from uqflax.model.config import Config
from uqflax.model.predictor import Predictor

CELLS_SHOWN = 20
MOST_LEFT_OUT = 0.05  # of the rows
REMEDY = "Correct any that is wrong, or give it to --missing if it stands for no value."


def without_wild(data: Dataset, rows: np.ndarray, config: Config) -> np.ndarray:
    """These rows, less the few that have a wild input. `fit_notes` names those.

    Even with its cell clipped, such a row bends a small network, stops a member early, or sets
    the temperature and the RMSE. Rows like it are flagged as extrapolating.
    """
    return rows[~np.isin(rows, _left_out(data, config))]


def fit_notes(data: Dataset, config: Config, predictor: Predictor) -> list[str]:
    """Name the wild cells of a fit's data."""
    if not config.scaling.robust:
        return []
    count = len(_left_out(data, config))
    effect = f"Left out {count:,} row(s) for that." if count else "Each is clipped."
    inputs = _of_inputs(data, effect) if config.scaling.standardise else []
    return inputs + _of_targets(data, predictor)


def new_row_notes(data: Dataset, config: Config, predictor: Predictor) -> list[str]:
    """Name the wild cells of rows that a fitted model is given, all of which it uses."""
    if not config.scaling.robust:
        return []
    effect = "Each is used as it is, and can spoil the results."
    inputs = _of_inputs(data, effect) if config.scaling.standardise else []
    return inputs + _of_targets(data, predictor)


def _left_out(data: Dataset, config: Config) -> np.ndarray:
    if not (config.scaling.robust and config.scaling.standardise) or data.wild is None:
        return np.empty(0, int)
    rows = np.intersect1d(data.wild.rows, data.usable)
    # Where many rows have some wild cell, they are worth more than clipping costs.
    return rows if len(rows) <= MOST_LEFT_OUT * len(data.usable) else rows[:0]


def _of_inputs(data: Dataset, effect: str) -> list[str]:
    if data.wild is None:
        return []
    shape, kind = data.schema.shape, "channel" if data.x.ndim > 2 else "column"
    names = [f"{kind} {i}" for i in range(shape[-1])] if shape else data.schema.input_names
    cells = _cells(data, data.wild, names if shape else list(map(repr, names)), data.wild.values)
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
    def describe(cell: int) -> str:
        place = data.table.where(wild.rows[cell])
        return f"{names[wild.columns[cell]]} is {values[cell]:.7g} in {place}"

    return few(range(len(values)), CELLS_SHOWN, describe)

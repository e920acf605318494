"""How many members or passes suffice, and would more rows help? Scores against a size."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uqflax.calibration import robust_temperature
from uqflax.data.dataset import Dataset
from uqflax.data.dependence import MIN_TRAINING_ROWS
from uqflax.data.splits import NO_ROWS, Split
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.errors import InputError, warn
from uqflax.model.config import Config
from uqflax.model.fit import read
from uqflax.model.model import Model
from uqflax.options import Options, option
from uqflax.predictive import Outputs
from uqflax.scores import by_unit
from uqflax.studies.kfold import fit_all
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

SIZES = {"members": (2, 3, 5, 8, 12, 16, 25, 50, 100), "passes": (10, 20, 50, 100, 250, 500)}
MIN_TEST_ROWS = 20  # Fewer cannot support a standard error.

Terms = dict[str, np.ndarray]  # by score, (repeats, test rows, targets)


class Questions(Options):
    of: tuple[str, ...] = option(
        (), "Any of members, passes and rows. Default: rows, after the one that suits the method."
    )
    most_members: int = option(50, "The largest ensemble to try.", at_least=4)
    most_passes: int = option(500, "The most dropout passes to try.", at_least=20)
    repeats: int = option(3, "Fits at each number of rows.", at_least=2)
    tolerance: float = option(0.02, "A gain in NLL, in nats, that counts as nothing.", above=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """One target's scores against the number of members, passes or training rows.

    The table is indexed by that size. `gain` is how far the NLL falls from there to the largest.
    """

    of: str
    target: str
    table: pd.DataFrame
    tolerance: float

    @property
    def enough(self) -> int | None:
        """The size from which on the gain is two standard errors below the tolerance, if any is."""
        most = (self.table.gain + 2 * self.table.gain_se).iloc[-2::-1]
        sizes = most.index[(most < self.tolerance).cummin()]
        return int(sizes[-1]) if len(sizes) else None

    @property
    def summary(self) -> str:
        size, largest = self.enough or self.table.index[-2], self.table.index[-1]
        gain, error = self.table.loc[size, ["gain", "gain_se"]]
        step = f"going from {size:,} to {largest:,} gains {gain:.3f} ± {error:.3f} nats"
        if self.enough:
            return f"{size:,} {self.of} are enough: {step}, which is below {self.tolerance:g}."
        if gain > 2 * error:
            return f"More {self.of} still help: {step}."
        return f"The test rows cannot tell whether more {self.of} help: {step}."


def enough(
    x: Any,
    y: Any = None,
    *,
    task: str | None = None,
    errors: Any = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    hardware: Hardware | None = None,
    progress: bool = True,
    **options: Any,
) -> list[Curve]:
    """A curve for each question and then each target, all scored on the same test rows.

    Args:
        x, y, task, errors, columns, reading, hardware, progress: As for `fit`.
        options: Those of `Questions`, and the method, network and so on, as for `fit`.
    """
    asked = Questions(**{name: options.pop(name) for name in vars(Questions()) if name in options})
    # No set is scored, so no class needs more calibration rows.
    config = Config(**options).replace(sets="marginal")
    data = read(config, x, y, task=task, errors=errors, columns=columns, reading=reading)
    data.schema.refuse_positions("enough")
    own = [name for name in config.method.draw_axes if name in SIZES]
    if unsuited := [name for name in asked.of if name not in (*own, "rows")]:
        raise InputError(f"of must be {' or '.join([*own, 'rows'])} here, not {unsuited[0]!r}.")
    config = config.replace(splits=config.splits.replace(folds=config.splits.folds or 0))
    split = config.split_rows(data, data.usable, config.splits.dependence(data))
    clusters = split.dependence.clusters(split.test)
    if split.folds or len(split.test) < MIN_TEST_ROWS:
        raise InputError(f"This takes {MIN_TEST_ROWS} test rows, and no folds. Set test_fraction.")
    curves, runtime = [], Runtime(hardware or Hardware(), progress=progress)
    for of in asked.of or (*own[-1:], "rows"):
        if of == "rows":
            terms = _by_rows(config, data, split, asked.repeats, runtime)
        else:
            terms = _by_draws(config, data, split, of, getattr(asked, f"most_{of}"), runtime)
        for t, target in enumerate(data.schema.targets):
            table = _table(terms, t, of, not data.schema.classes, clusters)
            curves.append(Curve(of, target, table, asked.tolerance))
    return curves


def _by_rows(
    config: Config, data: Dataset, split: Split, repeats: int, runtime: Runtime
) -> dict[int, Terms]:
    """Fit to halves, quarters and eighths of the training rows, as one batch."""
    sizes = [size for k in (8, 4, 2, 1) if (size := len(split.train) // k) >= MIN_TRAINING_ROWS]
    if len(sizes) < 2:
        raise InputError(f"Halving the rows takes {2 * MIN_TRAINING_ROWS} to train. Add rows.")
    rng = np.random.default_rng(config.seed)
    orders = [split.dependence.shuffled(split.train, rng) for _ in range(repeats)]
    splits = [
        split.replace(train=order[:size], stream=stream)
        for size in sizes
        for stream, order in enumerate(orders)
    ]
    # What sets the shapes is shared, to make one program. Weight decay still follows the size.
    resolved = config.resolve(data, splits).training
    shared = {name: getattr(resolved, name) for name in ("steps", "batch_size", "check_every")}
    models = _fit(config.replace(training=config.training.replace(**shared)), data, splits, runtime)
    each = [_terms(m.predict_rows(data, split.test), data.truth(split.test), 1) for m in models]
    stacked = {name: np.vstack([terms[name] for terms in each]) for name in each[0]}
    return {
        size: {name: values[i * repeats : (i + 1) * repeats] for name, values in stacked.items()}
        for i, size in enumerate(sizes)
    }


def _by_draws(
    config: Config, data: Dataset, split: Split, of: str, most: int, runtime: Runtime
) -> dict[int, Terms]:
    """Fit once, and deal the members or passes into as many groups of each size as they fill."""
    method = config.method.replace(**{of: most})
    (model,) = _fit(config.replace(method=method), data, [split], runtime)
    predictor, axes = model.predictor, method.draw_axes
    for_calibration, for_test = (
        predictor.predict(data.inputs_of(rows)) if len(rows) else None
        for rows in (split.calibration, split.test)
    )

    def in_groups(p: Any, part: np.ndarray, size: int) -> tuple[Any, np.ndarray]:
        """One prediction, in which the rows come once for each group; and their truth."""
        groups, (_, *shape) = most // size, p.outputs.shape
        outputs = p.outputs.read(slice(0, None)).reshape(*axes.values(), *shape)
        outputs = np.moveaxis(outputs, list(axes).index(of), 0).reshape(most, -1, *shape)
        dealt = np.concatenate(np.split(outputs[: groups * size], groups), axis=2)
        p = p.with_outputs(Outputs.held(np.concatenate(dealt)))
        again = np.tile(part, groups)
        return p if data.errors is None else p.with_errors(data.errors[again]), data.truth(again)

    terms = {}
    for size in [*(size for size in SIZES[of] if 2 * size <= most), most]:
        p, y = in_groups(for_test, split.test, size)
        if (model.temperature != 1).any():  # Small ensembles need more of it than large ones.
            calibration = in_groups(for_calibration, split.calibration, size)
            p = p.tempered(robust_temperature(*calibration))
        terms[size] = _terms(p, y, most // size)
    return terms


def _fit(config: Config, data: Dataset, splits: Sequence[Split], runtime: Runtime) -> list[Model]:
    fits = [(config.resolve(data, [split]), split.replace(test=NO_ROWS)) for split in splits]
    models = fit_all(data, fits, runtime, lambda _, split: f"With {len(split.train):,} rows")
    warn((note for model in models for note in model.notes), stacklevel=4)
    return models


def _terms(p: Any, y: np.ndarray, repeats: int) -> Terms:
    """What each row adds to each score. For numbers, all but the NLL are squares."""
    if hasattr(p, "classes"):
        name, error = "error_rate", p.predicted != y
        epistemic, aleatoric = p.mutual_information, p.entropy - p.mutual_information
    else:
        name, error = "rmse", (p.as_matrix(p.mean) - y) ** 2
        epistemic, aleatoric = p.epistemic_std**2, p.aleatoric_std**2
    terms = {"nll": -p.log_prob(y), name: error, "epistemic": epistemic, "aleatoric": aleatoric}
    return {name: values.reshape(repeats, len(y) // repeats, -1) for name, values in terms.items()}


def _table(
    terms: dict[int, Terms], target: int, of: str, are_squares: bool, clusters: np.ndarray
) -> pd.DataFrame:
    largest, lines = terms[max(terms)]["nll"], []
    for own in terms.values():
        line: dict[str, float] = {}
        for name, values in {"gain": own["nll"] - largest, **own}.items():
            values = values[..., target]
            mean, variance = (
                values.mean(),
                _variance_of_mean(by_unit(values.mean(axis=0), clusters)),
            )
            # Groups of draws make up the largest size, so their luck is its own and cancels.
            if len(values) > 1 and (of == "rows" or name != "gain"):
                variance += _variance_of_mean(values.mean(axis=1))
            if are_squares and name not in ("gain", "nll") and mean > 0:
                mean, variance = mean**0.5, variance / (4 * mean)
            line |= {name: mean, f"{name}_se": variance**0.5}
        lines.append(line)
    return pd.DataFrame(lines, pd.Index(terms, name="size"))


def _variance_of_mean(values: np.ndarray) -> float:
    return values.var(ddof=1) / len(values)

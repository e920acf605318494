"""A fitted, calibrated model."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from flax import nnx

from uqflax.calibration import AT_BOUND
from uqflax.conformal.bands import Bounds
from uqflax.data.dataset import Dataset, index_of, inputs_with_errors
from uqflax.data.names import match
from uqflax.data.reading import Reading
from uqflax.data.scaling import row_chunks
from uqflax.data.schema import Schema
from uqflax.data.splits import Rows, Splits
from uqflax.diagnostics.evidence import Evidence
from uqflax.diagnostics.extrapolation import Territory
from uqflax.diagnostics.verdict import Verdict
from uqflax.errors import InputError, NotAssessableError, warn
from uqflax.files import Place
from uqflax.methods.base import weights_in
from uqflax.model import claim, storage, workdir
from uqflax.model.calibrating import NO_TEMPERATURE, ByRow, Conformal, Fold, recalibrated
from uqflax.model.config import Config
from uqflax.model.evaluation import evidence_of, metrics_of, supported_levels
from uqflax.model.function import as_function
from uqflax.model.out_of_bag import OutOfBag
from uqflax.model.overlap import Overlap
from uqflax.model.predictor import Predictor
from uqflax.model.preparation import check_positive
from uqflax.model.remedies import is_accepted
from uqflax.model.summary import page_of
from uqflax.model.territory import scale_notes
from uqflax.model.wild_cells import new_row_notes
from uqflax.report import Report, render


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """What `fit` returns. Its methods take `x` in any form that `fit` takes."""

    config: Config  # with every default resolved
    reading: Reading
    predictor: Predictor
    folds: tuple[Fold, ...]  # the calibration rows
    territory: Territory
    rows: Rows  # which of the rows given to `fit` did what
    row_hashes: np.ndarray  # of all the rows given to `fit`
    unseen: np.ndarray | None  # see `Draws`
    history: pd.DataFrame  # the losses of each member at each validation
    report: dict[str, Any]  # the method's own figures, such as each chain's step size
    notes: tuple[str, ...]  # what the fit had to settle for
    ruled_out: tuple[str, ...] = ()  # flags that the fit's data would refuse
    metrics: dict[str, Any]  # on held-out rows, as `evaluate` gives them
    origin: dict[str, Any]  # the options and digests of the data, to tell runs apart
    page: Report | str = ""  # what `report.html` is to show; after loading, that file's text

    def __repr__(self) -> str:
        return f"Model(targets={self.schema.targets}, method={self.config.method})"

    @property
    def schema(self) -> Schema:
        """The features, targets and classes, as the fit found them."""
        return self.predictor.schema

    @property
    def temperature(self) -> np.ndarray:
        """(targets,) the factor that calibration put on each sd, or the divisor of the logits."""
        return np.full(len(self.schema.targets), self.predictor.temperature)

    @property
    def verdict(self) -> Verdict:
        """Whether the error bars can be believed, as judged on the held-out rows."""
        return Verdict.from_json(self.metrics["verdict"])

    @property
    def evidence(self) -> Evidence | None:
        """Those rows with their predictions, for `uqflax.plots`. They are not saved."""
        return self.page.evidence if isinstance(self.page, Report) else None

    @property
    def calibration_rows(self) -> int:
        """How many rows set the temperature and the conformal scores."""
        return sum(len(fold.x) for fold in self.folds)

    def predict(
        self, x: Any, *, errors: Any = None, passes: int | None = None, key: jax.Array | None = None
    ) -> Any:
        """The calibrated `Predictive` for each row of `x`.

        `errors` are known measurement sds to add. For MC dropout, `passes` changes the number of
        masks, and `key` draws other ones than those that every call uses by default.
        """
        predictor = self.predictor
        if passes is not None:
            predictor = predictor.with_passes(passes)
        p = predictor.predict(*self._inputs_with_errors(x, errors), key)
        return dataclasses.replace(p, index=index_of(self.schema, x))

    def interval(
        self,
        x: Any,
        coverage: float = 0.9,
        *,
        errors: Any = None,
        score: str = "scaled",
        joint: bool = False,
        groups: ByRow | None = None,
        weights: ByRow | None = None,
    ) -> Bounds:
        """Conformal bounds, shaped like y. On average over new rows, each target lies within its
        own with probability `coverage`.

        The options are those of `conformal.interval`, but `groups` and `weights` are each a
        feature's name, or a function from a data frame of the features to a value for each row.
        """
        conformal = Conformal.of(self.folds, *self._inputs_with_errors(x, errors))
        return conformal.interval(coverage, score, joint, groups, weights)

    def prediction_set(self, x: Any, coverage: float = 0.9, **options: Any) -> np.ndarray:
        """(rows, classes) conformal sets, with columns in the order of `schema.classes`.

        By default they cover each class that has enough calibration rows, and all rows together.
        The options are those of `conformal.sets.SetRule`, with `groups` as in `interval`.
        """
        conformal = Conformal.of(self.folds, self.inputs(x), kind=self.config.sets)
        return conformal.sets_with_warning(coverage, **options)

    def extrapolating(self, x: Any) -> np.ndarray:
        """(rows,) True where an input is far from the training rows, so no guarantee holds."""
        return self._by_chunk(self.territory.is_outside, self.inputs(x))

    def distance(self, inputs: np.ndarray) -> np.ndarray:
        """(rows,) how far `inputs` are from the training rows; above 1 is extrapolating."""
        return self._by_chunk(self.territory.distance, inputs)

    def evaluate(
        self, x: Any, y: Any = None, *, errors: Any = None, coverage: float = 0.9
    ) -> dict[str, Any]:
        """Scores and a verdict on new rows. Without `y`, the targets are columns of `x`."""
        return self.tested(x, y, errors=errors, coverage=coverage).metrics

    def tested(self, x: Any, y: Any = None, *, errors: Any = None, coverage: float = 0.9) -> Self:
        """This model with the metrics, verdict, evidence and report of new rows."""
        data = self.read(x, y, errors)
        overlap = Overlap.of(
            data, self.row_hashes[self.rows.train], *(f.hashes for f in self.folds)
        )
        warn([*self._notes_on(data), *overlap.notes("trained or calibrated")])
        evidence = self.evidence_for(data, data.usable, coverage)
        dependence = self._splits_for(data).dependence(data).of_rows(data.usable)
        return self.judged(dataclasses.replace(evidence, **dependence), coverage, overlap)

    def recalibrate(
        self, x: Any, y: Any = None, *, errors: Any = None, recalibration: str | None = None
    ) -> Self:
        """This model with its recalibration and conformal scores taken from new rows alone.

        The old scores and verdict no longer apply, so it has none until it is `tested`.
        """
        data = self.read(x, y, errors)
        kind = recalibration or self.config.recalibration
        config = self.config.replace(recalibration=kind).with_choices(data)
        overlap = Overlap.of(data, self.row_hashes[self.rows.train])
        warn([*self._notes_on(data), *overlap.notes("trained")])
        if overlap.is_most:
            raise InputError("Most of these rows trained the model. Recalibrate it on new rows.")
        fold, p = Fold.of(self.predictor.uncalibrated(), data, data.usable)
        predictor, note = recalibrated(fold.predictor, kind, [(fold, p)])
        kept = (old for old in self.notes if not old.startswith((NO_TEMPERATURE, AT_BOUND)))
        notes = tuple(filter(None, (*kept, note)))
        origin = self.origin | {"recalibration": f"{kind} on {data.fingerprint[:12]}"}
        return dataclasses.replace(
            self, config=config, predictor=predictor, folds=(fold,), notes=notes, origin=origin
        ).judged(None)

    def out_of_bag(self, x: Any, y: Any = None) -> tuple[np.ndarray, Any]:
        """For a bootstrap, given the data of the fit: the indices of the training rows that two
        members or more never saw, and those members' `Predictive` for them."""
        return self._out_of_bag(x, y).predictive()

    def jackknife_interval(self, new: Any, x: Any, y: Any = None, coverage: float = 0.9) -> Bounds:
        """For a bootstrap, given the data of the fit: jackknife+ bounds for the rows of `new`."""
        return self._out_of_bag(x, y).interval(self.inputs(new), coverage)

    def as_function(self) -> Callable:
        """`predict` as a pure function, for `jax.jit`, `grad` and `vmap`.

        It takes (..., features) in physical units and in the order of `schema.features`, with a
        category as its index. It gives `mean`, `std`, `epistemic_std`, `aleatoric_std` and
        `covariance`; or `probs`, `entropy` and `mutual_information`.
        """
        return as_function(self.predictor)

    def networks(self) -> list[nnx.Module]:
        """Each member as an NNX module from standardised inputs to the likelihood's raw outputs."""
        recipe, weights = self.predictor.recipe, weights_in(self.predictor.arrays)
        return recipe.architecture.modules(weights, self.predictor.default_key, recipe.dropout)

    def save(self, path: Place, *, overwrite: bool = False) -> None:
        """Write a work directory. One that holds a run is replaced only with `overwrite`."""
        with workdir.locked(path) as directory:
            claim.check_room(directory, overwrite)
            claim.save(directory, storage.to_run(self, self.report_html()))

    def report_html(self) -> str:
        """The verdict, the scores and the pictures, as one self-contained page."""
        return render(self.page) if isinstance(self.page, Report) else self.page

    def inputs(self, x: Any) -> np.ndarray:
        """`x` as the unscaled inputs of the network."""
        return self._inputs_with_errors(x, None)[0]

    def read(self, x: Any, y: Any = None, errors: Any = None) -> Dataset:
        """Rows with targets, read as the fit read its own."""
        data = Dataset.following(self.schema, self.reading, x, y, errors)
        check_positive(data, self.predictor.units)
        return data

    def predict_rows(self, data: Dataset, rows: np.ndarray) -> Any:
        """The `Predictive` for some rows of a data set, with their known errors."""
        return self.predictor.predict(data.x[rows], data.errors_of(rows))

    def evidence_for(self, data: Dataset, rows: np.ndarray, coverage: float = 0.9) -> Evidence:
        """Some rows of a data set, with this model's predictions for them."""
        x, errors = data.x[rows], data.errors_of(rows)
        p, levels = self.predictor.predict(x, errors), supported_levels(self.folds, coverage)
        fitted_on = self.calibration_rows if (self.temperature != 1).any() else None
        more = {"distance": self.distance(x), "temperature_rows": fitted_on}
        conformal = Conformal.of(self.folds, x, errors, p, self.config.sets)
        return evidence_of(p, conformal, levels, data, rows, **more)

    def judged(
        self,
        evidence: Evidence | None,
        coverage: float = 0.9,
        overlap: Overlap | None = None,
        **parts: Any,
    ) -> Self:
        """This model with the metrics and the report of this evidence, and of its convergence."""
        draws: dict[str, Any] = {
            name: self.metrics[name] for name in ("convergence", "loo") if name in self.metrics
        }
        metrics = metrics_of(
            evidence, self.config, self.calibration_rows, coverage, draws, overlap, self._accepts
        )
        model = dataclasses.replace(self, metrics=metrics)
        return dataclasses.replace(model, page=page_of(model, evidence, **parts))

    def _inputs_with_errors(self, x: Any, errors: Any) -> tuple[np.ndarray, Any]:
        inputs, errors = inputs_with_errors(self.schema, self.reading, x, errors)
        warn(scale_notes(self.territory, self.predictor, inputs), stacklevel=3)
        return inputs, errors

    def _notes_on(self, data: Dataset) -> list[str]:
        off_scale = scale_notes(self.territory, self.predictor, data.x)
        return [*data.notes, *off_scale, *new_row_notes(data, self.config, self.predictor)]

    def _splits_for(self, data: Dataset) -> Splits:
        """What the fit was told of dependence, as far as it applies to other rows."""
        splits = self.config.splits
        column = match(splits.groups, data.table.names) if isinstance(splits.groups, str) else None
        return Splits(groups=column, independent=splits.independent)

    def _accepts(self, flag: str) -> bool:
        is_ruled_out = {flag, flag.partition("=")[0]} & set(self.ruled_out)
        return not is_ruled_out and is_accepted(flag, self.config, self.schema, self.rows)

    def _by_chunk(self, function: Callable, x: np.ndarray) -> np.ndarray:
        parts = row_chunks(len(x), x[0].size)
        return np.concatenate([function(self.predictor.standardised(x[part])) for part in parts])

    def _out_of_bag(self, x: Any, y: Any) -> OutOfBag:
        if self.unseen is None:
            raise NotAssessableError("Only the bootstrap method leaves rows out of bag.")
        data = Dataset.following(dataclasses.replace(self.schema, errors=()), self.reading, x, y)
        if not np.array_equal(data.row_hashes, self.row_hashes):
            raise InputError("Out-of-bag predictions need the rows given to fit, in their order.")
        return OutOfBag(self.predictor, data, self.rows.train, self.unseen)


def load(
    path: Place,
    *,
    network: Any = None,
    likelihood: Any = None,
    method: Any = None,
    trust_code: bool = False,
) -> Model:
    """Open a work directory, on any devices.

    For a network, likelihood or method of your own, pass it again, or let `trust_code` import it
    by its saved name, which runs its module. Code that predicts otherwise than it did is refused.
    """
    given = {"network": network, "likelihood": likelihood, "method": method}
    return Model(**storage.from_run(workdir.read(path), str(path), trust_code, **given))

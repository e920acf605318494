"""What a fit gives: a predictor, its calibration and its evaluation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from flax import nnx

from uqflax.conformal.intervals import Bounds, jackknife_plus_after_bootstrap
from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs
from uqflax.data.schema import Schema
from uqflax.data.splits import NO_ROWS, Split, Splits
from uqflax.diagnostics.evaluation import Evaluation
from uqflax.diagnostics.evidence import Evidence
from uqflax.diagnostics.verdict import Verdict
from uqflax.engine.mesh import Hardware
from uqflax.errors import InputError, NotAssessableError, warn
from uqflax.files import StrPath
from uqflax.model import serialise
from uqflax.model.calibrate import ByRow, Calibration, calibrate
from uqflax.model.config import Config
from uqflax.model.evaluate import check_new_rows, evaluate, split_of_new_rows
from uqflax.model.external import Blank, Members
from uqflax.model.function import as_function
from uqflax.model.named_sets import NamedSet, read_sets
from uqflax.model.posterior_checks import PosteriorChecks
from uqflax.model.predictor import Predictor
from uqflax.model.provenance import Provenance, provenance_of
from uqflax.model.run_files import Run, read_run
from uqflax.model.scoring import score_sets
from uqflax.model.store import Store
from uqflax.report import report_html


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `fit` returns. Its methods take `x` in any form that `fit` takes."""

    predictor: Predictor
    calibration: Calibration
    evaluation: Evaluation
    provenance: Provenance = dataclasses.field(default_factory=dict)  # which tells runs apart

    def __repr__(self) -> str:
        return f"Model(targets={self.schema.targets}, method={self.config.method})"

    @staticmethod
    def from_networks(
        networks: nnx.Module | Sequence[nnx.Module],
        x: Any = None,
        y: Any = None,
        *,
        likelihood: Any,
        classes: Sequence | None = None,
        mask: Any = None,
        splits: Splits | None = None,
        recalibration: str = Config.recalibration,
        sets: str = Config.sets,
        seed: int = Config.seed,
    ) -> "Model":
        """An ensemble of networks that were trained elsewhere. No weight of theirs changes.

        Args:
            networks: NNX modules of one architecture. They get the inputs unscaled, with dropout
                off and batch statistics fixed.
            x, y, mask: Rows that none of them has seen: half calibrate, and half judge. Without
                them the model can `predict`, and takes its rows from `recalibrate` or `tested`.
            likelihood: What the outputs mean, in the targets' own units: logits for "categorical",
                or for "gaussian" the means and then values whose softplus is the sd.
            classes: The label of each logit. Default: 0, 1, 2, ...
            splits: Another `test_fraction`, or the rows' groups or order.
        """
        options = {"likelihood": likelihood, "recalibration": recalibration, "sets": sets}
        members = Members.of(networks, classes, splits=splits or Splits(), seed=seed, **options)
        if x is None and y is None:
            return _WithoutRows(members)
        data = members.read(x, y, mask=mask)
        return _judged(members, data, members.split(data))

    @property
    def config(self) -> Config:
        """The options of the fit, with every default filled in, also after `recalibrate`."""
        return self.predictor.config

    @property
    def schema(self) -> Schema:
        """The features, targets and classes, as the fit found them."""
        return self.predictor.schema

    @property
    def rows(self) -> Split:
        """The indices of the `train`, `calibration` and `test` rows, among those given to `fit`.

        `recalibrate` and `tested` leave them as they are.
        """
        return self.predictor.split

    @property
    def history(self) -> pd.DataFrame:
        """The losses of each member at each validation."""
        return self.evaluation.history

    @property
    def report(self) -> dict[str, Any]:
        """The method's own figures, such as each chain's step size."""
        return self.predictor.draws.report

    @property
    def candidates(self) -> pd.DataFrame:
        """For a stack, each candidate's `weight` and held-out `nll`, by name."""
        if self.evaluation.stack is None:
            raise NotAssessableError("Only a stack has candidates.")
        return pd.DataFrame(self.evaluation.stack["candidates"]).set_index("name")

    @property
    def temperature(self) -> np.ndarray:
        """(targets,) the factor that calibration put on each sd, or the divisor of the logits."""
        return np.full(len(self.schema.targets), self.calibration.recalibration.temperature)

    @property
    def calibration_rows(self) -> int:
        """How many rows set the temperature and the conformal scores."""
        return self.calibration.rows

    @property
    def verdict(self) -> Verdict:
        """Whether the error bars can be believed, as judged on the held-out rows."""
        return self.evaluation.verdict

    @property
    def metrics(self) -> dict[str, Any]:
        """The scores on those rows and the verdict, as in metrics.json."""
        return self.evaluation.metrics

    @property
    def evidence(self) -> Evidence | None:
        """Those rows with their predictions, for `uqflax.plots`. They are not saved."""
        return self.evaluation.evidence

    @property
    def notes(self) -> tuple[str, ...]:
        """What the fit had to settle for."""
        return self.evaluation.notes

    def predict(
        self, x: Any, *, errors: Any = None, passes: int | None = None, key: jax.Array | None = None
    ) -> Any:
        """The calibrated `Predictive` for each row of `x`.

        `errors` are known measurement sds to add. For MC dropout, `passes` changes the number of
        masks, and `key` draws other ones than those that every call uses by default.
        """
        predictor = self.predictor if passes is None else self.predictor.with_passes(passes)
        p = predictor.predict(*self._read_inputs(x, errors), key)
        return dataclasses.replace(self.calibration.apply(p), index=self.schema.row_index(x))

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
        conformal = self.calibration.conformal(*self._read_inputs(x, errors))
        return conformal.interval(coverage, score, joint, groups, weights)

    def prediction_set(self, x: Any, coverage: float = 0.9, **options: Any) -> np.ndarray:
        """(rows, *positions, classes) conformal sets, in the order of `schema.classes`.

        By default they cover each class that has enough calibration rows, and all rows together.
        The options are those of `conformal.sets.SetRule`, with `groups` as in `interval`.
        """
        return self.calibration.conformal(self.inputs(x)).sets_with_warning(coverage, **options)

    def extrapolating(self, x: Any) -> np.ndarray:
        """(rows,) True where an input is far from the training rows, so no guarantee holds."""
        return self.predictor.is_extrapolating(self.inputs(x))

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        errors: Any = None,
        mask: Any = None,
        coverage: float = 0.9,
        shifted: Any = None,
        ood: Any = None,
    ) -> dict[str, Any]:
        """Scores and a verdict on new rows. Without `y`, the targets are columns of `x`.

        `shifted` and `ood` are as for `fit`, with these as the test rows. They are under "sets".
        """
        how = {"errors": errors, "mask": mask, "shifted": shifted, "ood": ood}
        return self.tested(x, y, coverage=coverage, **how).metrics

    def tested(
        self,
        x: Any,
        y: Any = None,
        *,
        errors: Any = None,
        mask: Any = None,
        coverage: float = 0.9,
        shifted: Any = None,
        ood: Any = None,
    ) -> Self:
        """This model with the metrics, verdict, evidence and report of new rows."""
        data = Dataset.read_like(self.schema, x, y, errors, mask)
        sets = read_sets(self.schema, shifted, ood, configs=[self.config])
        return self.tested_on(data, sets, coverage)

    def recalibrate(
        self,
        x: Any,
        y: Any = None,
        *,
        errors: Any = None,
        mask: Any = None,
        recalibration: str | None = None,
    ) -> Self:
        """This model with its recalibration and conformal scores taken from new rows alone.

        The old scores and verdict no longer apply, so it has none until it is `tested`.
        """
        data = Dataset.read_like(self.schema, x, y, errors, mask)
        kind = recalibration or self.config.recalibration
        config = self.config.replace(recalibration=kind).with_choices(data)
        predictor = self.predictor.replace(config=config, cross_fitted=())
        if check_new_rows(predictor, data).is_most:
            raise InputError("Most of these rows trained the model. Recalibrate it on new rows.")
        split = Split(NO_ROWS, data.usable, NO_ROWS)
        calibration = calibrate(predictor, data, split)
        warn(filter(None, [calibration.recalibration.note]))
        evaluation = evaluate(predictor, calibration, data, split, self._posterior_checks)
        provenance = self.provenance | {"recalibration": f"{kind} on {data.fingerprint[:12]}"}
        return type(self)(predictor, calibration, evaluation, provenance)

    def out_of_bag(self, x: Any, y: Any = None) -> tuple[np.ndarray, Any]:
        """For a bootstrap, given the data of the fit: the indices of the training rows that two
        members or more never saw, and those members' `Predictive` for them."""
        data, unseen = self._bootstrap(x, y)
        order = np.argsort(self.rows.train)
        order = order[unseen[:, order].sum(axis=0) >= 2]
        if not len(order):
            raise NotAssessableError("No row is out of bag for two members. Fit more members.")
        rows = self.rows.train[order]
        return rows, self.predict_rows(data, rows).including(unseen[:, order])

    def jackknife_interval(self, new: Any, x: Any, y: Any = None, coverage: float = 0.9) -> Bounds:
        """For a bootstrap, given the data of the fit: jackknife+ bounds for the rows of `new`."""
        data, unseen = self._bootstrap(x, y)
        if self.schema.classes:
            raise InputError("Classes have no intervals. Use prediction_set.")
        for_new: Any = self.predictor.predict(self.inputs(new))
        for_train: Any = self.predictor.predict_rows(data, self.rows.train)
        means, y = (for_new.draw_means, for_train.draw_means), data.y[self.rows.train]
        return for_new.support.tighten(*jackknife_plus_after_bootstrap(*means, y, unseen, coverage))

    def as_function(self) -> Callable:
        """`predict` as a pure function, for `jax.jit`, `grad` and `vmap`.

        It takes (..., features) in physical units and in the order of `schema.features`, with a
        category as its index; or the arrays that a network of your own takes. It gives `mean`,
        `std`, `epistemic_std`, `aleatoric_std` and `covariance`; or `probs`, `entropy` and
        `mutual_information`. A covariance beyond the range of float32 is NaN.
        """
        return as_function(self.predictor.gathered(), self.calibration.recalibration)

    def export(
        self, path: StrPath, *, overwrite: bool = False, coverage: float | None = None
    ) -> None:
        """Write `as_function` as one ONNX file, for any number of rows, which needs no JAX to run.

        With a `coverage`, it also gives the `lower` and `upper` bounds of `interval`. The file is
        written only if onnxruntime's results with it agree with `predict`.
        """
        from uqflax.model.export import export  # ONNX takes a while to import.

        export(self.predictor, self.calibration, self.verdict, path, overwrite, coverage)

    def networks(self) -> list[nnx.Module]:
        """Each member as an NNX module from standardised inputs to the likelihood's raw outputs.

        A stack gives those of each candidate that it kept, in turn.
        """
        return [
            network
            for part in self.predictor.gathered().parts
            for network in part.recipe.architecture.modules(
                part.draws.weights, part.default_key, part.recipe.dropout
            )
        ]

    def report_html(self) -> str:
        """The verdict, the scores and the pictures, as one self-contained page."""
        return report_html(self.evaluation)

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a work directory. One that holds a run is replaced only with `overwrite`."""
        with Store.open(path, overwrite) as store:
            store.check_room()  # before the report is drawn
            store.save(self.to_run())

    def to_run(self) -> Run:
        """What a work directory holds of this model."""
        return serialise.to_run(self.predictor, self.calibration, self.evaluation, self.provenance)

    def inputs(self, x: Any) -> Inputs:
        """`x` as the unscaled inputs of the network."""
        return self._read_inputs(x, None)[0]

    def predict_rows(self, data: Dataset, rows: np.ndarray) -> Any:
        """`predict` for some rows of a data set, with their known errors."""
        return self.calibration.apply(self.predictor.predict_rows(data, rows))

    def tested_on(self, data: Dataset, sets: Sequence[NamedSet], coverage: float) -> Self:
        """`tested`, for rows and sets that have been read."""
        overlap = check_new_rows(self.predictor, data, self.calibration.folds)
        parts, rows = (
            (self.predictor, self.calibration),
            (data, split_of_new_rows(self.config.splits, data)),
        )
        posterior = self._posterior_checks
        evaluation = evaluate(*parts, *rows, posterior, coverage, overlap, all_terms=bool(sets))
        return dataclasses.replace(self, evaluation=score_sets(*parts, evaluation, *rows, sets))

    def _read_inputs(self, x: Any, errors: Any) -> tuple[Inputs, np.ndarray | None]:
        inputs, errors = self.schema.read_inputs(x, errors)
        warn(self.predictor.scale_notes(inputs), stacklevel=3)
        return inputs, errors

    @property
    def _posterior_checks(self) -> PosteriorChecks:
        return PosteriorChecks(*(getattr(self.evaluation, n) for n in PosteriorChecks._fields))

    def _bootstrap(self, x: Any, y: Any) -> tuple[Dataset, np.ndarray]:
        """The data of the fit, and (members, training rows) True where a row is out of bag."""
        if self.schema.positions:
            raise NotAssessableError("Out-of-bag predictions need one target a row, not positions.")
        if (unseen := self.predictor.draws.unseen) is None:
            raise NotAssessableError("Only the bootstrap method leaves rows out of bag.")
        data = Dataset.read_like(self.schema.replace(errors=()), x, y)
        if not np.array_equal(data.row_hashes, self.predictor.row_hashes):
            raise InputError("Out-of-bag predictions need the rows given to fit, in their order.")
        return data, unseen


class _WithoutRows(Model):
    """Networks from elsewhere, before any rows have shown what they take and predict."""

    members: Members

    def __init__(self, members: Members):
        vars(self).update(members=members, provenance={})

    def __repr__(self) -> str:
        return f"Model(method={self.members.config.method}, not calibrated)"

    def __getattr__(self, name: str) -> Any:
        if name in ("predictor", "calibration", "evaluation"):
            raise NotAssessableError(
                "These networks have been given no rows. Call recalibrate(x, y) with held-out "
                "ones, and use the model that it returns."
            )
        raise AttributeError(name)

    def predict(self, x: Any, *, errors: Any = None) -> Any:  # type: ignore[override]
        schema = self.members.schema(x)
        inputs, errors = schema.read_inputs(x, errors)
        p = self.members.predictor(schema, inputs).predict(inputs, errors)
        return dataclasses.replace(p, index=schema.row_index(x))

    def networks(self) -> list[nnx.Module]:
        return list(map(nnx.clone, self.members.networks))

    def recalibrate(
        self, x: Any, y: Any = None, *, recalibration: str | None = None, **how: Any
    ) -> Any:
        config = self.members.config
        config = config.replace(
            recalibration=recalibration or config.recalibration,
            splits=config.splits.replace(test_fraction=0.0),
        )
        members = self.members._replace(config=config)
        data = members.read(x, y, **how)
        return _judged(members, data, members.split(data))

    def tested(
        self,
        x: Any,
        y: Any = None,
        *,
        coverage: float = 0.9,
        shifted: Any = None,
        ood: Any = None,
        **how: Any,
    ) -> Any:
        data, splits = self.members.read(x, y, **how), self.members.config.splits
        dependence = splits.dependence(data)
        rows = dependence.shuffled(data.usable, np.random.default_rng(self.members.config.seed))
        split = Split(NO_ROWS, NO_ROWS, rows, splits, dependence)
        sets = read_sets(data.schema, shifted, ood, configs=[self.members.config])
        return _judged(self.members, data, split, coverage, sets)


def _judged(
    members: Members,
    data: Dataset,
    split: Split,
    coverage: float = 0.9,
    sets: Sequence[NamedSet] = (),
) -> Model:
    """The last two steps of a fit."""
    predictor = members.predictor_for(data, split)
    calibration = calibrate(predictor, data, split)
    evaluation = evaluate(
        predictor, calibration, data, split, coverage=coverage, all_terms=bool(sets)
    )
    evaluation = score_sets(predictor, calibration, evaluation, data, split, sets)
    warn(evaluation.notes, stacklevel=3)
    provenance = provenance_of(predictor.config, data, None, members.networks)
    return Model(predictor, calibration, evaluation, provenance)


def load(
    path: StrPath,
    *,
    network: Any = None,
    likelihood: Any = None,
    method: Any = None,
    trust_code: bool = False,
    hardware: Hardware | None = None,
) -> Model:
    """Open a work directory, on any devices.

    For a network, likelihood or method of your own, pass it again, or let `trust_code` import it
    by its saved name, which runs its module. Code that predicts otherwise than it did is refused.
    The network may also be a module of the same architecture, whose own weights are not used.
    `hardware` decides how large weights are sharded.
    """
    network = Blank.like(network) if isinstance(network, nnx.Module) else network
    given = {"network": network, "likelihood": likelihood, "method": method}
    given = {name: value for name, value in given.items() if value is not None}
    run = read_run(path, hardware)
    return Model(*serialise.from_run(run, str(path), given, None, trust_code, hardware))

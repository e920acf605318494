"""The fits of a comparison: trained in batches, saved, and scored on each set only once."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from uqflax import scores
from uqflax.data.dataset import Dataset
from uqflax.data.splits import Split
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.terms import detection_terms, terms_of
from uqflax.engine.checkpoints import Checkpoints
from uqflax.engine.hosts import survivable_errors
from uqflax.engine.loop import Runtime
from uqflax.errors import FitError, InputError
from uqflax.model.calibrate import calibrate
from uqflax.model.comparison_store import ComparisonStore
from uqflax.model.config import Config
from uqflax.model.evaluate import evaluate, evaluate_new_rows, score_rows
from uqflax.model.fit import identity_of
from uqflax.model.model import Model
from uqflax.model.named_sets import NamedSet, blaming
from uqflax.model.posterior_checks import check_posterior
from uqflax.model.predictor import Predictor
from uqflax.model.provenance import Provenance
from uqflax.model.run_files import digest_of
from uqflax.model.scoring import SetScorer
from uqflax.model.serialise import from_run
from uqflax.model.train import Start, train_batch
from uqflax.report import report_html
from uqflax.studies.logs import LoggedRun, StudyLog
from uqflax.studies.paired import SetTerms

TIMED_ACTIVATIONS, LEAST_TIMED_ROWS = 1 << 24, 256  # A large network is timed on part of the rows.


class Fit(NamedTuple):
    """One method, with one seed, on one split."""

    method: str
    config: Config  # resolved
    split: Split  # its training and calibration rows
    held_out: Split  # whose `test` rows score it
    provenance: Provenance
    folder: str

    @property
    def key(self) -> str:
        return _digest(self.folder, self.provenance)

    @property
    def logged_as(self) -> LoggedRun:
        """All the splits of a seed make one run."""
        config = {name: value for name, value in self.provenance.items() if name != "rows"}
        return LoggedRun(f"{self.method}, seed {self.config.seed}", config | {"label": self.method})


class Tested(NamedTuple):
    """What the fits of one seed gave on their test rows."""

    evidence: Evidence  # by row, so a row may recur
    split: np.ndarray  # (predictions,) which of the fits made each
    terms: SetTerms
    facts: Sequence[dict[str, Any]]  # of each fit: its notes, verdict, convergence and times


@dataclasses.dataclass(eq=False)
class Fits:
    """Trains and scores what the store lacks. All hosts call each method together."""

    by_method: dict[str, list[list[Fit]]]  # by seed and then by split
    data: Dataset
    test: Dataset  # which is `data` if there is no test set
    sets: Sequence[NamedSet]
    start: Start | None
    score_every: int
    store: ComparisonStore
    runtime: Runtime
    log: StudyLog
    announce: Callable[[str], None]
    failures: dict[str, Exception]  # by method

    def __post_init__(self) -> None:
        self._models: dict[str, Model] = {}  # by folder
        self._evidence: dict[str, Evidence] = {}  # of the test rows, until it is saved
        try:
            for method in self.by_method:  # Loading refuses code that has been edited since.
                saved = (fit for fit in self._of(method) if self.store.checksum(fit.folder))
                if (fit := next(saved, None)) and fit.config.own_code():
                    self.model(fit)
                    self.release(method)
        except InputError:
            if not self.store.overwrite:
                raise
            self.store.reuse_nothing()
        self._waiting = self._batches()

    def train(self, method: str) -> None:
        """Run the batches that hold any of its fits. A failure is added to `failures`."""
        for batch in [each for each in self._waiting if method in _methods_in(each)]:
            self._waiting.remove(batch)
            if _methods_in(batch).keys() - self.failures.keys():
                self._train(batch)

    def model(self, fit: Fit) -> Model:
        if fit.folder not in self._models:
            config, hardware = fit.config, self.runtime.hardware
            run, source = self.store.read_model(fit.folder, hardware), self._path(fit)
            parts = from_run(run, source, config.own_code(), config.training, hardware=hardware)
            self._models[fit.folder] = Model(*parts)
        return self._models[fit.folder]

    def release(self, method: str) -> None:
        """Free those of its models that can be loaded again."""
        for fit in self._of(method):
            self._evidence.pop(fit.folder, None)
            if self.store.checksum(fit.folder):
                self._models.pop(fit.folder, None)

    def tested(self, fits: Sequence[Fit]) -> Tested:
        """The scores of one seed's fits on their test rows."""
        if not self.store.has_scores(key := self._scores_key(fits)):
            self.store.save_scores(key, self._score_test_rows(fits))
        fields, split, terms, facts = self.store.read_scores(key)
        kind: Any = ClassEvidence if self.data.schema.classes else RegressionEvidence
        return Tested(kind(**fields), split, SetTerms(*terms), facts)

    def terms_on(self, named: NamedSet, method: str) -> list[SetTerms]:
        """Those of each of its seeds on a shifted or unfamiliar set."""
        seeds = {self._scores_key(fits, named): fits for fits in self.by_method[method]}
        if missing := {key: fits for key, fits in seeds.items() if not self.store.has_scores(key)}:
            with blaming(named.kind, named.name):
                distinct = self._held_out if named.is_built_in else self._held_out[:1]
                opened = [named.open(self.test, split) for split in distinct]
                opened *= len(self._held_out) // len(distinct)
                for key, fits in missing.items():
                    notes = named.doubts(self.model(fits[0]).predictor, opened[0][0])
                    terms = self._score_set(named, fits, opened)._replace(notes=notes)
                    self.store.save_scores(key, terms)
        return [SetTerms(*self.store.read_scores(key)) for key in seeds]

    # Training

    def _batches(self) -> list[list[Fit]]:
        """The stopped ones as they were, so that they resume, and then the rest by program."""
        fits = {fit.key: fit for method in self.by_method for fit in self._of(method)}
        stopped = [keys for keys in self.store.stopped_batches() if fits.keys() >= set(keys)]
        resumed, programs = set[str]().union(*stopped), dict[Any, list[Fit]]()
        for key, fit in fits.items():
            if key not in resumed and not self.store.checksum(fit.folder):
                # Scaling is part of it since it may refuse the data, which fails a whole batch.
                program = fit.config.program(self.data.schema)
                scalings = tuple(part.scaling for part in fit.config.parts)
                programs.setdefault((program, scalings), []).append(fit)
        return [[fits[key] for key in keys] for keys in stopped] + list(programs.values())

    def _train(self, batch: list[Fit]) -> None:
        methods, first = _methods_in(batch), batch[0]
        self.announce(f"Training {len(batch):,} fit(s) of {'; '.join(methods)}")
        identity = identity_of(
            first.provenance, first.config, self.data.schema, self.runtime.hardware
        )
        keys, stack = [fit.key for fit in batch], contextlib.ExitStack()
        checkpoints = stack.enter_context(self.store.batch(keys, identity, self.store.begin))
        survivable: tuple[type[Exception], ...] = FitError, *survivable_errors()
        try:
            with stack:
                started, plans = time.perf_counter(), [(fit.config, fit.split) for fit in batch]
                with self._runtime_for(batch, checkpoints) as runtime:
                    predictors = train_batch(self.data, plans, runtime, self.start)
                seconds = (time.perf_counter() - started) / len(batch)
                for method in methods:
                    own = [(f, p) for f, p in zip(batch, predictors) if f.method == method]  # noqa: B905
                    self._finish(method, own, seconds)
        except survivable as error:
            self.failures |= dict.fromkeys(methods, error)

    @contextlib.contextmanager
    def _runtime_for(self, batch: list[Fit], checkpoints: Checkpoints | None) -> Iterator[Runtime]:
        by_task = [fit for fit in batch for _ in fit.split.training_sets]
        by_task *= len(batch[0].config.parts)  # Candidates that share a program follow each other.
        runtime = self.log.watching(self.runtime, [fit.logged_as for fit in by_task])
        logs, held_out = self.store.logs([fit.folder for fit in by_task]), self._held_out
        scorer = SetScorer(
            self.score_every, self.test, lambda t: held_out[t.stream], self.sets, runtime.hardware
        )
        try:
            yield dataclasses.replace(
                runtime,
                listeners=[*logs, *runtime.listeners],
                watchers=[scorer] if self.score_every else [],
                checkpoints=checkpoints,
            )
        finally:
            for log in logs:
                log.finish(None)

    def _finish(
        self, method: str, trained: list[tuple[Fit, Predictor | FitError]], seconds: float
    ) -> None:
        """One failed fit fails its method, since the rest would be scored on other, easier rows."""
        new = [(fit, each) for fit, each in trained if not self.store.checksum(fit.folder)]
        try:
            for fit, predictor in new:
                self._models[fit.folder] = self._judged(fit, predictor, seconds)
        except FitError as error:
            where = f"Split {fit.split.stream}, seed {fit.config.seed}"
            self.failures[method] = FitError(f"{where}: {error}")
            return
        for fit, _ in new if self.store.workdir else ():
            self.store.save_model(fit.folder, _without_pictures(self._models[fit.folder]).to_run())

    def _judged(self, fit: Fit, predictor: Predictor | FitError, seconds: float) -> Model:
        """The last two steps of a fit. `seconds` is its share of the training."""
        if isinstance(predictor, FitError):
            raise predictor
        started = time.perf_counter()
        calibration = calibrate(predictor, self.data, fit.split)
        seconds += time.perf_counter() - started

        evidence: Any = score_rows(predictor, calibration, self.test, fit.held_out)[0]
        if not np.isfinite(evidence.joint_log_prob).all():
            raise FitError("It gave a held-out row a log density that is not finite.")
        self._evidence[fit.folder] = evidence
        has_chains = any(part.method.kind == "chains" for part in fit.config.parts)
        posterior = check_posterior(predictor, self.data) if has_chains else None
        if self.test is self.data:
            evaluation = evaluate(
                predictor, calibration, self.data, fit.held_out, posterior, evidence=evidence
            )
        else:
            evaluation = evaluate_new_rows(
                predictor, calibration, self.test, posterior, evidence=evidence
            )
        timed = evaluation.scores | {"train_seconds": seconds}
        evaluation = dataclasses.replace(evaluation, scores=timed)
        return Model(predictor, calibration, evaluation, fit.provenance)

    # Scoring

    def _score_test_rows(self, fits: Sequence[Fit]) -> tuple:
        parts: list[Any] = []
        for fit in fits:
            model, evidence = self.model(fit), self._evidence.get(fit.folder)
            scoring = model.predictor, model.calibration, self.test, fit.held_out
            parts.append(score_rows(*scoring)[0] if evidence is None else evidence)
        evidence, split = _pooled(parts)
        terms = _set_terms(terms_of(evidence), fits[0].held_out)
        return vars(evidence), split, terms, [self._facts(fit) for fit in fits]

    def _score_set(
        self, named: NamedSet, fits: Sequence[Fit], opened: list[tuple[Dataset, Split]]
    ) -> SetTerms:
        models, (_, first) = map(self.model, fits), opened[0]
        parts: list[Any] = [
            score_rows(model.predictor, model.calibration, *rows)
            for model, rows in zip(models, opened, strict=True)
        ]
        if named.kind == "shifted":
            evidence, _ = _pooled([evidence for evidence, _ in parts])
            return _set_terms(terms_of(evidence), first)

        # Each model tells the unfamiliar rows from its own test rows.
        tested, each, familiar = self.tested(fits), [], dict[str, np.ndarray]()
        for k, (_, terms) in enumerate(parts):
            is_own, targets = tested.split == k, terms["flagged"].shape[1]
            own = {name: values[is_own] for name, values in tested.evidence.terms.items()}
            of_tests, of_set = detection_terms(own, terms)
            each.append({n: np.tile(t[:, None], targets) for n, t in of_set.items()} | terms)
            for name, values in of_tests.items():
                familiar.setdefault(name, np.empty(len(is_own)))[is_own] = values
        terms = {name: np.concatenate([part[name] for part in each]) for name in each[0]}
        return _set_terms(terms, first)._replace(familiar=(familiar, tested.terms.point))

    def _facts(self, fit: Fit) -> dict[str, Any]:
        model = self.model(fit)
        evaluation, notes = model.evaluation, list(model.notes)
        if repeats := evaluation.scores.get("rows_seen_in_fit"):
            notes.append(f"{repeats:,} test rows also trained or calibrated, which flatters it.")
        is_unjudged = repeats and not evaluation.verdict.checks  # Its evidence does not show why.
        return {
            "notes": notes,
            "verdict": json.dumps(evaluation.verdict.to_json()) if is_unjudged else None,
            "convergence": evaluation.convergence,
            "devices": model.predictor.devices,
            "train_seconds": evaluation.scores["train_seconds"],
            "predict_seconds": self._predict_seconds(model, fit.held_out.test),
        }

    def _predict_seconds(self, model: Model, rows: np.ndarray) -> float:
        """For these rows, once compiled."""
        activations = sum(p.recipe.architecture.profile.activations for p in model.predictor.parts)
        timed = rows[: max(TIMED_ACTIVATIONS // activations, LEAST_TIMED_ROWS)]
        for _ in range(2):  # The first compiles.
            started = time.perf_counter()
            p = model.predict_rows(self.test, timed)
            _ = p.probs if self.data.schema.classes else (p.mean, p.std)
        return (time.perf_counter() - started) * len(rows) / len(timed)

    def _scores_key(self, fits: Sequence[Fit], named: NamedSet | None = None) -> str:
        models = [(fit.key, self.store.checksum(fit.folder)) for fit in fits]
        of_set = named and (named.kind, named.digest)
        return _digest(models, of_set, importlib.metadata.version("uqflax"), *self._test_clusters)

    @functools.cached_property
    def _test_clusters(self) -> list[str]:
        """A digest for each split whose test rows are grouped. No provenance covers that."""
        grouped = (each for each in self._held_out if each.dependence.matters(each.test))
        return [_digest(each.dependence.clusters(each.test).tolist()) for each in grouped]

    @property
    def _held_out(self) -> list[Split]:
        return [fit.held_out for fit in next(iter(self.by_method.values()))[0]]

    def _of(self, method: str) -> list[Fit]:
        return [fit for fits in self.by_method[method] for fit in fits]

    def _path(self, fit: Fit) -> str:
        return f"{self.store.workdir}/{fit.folder}"


def _methods_in(batch: Sequence[Fit]) -> dict[str, None]:
    return dict.fromkeys(fit.method for fit in batch)


def _without_pictures(model: Model) -> Model:
    """They take longer to draw than a small network to fit."""
    bare: dict[str, Any] = {"evidence": None, "history": None, "chains": {}, "pointwise_loo": None}
    page = report_html(dataclasses.replace(model.evaluation, **bare))
    return dataclasses.replace(
        model, evaluation=dataclasses.replace(model.evaluation, saved_report=page)
    )


def _pooled(parts: Sequence[Evidence]) -> tuple[Evidence, np.ndarray]:
    """The parts together, by row, and (predictions,) the part that each came from."""
    order = np.argsort(np.concatenate([part.lines for part in parts]), kind="stable")
    made_by = np.repeat(np.arange(len(parts)), list(map(len, parts)))[order]
    return type(parts[0]).concatenate(parts), made_by


def _set_terms(terms: scores.Terms, split: Split) -> SetTerms:
    """The scores among these terms, with the independent point that each prediction belongs to."""
    rows, place = np.unique(terms["row"], return_inverse=True)
    of_scores = {name: values for name, values in terms.items() if values.ndim == 2}
    return SetTerms(of_scores, split.dependence.clusters(rows)[place])


def _digest(*values: Any) -> str:
    return digest_of([json.dumps(values, sort_keys=True).encode()])[:16]

"""Methods × settings × seeds × splits, scored on the same test, shifted and unfamiliar rows."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from uqflax import scores
from uqflax.data.dataset import Dataset
from uqflax.data.dependence import INDEPENDENT, Dependence
from uqflax.data.splits import NO_ROWS, Split
from uqflax.diagnostics import Elpd
from uqflax.diagnostics.evidence import Evidence
from uqflax.diagnostics.terms import doubt_and_loss
from uqflax.diagnostics.verdict import Verdict, judge
from uqflax.engine.callbacks import Listener
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.errors import FitError, InputError, warn
from uqflax.files import StrPath
from uqflax.model.comparison_store import ComparisonStore, NoComparisonStore, model_folder
from uqflax.model.config import Config
from uqflax.model.evaluate import split_of_new_rows
from uqflax.model.fit import check_test_targets
from uqflax.model.model import Model
from uqflax.model.named_sets import NamedSet, read_sets
from uqflax.model.overrides import override
from uqflax.model.provenance import provenance_of
from uqflax.model.run_files import digest_of
from uqflax.model.scoring import Scoring
from uqflax.model.store import Saving
from uqflax.model.train import Start
from uqflax.report import ComparisonReport
from uqflax.studies.fits import Fit, Fits, Tested
from uqflax.studies.kfold import Folding, fits_within, read_for_all, with_dependence
from uqflax.studies.logs import StudyLog
from uqflax.studies.paired import Repeats, SetTerms, paired_scores, standings
from uqflax.studies.variants import Study
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

MOST_NOTES = 5  # of the fits of one method, that are shown


@dataclasses.dataclass(frozen=True, eq=False)
class Scored:
    """What one method's fits gave on their test rows."""

    evidence: Evidence  # all their predictions, by row, so a row may recur
    verdict: Verdict  # on each row's first prediction alone
    notes: list[str]
    _load: Callable[[], list[Model]]

    @functools.cached_property
    def models(self) -> list[Model]:
        """Split by split, for each seed in turn. Saved ones are loaded when first asked for."""
        return self._load()


@dataclasses.dataclass(frozen=True, eq=False)
class Compared:
    """What `compare` gives."""

    table: pd.DataFrame  # a row for each method, set and target, with the lowest test NLL first
    by_seed: pd.DataFrame  # the plain scores of each seed
    scored: dict[str, Scored]  # in that order
    failures: dict[str, str]  # the other methods, each with the reason
    elpds: dict[str, Elpd]  # by row, or by group
    rows: np.ndarray  # the distinct test rows, as indices among those given
    splits: list[Split]
    seeds: int
    report: ComparisonReport  # whose `files()` are the table in each form, and the page


def compare(
    x: Any,
    y: Any = None,
    *,
    methods: Any = Study.methods,
    settings: Mapping[str, Sequence] | None = None,
    folds: int | None = None,
    test_rows: Any = None,
    test: Any = None,
    shifted: Any = None,
    ood: Any = None,
    score_every: int = Scoring.score_every,
    seeds: int = Study.seeds,
    groups: Any = None,
    time_ordered: bool = False,
    task: str | None = None,
    errors: Any = None,
    mask: Any = None,
    start: Start | None = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    workdir: StrPath | None = None,
    overwrite: bool = False,
    checkpoint_every: float = Saving.checkpoint_every,
    hardware: Hardware | None = None,
    log: Listener | None = None,
    progress: bool = True,
    **options: Any,
) -> Compared:
    """Score several methods on the same held-out rows, and pair their differences.

    Args:
        x, y, groups, time_ordered, task, errors, columns, reading, options: As for `kfold`.
        methods: Methods as `fit` takes them, or a dict of them by name. In a dict, a value may
            also be a whole `Config`, or options by the names of their flags, as in
            `{"method": "ensemble", "members": 4, "steps": 900}`.
        settings: Values for some options, as in `{"width": [32, 128]}`. Each method is fitted with
            each combination of those that it has and leaves open.
        folds: How many to cut the rows into. Default: 5, or none with a `test` set.
        test_rows: In place of folds, each split's row indices, or an NPZ file with them as `test`.
        seeds: Fits of each method to each split. They count up from `seed`.
        workdir: Where to keep every model, its scores and the table. The same call then resumes,
            and one with more methods, seeds or sets does only the new work.
        log: A listener, which hears of each method and seed as a fit.
        test, shifted, ood, score_every, mask, start, overwrite, checkpoint_every: As for `fit`.
    """
    if "method" in options or (base := Config(**options)).splits.test_fraction is not None:
        raise InputError("A comparison takes methods and folds, not method or test_fraction.")
    base = with_dependence(base, groups, time_ordered)
    variants = Study(methods=methods, settings=settings, seeds=seeds).variants()
    configs = {
        name: method if isinstance(method, Config) else base.replace(method=method)
        for name, (method, _) in variants.items()
    }
    networks = [each.options.get("network", configs[n].network) for n, each in variants.items()]
    how = {"task": task, "errors": errors, "mask": mask, "columns": columns, "reading": reading}
    data = read_for_all(base, networks, x, y, **how)
    configs |= {n: override(configs[n], data, own) for n, (_, own) in variants.items() if own}
    if test is not None:
        test = Dataset.read_like(data.schema, *(test if isinstance(test, tuple) else (test,)))
    design = Design(
        data=data,
        test=test,
        sets=read_sets(data.schema, shifted, ood, configs=list(configs.values())),
        base=base,
        configs=configs,
        seeds=seeds,
        folding=Folding(folds=folds, test_rows=test_rows),
        start=start,
        score_every=Scoring(score_every=score_every).score_every,
    )
    saving = Saving(
        workdir=os.fspath(workdir or ""), overwrite=overwrite, checkpoint_every=checkpoint_every
    )
    runtime = Runtime(hardware or Hardware(), [log] if log else [], progress=progress)
    with open_store(saving) as store:
        return compare_design(design, store, runtime)


def open_store(saving: Saving) -> contextlib.AbstractContextManager[ComparisonStore]:
    if not saving.workdir:
        return contextlib.nullcontext(NoComparisonStore())
    return ComparisonStore.open(saving.workdir, saving.overwrite, saving.checkpoint_every)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    """All that decides a comparison, with its data read."""

    data: Dataset
    test: Dataset | None
    sets: Sequence[NamedSet]
    base: Config  # whose seed, dependence and scaling split the rows
    configs: Mapping[str, Config]
    seeds: int
    folding: Folding
    start: Start | None = None
    score_every: int = 0

    @functools.cached_property
    def splits(self) -> list[Split]:
        """Each has all the rows that its fits may know as `train`."""
        data, options = self.data, self.base.splits
        for name, config in self.configs.items():  # All are scored on the same splits.
            if config.splits.time_ordered > options.time_ordered or (
                config.splits.groups is not None and options.groups is None
            ):
                raise InputError(f"Give groups and time_ordered to compare, and not to {name}.")
        dependence = options.dependence(data)
        if self._is_one_split:
            splits = [Split(data.usable, NO_ROWS, NO_ROWS)]
        else:
            splits = self.folding.divide(data, dependence, self.base)
        if options.groups is None and _parts_blocks(splits[0], dependence):
            dependence = INDEPENDENT  # The test rows say what new rows are like.
        warn(dependence.notes)
        return [split.replace(dependence=dependence) for split in splits]

    @functools.cached_property
    def held_out(self) -> list[Split]:
        """For each split, the `test` rows that score it, in the test set if there is one."""
        splits, options = self.splits, self.base.splits
        if self.test is not None:
            splits = [split_of_new_rows(options, self.test)] * len(splits)
        return [split.replace(options=options) for split in splits]

    @property
    def scored_on(self) -> dict[str, str]:
        """A digest of each set of rows, by its description."""
        tests = (self.test or self.data).fingerprint, *(_digest(s.test) for s in self.held_out)
        return {
            "its training data": self.data.fingerprint,
            "its test rows": digest_of(map(str.encode, tests)),
            **{f"the {each.kind} set {each.name!r}": each.digest for each in self.sets},
        }

    def fits_of(self, method: str) -> list[list[Fit]]:
        """By seed, and then by split."""
        given, data, by_seed = self.configs[method], self.data, []
        for seed in range(given.seed, given.seed + self.seeds):
            plans = fits_within(
                given.replace(seed=seed), data, self.splits, self.splits[0].dependence
            )
            config, fits = plans[0][0], []
            config.program(data.schema)  # which refuses a network that does not suit the data
            if self.test is not None:
                check_test_targets(config, self.test)
            provenance = provenance_of(config, data, self.test, self.start)
            for k, ((_, split), held_out) in enumerate(zip(plans, self.held_out, strict=True)):
                rows = {"rows": _digest(split.train, split.calibration, held_out.test)}
                folder = model_folder(method, seed, None if self._is_one_split else k)
                fits.append(Fit(method, config, split, held_out, provenance | rows, folder))
            by_seed.append(fits)
        return by_seed

    @property
    def _is_one_split(self) -> bool:
        return self.test is not None and self.folding.folds is self.folding.test_rows is None


def compare_design(
    design: Design,
    store: ComparisonStore,
    runtime: Runtime,
    announce: Callable[[str], None] = lambda _: None,
) -> Compared:
    """`compare`, for data that have been read and a store that is open."""
    by_method, failures, _ = {}, dict[str, Exception](), design.held_out
    for method in design.configs:
        try:
            by_method[method] = design.fits_of(method)
        except InputError as error:
            failures[method] = error
    planned = {f.folder: f.provenance for seeds in by_method.values() for s in seeds for f in s}

    with (
        store.comparison(planned, design.scored_on),
        StudyLog(runtime.listeners, store.workdir, "compare") as log,
    ):
        fits = Fits(
            by_method=by_method,
            data=design.data,
            test=design.data if design.test is None else design.test,
            sets=design.sets,
            start=design.start,
            score_every=design.score_every,
            store=store,
            runtime=runtime,
            log=log,
            announce=announce,
            failures=failures,
        )
        results = {method: _run(method, fits) for method in by_method}
        tested = {method: each[0] for method, each in results.items() if each}
        if not tested:
            method = next(name for name in design.configs if name in failures)
            kind = InputError if isinstance(failures[method], InputError) else FitError
            raise kind(f"Every method failed. {method}: {failures[method]}")
        by_seed = pd.concat([each[1] for each in results.values() if each], ignore_index=True)
        result = _compared(design, fits, tested, by_seed)
        store.save_table(result.report)
        log.summarise(result.report, {"methods": list(design.configs), "seeds": design.seeds})
    warn(result.report.notes)
    warn(f"{method} failed. {why}" for method, why in result.failures.items())
    return result


def _run(method: str, fits: Fits) -> tuple[list[Tested], pd.DataFrame] | None:
    """Train, score and log one method. It gives each seed's results, or None if it has failed."""
    fits.train(method)
    result = None
    if method not in fits.failures:
        try:
            result = _, table = _score(method, fits)
        except FitError as error:  # such as a prediction for some set that is not finite
            fits.failures[method] = error
    for first, *_ in fits.by_method[method] if fits.runtime.listeners else ():
        if result:
            fits.log.end(first.logged_as, fits.model(first), table[table.seed == first.config.seed])
        else:
            fits.log.end(first.logged_as, None)
    fits.release(method)
    return result


def _score(method: str, fits: Fits) -> tuple[list[Tested], pd.DataFrame]:
    """Each seed's results on the test rows, and the method's rows of `by_seed`."""
    seeds, names = fits.by_method[method], fits.data.schema.targets
    if fits.sets:
        fits.announce(f"Scoring {method} on {len(fits.sets) + 1:,} sets")
    tested, rows = list(map(fits.tested, seeds)), []
    for named in (None, *fits.sets):
        terms = fits.terms_on(named, method) if named else [each.terms for each in tested]
        for (first, *_), own in zip(seeds, terms, strict=True):
            labels = {"method": method, "seed": first.config.seed, **_set_columns(named)}
            rows += [labels | {"target": name} | own.means(t) for t, name in enumerate(names)]
    return tested, pd.DataFrame(rows)


def _compared(
    design: Design, fits: Fits, tested: dict[str, list[Tested]], by_seed: pd.DataFrame
) -> Compared:
    log_probs = {
        method: np.concatenate([each.evidence.joint_log_prob for each in seeds])
        for method, seeds in tested.items()
    }
    log_probs = dict(sorted(log_probs.items(), key=lambda item: -item[1].mean()))
    tested = {method: tested[method] for method in log_probs}
    first = next(iter(tested.values()))[0]  # All predict the same rows, or positions, in one order.
    repeats = Repeats.for_seeds(first.terms.point, design.seeds)
    # An elpd is a sum over rows, or over their positions.
    size = _is_first(first).sum() / (repeats.point.max() + 1)
    elpds = {method: Elpd(size * repeats.pointwise(each)) for method, each in log_probs.items()}

    scored = {method: _scored(fits, method, seeds) for method, seeds in tested.items()}
    overall, devices = standings(log_probs, repeats), dict[str, None]()
    for method, seeds in tested.items():
        seconds = pd.DataFrame([facts for each in seeds for facts in each.facts])
        devices |= dict.fromkeys(seconds.devices)
        overall[method] |= {
            "verdict": scored[method].verdict.status,
            "train_seconds": seconds.train_seconds.mean(),
            "predict_seconds": seconds.predict_seconds.mean(),
            "predict_seconds_se": seconds.predict_seconds.sem(),
        }
    failures = {name: str(fits.failures[name]) for name in design.configs if name in fits.failures}
    place = {method: i for i, method in enumerate(tested)}
    rows, of_sets = _table_rows(design, fits, tested, overall)
    rows.sort(key=lambda row: place[row["method"]])
    table = pd.DataFrame([*rows, *({"method": m, "failure": why} for m, why in failures.items())])

    scored_rows = np.unique(first.evidence.terms["row"])
    report = ComparisonReport(
        table=table,
        rows=len(scored_rows),
        splits=len(design.splits),
        seeds=design.seeds,
        elpds=elpds,
        lines=np.unique(first.evidence.lines),
        verdicts={method: each.verdict for method, each in scored.items()},
        descriptions={
            m: ", ".join(fits.by_method[m][0][0].config.in_words().values()) for m in scored
        },
        notes=[f"{method}: {note}" for method, each in scored.items() for note in each.notes]
        + of_sets,
        devices=" and ".join(devices),
        risk_curves={method: _risk_curve(seeds) for method, seeds in tested.items()},
    )
    return Compared(
        table, by_seed, scored, failures, elpds, scored_rows, design.splits, design.seeds, report
    )


def _table_rows(
    design: Design, fits: Fits, tested: dict[str, list[Tested]], overall: dict[str, dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, and the notes on the sets. Only one set's terms are in memory at a time."""
    rows, notes = [], list[str]()
    for named in (None, *design.sets):
        terms: dict[str, list[SetTerms]] = {
            method: fits.terms_on(named, method) if named else [each.terms for each in seeds]
            for method, seeds in tested.items()
        }
        for t, target in enumerate(design.data.schema.targets):
            for method, row in paired_scores(terms, t):
                labels = {"method": method, **_set_columns(named), "target": target}
                rows.append(labels | row | ({} if named else overall[method]))
        notes += next(iter(terms.values()))[0].notes
    return rows, notes


def _set_columns(named: NamedSet | None) -> dict[str, Any]:
    if named is None:
        return {"set": "test", "kind": "test", "shift": None, "severity": np.nan}
    severity = np.nan if named.severity is None else named.severity
    return {"set": named.name, "kind": named.kind, "shift": named.shift, "severity": severity}


def _scored(fits: Fits, method: str, seeds: list[Tested]) -> Scored:
    facts, first = [facts for each in seeds for facts in each.facts], seeds[0]
    distinct = list(dict.fromkeys(note for each in facts for note in each["notes"]))
    notes = [f"In one fit or more: {note}" for note in distinct[:MOST_NOTES]]
    if more := len(distinct[MOST_NOTES:]):
        notes.append(f"The fits have {more:,} more note(s), in each model's `notes`.")
    chains = [each["convergence"] for each in facts if each["convergence"]]
    if doubts := [each["summary"] for each in chains if each["status"] != "pass"]:
        notes.append(f"Convergence is in doubt in {len(doubts)} of {len(chains)} fits. {doubts[0]}")

    broken = [each["summary"] for each in chains if each.get("is_broken")]
    if facts[0]["verdict"] and not broken:  # It had seen the test rows.
        verdict = Verdict.from_json(json.loads(facts[0]["verdict"]))
    else:  # No row may count twice.
        evidence = first.evidence.take(np.flatnonzero(_is_first(first)))
        verdict = judge(evidence, broken[:1], own_fit=False)
    evidence = type(first.evidence).concatenate([each.evidence for each in seeds])

    def load() -> list[Model]:
        return [fits.model(fit) for of_seed in fits.by_method[method] for fit in of_seed]

    return Scored(evidence, verdict, notes, load)


def _risk_curve(seeds: list[Tested]) -> tuple[np.ndarray, np.ndarray]:
    """Coverage, and the first target's risk as a mean over seeds."""
    curves = [scores.risk_coverage(*doubt_and_loss(each.evidence, 0)) for each in seeds]
    return curves[0][0], np.mean([risk for _, risk in curves], axis=0)


def _is_first(tested: Tested) -> np.ndarray:
    """(predictions,) True for those of the first split that predicted each row."""
    _, first, row = np.unique(tested.evidence.lines, return_index=True, return_inverse=True)
    return tested.split == tested.split[first][row]


def _parts_blocks(split: Split, dependence: Dependence) -> bool:
    """Whether a given split parts most of the blocks that it could, as a random one does."""
    if dependence.blocks is None or dependence.is_time_ordered:
        return False
    train, test = dependence.blocks[split.train], dependence.blocks[split.test]
    is_parted = np.isin(test, train)
    return 2 * is_parted.sum() > np.sum(is_parted | pd.Series(test).duplicated(keep=False))


def _digest(*indices: np.ndarray) -> str:
    return digest_of(f"{len(each)} ".encode() + each.astype("<i8").tobytes() for each in indices)

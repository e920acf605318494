"""A fit in five steps: read, split, train, calibrate, evaluate."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from uqflax.data.dataset import Dataset
from uqflax.data.schema import Schema
from uqflax.data.splits import Split, Splits
from uqflax.diagnostics.evaluation import Evaluation
from uqflax.engine.callbacks import Listener
from uqflax.engine.hosts import is_first_host
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.engine.training import Training
from uqflax.errors import FitError, InputError, warn
from uqflax.files import StrPath
from uqflax.model import migration
from uqflax.model.calibrate import Calibration, calibrate
from uqflax.model.config import Config, Scaling
from uqflax.model.evaluate import check_new_rows, evaluate, split_of_new_rows
from uqflax.model.model import Model
from uqflax.model.named_sets import NamedSet, read_sets
from uqflax.model.posterior_checks import check_posterior
from uqflax.model.predictor import Predictor
from uqflax.model.provenance import Provenance, first_outputs, provenance_of, starts_as_before
from uqflax.model.responses import main_responses
from uqflax.model.scoring import Scoring, SetScorer, require_test_rows, score_sets
from uqflax.model.serialise import from_run
from uqflax.model.stack import Stack
from uqflax.model.store import Identity, Saving, Store, new_run_id
from uqflax.model.train import Start, check_targets_for, train, train_batch
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

HeldOut = tuple[Dataset, Split]  # the data that hold the test rows, and the split that names them


def fit(
    x: Any,
    y: Any = None,
    *,
    method: Any = None,
    network: Any = None,
    likelihood: Any = None,
    training: Training | None = None,
    splits: Splits | None = None,
    scaling: Scaling | None = None,
    recalibration: str = Config.recalibration,
    sets: str = Config.sets,
    noiseless: bool = Config.noiseless,
    seed: int = Config.seed,
    task: str | None = None,
    errors: Any = None,
    mask: Any = None,
    test: Any = None,
    shifted: Any = None,
    ood: Any = None,
    score_every: int = Scoring.score_every,
    start: Start | None = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    workdir: StrPath | None = None,
    overwrite: bool = False,
    checkpoint_every: float = Saving.checkpoint_every,
    hardware: Hardware | None = None,
    log: Listener | None = None,
    progress: bool = True,
) -> Model:
    """Fit and calibrate a model, and judge it on rows that none of this has touched.

    Args:
        x: An array (rows, features), a data frame, the path of a table, or an array of images
            (rows, height, width, channels) or sequences (rows, steps, features). A network of
            your own also takes a dict of arrays, which keep their dtypes.
        y: Targets (rows,) or (rows, targets), labels (rows,), or names of columns of `x`. Also
            (rows, classes) soft labels, or (rows, *positions) for a network of your own that
            returns (rows, *positions, outputs).
        method, network, likelihood: Each an object such as `Ensemble(members=20)`, or its name.
            A network may be any factory `(inputs, outputs, rngs) -> nnx.Module`. A table gets
            a `Stack` if none of these, `training` or `start` is given. Any other fit with no
            method is an `Ensemble`.
        recalibration: "temperature", "cdf" for a map of the CDF on top of that, or "none".
        sets: "per_class" covers each class that has enough rows, and "marginal" all rows together.
        noiseless: Declares a simulator that has no noise, so that all the error is epistemic.
        task: "classification" takes integer targets as classes.
        errors: Known measurement sds, shaped like `y`, or names of columns of `x`.
        mask: With a target for each token or pixel, (rows, *positions) True for those that count.
            Default: `x["mask"]` or `x["attention_mask"]`.
        test: A table, `(x, y)` or `(x, y, errors)` to score on, in place of a test split.
        shifted: Further sets to score, as a dict by name. Each is as `test` is, or is named as for
            `--data`, or is the test images under a shift: "rotate", "noise" or "blur", at five
            severities or at one, as in "blur:2". They change nothing else in the fit.
        ood: Likewise sets of unfamiliar inputs, to be told from the test rows by uncertainty.
        score_every: Steps between scores of those sets during training, for `log` and log.jsonl.
        start: Weights to start from: an NNX module, a part of one (a submodule, an `nnx.State`,
            or a dict of submodules or arrays by path), or a list of them that members take in
            turn. Members draw the rest.
        workdir: Where to keep checkpoints, a log and the result. The same call then resumes a fit
            that was stopped, or loads one that has finished. `overwrite` replaces another run.
        log: A listener, such as `WandB("my-project")`.
        progress: Whether to show a progress bar in a terminal or notebook.
    """
    config = Config(
        method=Config.method if method is None else method,
        network=network,
        likelihood=likelihood,
        training=Training() if training is None else training,
        splits=Splits() if splits is None else splits,
        scaling=Scaling() if scaling is None else scaling,
        recalibration=recalibration,
        sets=sets,
        noiseless=noiseless,
        seed=seed,
    )
    data = read(config, x, y, task=task, errors=errors, mask=mask, columns=columns, reading=reading)
    if test is not None:
        test = Dataset.read_like(data.schema, *(test if isinstance(test, tuple) else (test,)))
    named = read_sets(data.schema, shifted, ood, configs=[config])
    scoring = Scoring(score_every=score_every)
    runtime = Runtime(hardware or Hardware(), [log] if log else [], progress=progress)
    saving = Saving(
        workdir=os.fspath(workdir or ""), overwrite=overwrite, checkpoint_every=checkpoint_every
    )
    with saving.open() as store:
        if all(choice is None for choice in (method, network, likelihood, training, start)):
            config = default_config(config, data, test, store)
        model = fit_dataset(config, data, test, store, runtime, start, named, scoring.score_every)
    warn(model.notes)
    return model


def read(config: Config, x: Any, y: Any = None, **how: Any) -> Dataset:
    """`Config.read`, with a warning of anything that was guessed or left out unasked."""
    data = config.read(x, y, **how)
    warn(() if data is x else data.warnings, stacklevel=3)
    return data


def default_config(config: Config, data: Dataset, test: Dataset | None, store: Store) -> Config:
    """What fits where the user has chosen no model: a stack for a table, and else `config`."""
    saved = store.finished_provenance(), store.stopped_provenance()
    if not data.schema.is_table or migration.repeats(config, data, test, *saved, store.overwrite):
        return config
    return config.replace(method=Stack(), network=None, likelihood=None)


def fit_dataset(
    config: Config,
    data: Dataset,
    test: Dataset | None,
    store: Store,
    runtime: Runtime,
    start: Start | None = None,
    sets: Sequence[NamedSet] = (),
    score_every: int = 0,
) -> Model:
    """`fit`, from the second step on. A run that the store holds is loaded, and given new sets."""
    saved, schema = (store.finished_provenance(), store.stopped_provenance()), data.schema
    config, data, test = migration.as_begun(config, data, test, start, *saved, store.overwrite)
    if sets and data.schema != schema:
        raise InputError(
            "An earlier uqflax began this run, and read its data otherwise. Give the sets to "
            "evaluate, or pass --overwrite."
        )

    split = config.split(data, has_test_set=test is not None)
    is_chosen = config.is_stack and not config.method.candidates
    config = config.resolve(data, [split])
    if test is not None:
        config = _allowing(config, test) if is_chosen else config
        check_test_targets(config, test)
    held_out = (data, split) if test is None else (test, split_of_new_rows(config.splits, test))
    require_test_rows(held_out[1], sets, score_every)
    provenance = migration.as_saved(provenance_of(config, data, test, start), saved)
    if store.holds(provenance):
        kept, given = store.read(runtime.hardware), config.own_code()
        source = str(store.workdir)
        model = Model(*from_run(kept, source, given, config.training, hardware=runtime.hardware))
        return _with_new_sets(model, data, split, held_out, sets, store, runtime)

    scorer = SetScorer(score_every, held_out[0], lambda _: held_out[1], sets, runtime.hardware)
    watchers = [*runtime.listeners, scorer] if score_every else runtime.listeners
    with store.training(identity_of(provenance, config, data.schema, runtime.hardware)) as run:
        listeners = [*run.listeners, *runtime.listeners] if is_first_host() else []
        runtime = dataclasses.replace(
            runtime, listeners=listeners, watchers=watchers, checkpoints=run.checkpoints
        )
        with _listening(listeners, run.run_id, provenance, store.workdir) as succeed:
            predictor = train(config, data, split, runtime, start)
            calibration = calibrate(predictor, data, split)
            evaluation = _evaluation(predictor, calibration, data, held_out, bool(sets))
            model = Model(predictor, calibration, evaluation, provenance)
            run.save(model.to_run)  # with report.html, and before a set can fail
            model = _with_sets(model, held_out, sets, store)
            succeed(model)
    return model


def fit_batch(
    data: Dataset, fits: Sequence[tuple[Config, Split]], runtime: Runtime
) -> list[Model | FitError]:
    """The same steps for the many fits of a study, with their configs resolved.

    Those that differ only in rows and in floats share one program. Each gives what it would give
    alone, and one that fails gives its error and stops no other.
    """

    def finish(predictor: Predictor | FitError, split: Split) -> Model | FitError:
        if isinstance(predictor, FitError):
            return predictor
        try:
            calibration = calibrate(predictor, data, split)
            return Model(predictor, calibration, evaluate(predictor, calibration, data, split))
        except FitError as error:
            return error

    return list(map(finish, train_batch(data, fits, runtime), (split for _, split in fits)))


def identity_of(
    provenance: Provenance, config: Config, schema: Schema, hardware: Hardware | None = None
) -> Identity:
    """What a store needs to tell this fit from another. `config` is resolved."""
    fit = config, schema, hardware or Hardware()
    return Identity(
        provenance,
        functools.partial(first_outputs, *fit),
        functools.partial(starts_as_before, *fit),
    )


def check_test_targets(config: Config, test: Dataset) -> None:
    """Evaluation would refuse them too, but only after all the training."""
    try:
        check_targets_for(config, test)
    except InputError as error:
        raise InputError(f"In the test set: {error}") from None


def _allowing(config: Config, test: Dataset) -> Config:
    """A resolved stack, without the candidates whose guess of a support these rows contradict."""
    kept = {}
    for name, candidate in config.candidates.items():
        with contextlib.suppress(InputError):
            check_targets_for(candidate, test)
            kept[name] = candidate
    return config.replace(method=config.method.replace(candidates=kept or config.candidates))


def _evaluation(
    predictor: Predictor,
    calibration: Calibration,
    data: Dataset,
    held_out: HeldOut,
    all_terms: bool,
) -> Evaluation:
    (test, split), posterior = held_out, check_posterior(predictor, data)
    overlap = None if len(split.train) else check_new_rows(predictor, test, calibration.folds)
    evaluation = evaluate(
        predictor, calibration, test, split, posterior, overlap=overlap, all_terms=all_terms
    )
    return dataclasses.replace(evaluation, **main_responses(predictor, calibration, split))


def _with_sets(model: Model, held_out: HeldOut, sets: Sequence[NamedSet], store: Store) -> Model:
    """A model that has been saved, with the scores of these sets, and saved again."""
    evaluation = score_sets(model.predictor, model.calibration, model.evaluation, *held_out, sets)
    model = dataclasses.replace(model, evaluation=evaluation)
    if sets and store.workdir:
        may_replace = store.stopped_provenance() is None  # It would lose its checkpoints.
        Store(store.workdir, may_replace, store.checkpoint_every).save(model.to_run())
    return model


def _with_new_sets(
    model: Model,
    data: Dataset,
    split: Split,
    held_out: HeldOut,
    sets: Sequence[NamedSet],
    store: Store,
    runtime: Runtime,
) -> Model:
    """A finished run, with those of the sets that it lacks. Its report needs its evidence again."""
    scored = model.evaluation.sets
    if not (new := [s for s in sets if scored.get(s.name, {}).get("digest") != s.digest]):
        return model
    predictor = model.predictor.replace(split=split)  # A saved split has only its rows.
    evaluation = _evaluation(predictor, model.calibration, data, held_out, all_terms=True)
    model = dataclasses.replace(model, evaluation=dataclasses.replace(evaluation, sets=scored))
    listeners = runtime.listeners if is_first_host() else []
    with _listening(listeners, new_run_id(), model.provenance, store.workdir) as succeed:
        succeed(model := _with_sets(model, held_out, new, store))
    return model


@contextlib.contextmanager
def _listening(
    listeners: Sequence[Listener], run_id: str, provenance: Provenance, workdir: str | None
) -> Iterator[Callable[[Model], None]]:
    """Start the listeners, and finish them with any model that is passed to the callback."""
    result: list[Model | None] = [None]
    with contextlib.ExitStack() as stack:
        for listener in listeners:
            listener.start(run_id, provenance, workdir)
            stack.callback(lambda finish: finish(result[-1]), listener.finish)
        yield result.append

"""`fit`: from the data as the user has them to a model with its verdict."""

import contextlib
import dataclasses
import json
import os
import uuid
from typing import Any

import jax
import numpy as np
from flax import nnx

from uqflax.data.dataset import Dataset
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.data.splits import Splits
from uqflax.engine.checkpoints import Checkpoints
from uqflax.engine.devices import greatest, is_first_host, write_once
from uqflax.engine.layout import Hardware
from uqflax.engine.listeners import Listener, LocalLog
from uqflax.engine.runtime import Runtime
from uqflax.engine.training import Training
from uqflax.errors import FitError, warn
from uqflax.files import Place, is_local
from uqflax.model.assessment import with_convergence
from uqflax.model.batches import Plan, fit_many, plan_for
from uqflax.model.claim import claim
from uqflax.model.config import Config, Scaling
from uqflax.model.migration import (
    began_in_format_1,
    format_1_config,
    format_1_data,
    format_1_origin,
)
from uqflax.model.model import Model
from uqflax.model.storage import from_run, own_choices, to_run
from uqflax.model.workdir import PROGRESS, TABLE, Workdir, digest_of, locked, read
from uqflax.options import Options, option


class Saving(Options):
    workdir: str = option(
        "", "The directory for checkpoints, the model and its report; or gs://..."
    )
    overwrite: bool = option(False, "Replace another run that the directory holds.")
    checkpoint_every: float = option(60.0, "Seconds between checkpoints.", at_least=0)

    def locked(self) -> contextlib.AbstractContextManager[Workdir | None]:
        return locked(self.workdir) if self.workdir else contextlib.nullcontext()


def fit(
    x: Any,
    y: Any = None,
    *,
    method: Any = Config.method,
    network: Any = None,
    likelihood: Any = None,
    training: Training | None = None,
    splits: Splits | None = None,
    scaling: Scaling | None = None,
    recalibration: str = Config.recalibration,
    sets: str = Config.sets,
    seed: int = Config.seed,
    task: str | None = None,
    errors: Any = None,
    test: Any = None,
    start: Any = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    workdir: Place | None = None,
    overwrite: bool = False,
    checkpoint_every: float = Saving.checkpoint_every,
    hardware: Hardware | None = None,
    log: Listener | None = None,
    progress: bool = True,
) -> Model:
    """Fit and calibrate a model, and judge it on rows that none of this has touched.

    Args:
        x: An array (rows, features), a data frame, the path of a table, or an array of images
            (rows, height, width, channels) or sequences (rows, steps, features).
        y: Targets (rows,) or (rows, targets), labels (rows,), or names of columns of `x`.
        method, network, likelihood: Each an object such as `Ensemble(members=20)`, or its name.
            A network may be any factory `(inputs, outputs, rngs) -> nnx.Module`.
        recalibration: "temperature", "cdf" for a map of the CDF on top of that, or "none".
        sets: "per_class" covers each class that has enough rows, and "marginal" all rows together.
        task: "classification" takes integer targets as classes.
        errors: Known measurement sds, shaped like `y`, or names of columns of `x`.
        test: A table, `(x, y)` or `(x, y, errors)` to score on, in place of a test split.
        start: An NNX module, or a list of them, whose weights the members start from in turn.
        workdir: Where to keep checkpoints, a log and the result. The same call then resumes a fit
            that was stopped, or loads one that has finished. `overwrite` replaces another run.
        log: A listener, such as `WandB("my-project")`.
        progress: Whether to show a progress bar in a terminal or notebook.
    """
    groups = {"training": training, "splits": splits, "scaling": scaling}
    given: dict[str, Any] = {name: group for name, group in groups.items() if group is not None}
    config = Config(
        method=method,
        network=network,
        likelihood=likelihood,
        recalibration=recalibration,
        sets=sets,
        seed=seed,
        **given,
    )
    data = Dataset.of(x, y, task, errors, columns, reading, config.splits.groups)
    if test is not None:
        parts = test if isinstance(test, tuple) else (test,)
        test = Dataset.following(data.schema, data.reading, *parts)
    saving = Saving(
        workdir=os.fspath(workdir or ""), overwrite=overwrite, checkpoint_every=checkpoint_every
    )
    runtime = Runtime(hardware or Hardware(), [log] if log else [])
    with saving.locked() as directory:
        model = fit_dataset(data, config, test, start, progress, saving, runtime, directory)
    warn(model.notes)
    return model


def fit_dataset(
    data: Dataset,
    config: Config,
    test: Dataset | None,
    start: Any,
    progress: bool,
    saving: Saving,
    runtime: Runtime,
    directory: Workdir | None,
    table: str | None = None,
) -> Model:
    """`fit`, for data that have been read and a directory that is locked.

    `table` is that of a sweep, to be saved with its winner. A model that is loaded has text for
    its `page`.
    """
    data, test, plan, origin = _identified(data, config, test, start, directory, saving.overwrite)
    listeners, run_id, model = list(runtime.listeners), uuid.uuid4().hex[:12], None
    with contextlib.ExitStack() as stack:
        if directory:
            resolved = plan.resolved(data)
            if not (hold := claim(directory, origin, resolved, data.schema, saving.overwrite)):
                return _finished(directory, resolved, table)
            runtime.checkpoints = checkpoints = Checkpoints(
                directory.path / PROGRESS, saving.checkpoint_every, hold.is_resumed, hold.begin
            )
            stack.push(lambda _, error, __: hold.give_up() if isinstance(error, FitError) else None)
            stack.callback(checkpoints.close)
            local = LocalLog(directory.path / hold.log, appends=is_local(directory.path))
            listeners, run_id = [local, *listeners], hold.record["id"]
        runtime.listeners = listeners if is_first_host() else []
        for listener in runtime.listeners:
            listener.start(run_id, origin, saving.workdir or None)
            stack.callback(lambda each=listener: each.finish(model))  # type: ignore[misc]
        (fitted,) = fit_many(data, [plan._replace(start=start)], progress, runtime)
        if isinstance(fitted, FitError):
            raise fitted
        fitted = with_convergence(dataclasses.replace(fitted, origin=origin), data)
        fitted = fitted if test is None else fitted.tested(test)
        if directory and hold:
            hold.begin()  # in case the method never ran the loop
            checkpoints.close()
            write_once(local.flush)
            hold.finish(to_run(fitted, fitted.report_html()), table, saving.overwrite)
        model = fitted
    return model


def _finished(directory: Workdir, config: Config, table: str | None) -> Model:
    place = directory.place
    model = Model(
        **from_run(read(place), str(place), False, config.training, **own_choices(config))
    )
    file = directory.path / TABLE
    if table is not None and greatest(not file.exists() or file.read_bytes() != table.encode()):
        write_once(lambda: directory.save({TABLE: table}))  # A larger sweep has the same winner.
    return model


def _identified(
    data: Dataset,
    config: Config,
    test: Dataset | None,
    start: Any,
    directory: Workdir | None,
    overwrite: bool,
) -> tuple[Dataset, Dataset | None, Plan, dict[str, Any]]:
    """What to fit, and its origin. Repeated on a run of format 1, a call means what it did then."""
    stopped = directory.resumable_origin() if directory else None
    is_kept = directory and directory.holds_run() and not overwrite
    finished = directory.description().get("origin") if directory and is_kept else None
    if old := [saved for saved in (finished, stopped) if saved and began_in_format_1(saved)]:
        old_data, old_test = format_1_data(data, test, old[-1])
        plan = plan_for(old_data, format_1_config(config), test is not None)
        origin = format_1_origin(origin_of(old_data, plan.config, old_test, start, plan))
        # If it is refused anyway, the message should name what the user has changed.
        if origin in old or not (overwrite or stopped not in (None, *old)):
            return old_data, old_test, plan, origin
    plan = plan_for(data, config, test is not None)
    return data, test, plan, origin_of(data, config, test, start, plan)


def origin_of(
    data: Dataset, config: Config, test: Dataset | None, start: Any, plan: Plan | None = None
) -> dict[str, Any]:
    """All that decides a run's results, in the form that JSON gives back."""
    origin = {
        "data": data.fingerprint,
        "test data": test and test.fingerprint,
        "start": start and _digest(start),
        "columns": {k: v for k, v in data.schema.to_json().items() if k != "left_out"},
    }
    plan = plan or plan_for(data, config, test is not None)
    for name, value in plan.resolved(data).to_json().items():
        origin |= value if isinstance(value, dict) else {name: value}
    return json.loads(json.dumps(origin))


def _digest(modules: Any) -> str:
    each = [modules] if isinstance(modules, nnx.Module) else modules
    weights = jax.tree.leaves([nnx.state(module, nnx.Not(nnx.RngState)) for module in each])
    return digest_of(np.asarray(_plain(array)).tobytes() for array in weights)


def _plain(array: Any) -> Any:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )
    return jax.random.key_data(array) if is_key else array

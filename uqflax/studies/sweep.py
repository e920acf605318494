"""A search over settings. Each is a cell, and cells that differ only in floats share a program.

Cells see the training rows alone: most to train on, and the rest to be scored on. So the winner's
calibration and test rows have had no part in choosing it.
"""

import dataclasses
import functools
import math
import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.formulas import escaped
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.diagnostics.elpd import compare
from uqflax.engine.layout import Hardware
from uqflax.engine.listeners import Listener
from uqflax.engine.runtime import Runtime
from uqflax.errors import FitError, InputError, UqflaxWarning, warn
from uqflax.files import Place, resolve
from uqflax.model import Config, Model
from uqflax.model.batches import Plan, fit_many, plan_for
from uqflax.model.fitting import Saving, fit_dataset, origin_of
from uqflax.model.migration import format_1_config, format_1_data
from uqflax.model.preparation import recipe_for
from uqflax.model.probes import first_outputs
from uqflax.model.workdir import Workdir
from uqflax.scores import by_unit
from uqflax.studies import cell_store
from uqflax.studies.cell_logs import Recorder, for_log, in_group
from uqflax.studies.cell_store import CellStore, Result
from uqflax.studies.search import Search, Setting, configured


class Cell(NamedTuple):
    setting: Setting
    config: Config  # as `fit` would be given it
    origin: dict[str, Any]  # of that fit
    plan: Plan  # whose calibration rows are the validation rows


@dataclasses.dataclass(frozen=True, eq=False)
class Swept:
    """What `sweep` gives."""

    model: Model  # the winner, fitted again to all the training rows
    best: Setting
    table: pd.DataFrame  # a row for each setting, with the lowest validation NLL first
    validation_rows: np.ndarray
    reused: int  # cells that the work directory already held


def sweep(
    x: Any,
    y: Any = None,
    *,
    search: dict[str, Any],
    trials: int | None = None,
    selection_fraction: float = Search.selection_fraction,
    cells_at_once: int = Search.cells_at_once,
    task: str | None = None,
    errors: Any = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    workdir: Place | None = None,
    overwrite: bool = False,
    hardware: Hardware | None = None,
    log: Listener | None = None,
    progress: bool = True,
    **options: Any,
) -> Swept:
    """Choose a setting by its validation NLL, and fit it as `fit` would.

    Args:
        search: For each option, by the name of its flag, a list of values or a range such as
            `{"min": 1e-3, "max": 0.1, "log": True}`.
        trials: How many settings to draw at random. Default: the whole grid.
        selection_fraction, cells_at_once: See `Search`.
        workdir: Where to keep the finished cells, the table and the winner.
        log: A listener, which hears of each cell as a fit, and then of the winner.
        x, y, task, errors, columns, reading, overwrite, hardware, progress, options: As for `fit`.
    """
    config = Config(**options)
    data = Dataset.of(x, y, task, errors, columns, reading, config.splits.groups)
    how = Search(
        search=search,
        trials=trials,
        selection_fraction=selection_fraction,
        cells_at_once=cells_at_once,
    )
    configure = functools.partial(configured, config, data)
    saving = Saving(workdir=os.fspath(workdir or ""), overwrite=overwrite)
    runtime = Runtime(hardware or Hardware(), [log] if log else [])
    with saving.locked() as directory:
        result = sweep_dataset(data, how, configure, None, progress, saving, runtime, directory)
    warn(result.model.notes)
    return result


def sweep_dataset(
    data: Dataset,
    search: Search,
    configure: Callable[[Setting], Config],
    test: Dataset | None,
    progress: bool,
    saving: Saving,
    runtime: Runtime,
    directory: Workdir | None = None,
) -> Swept:
    """`sweep`, for data that have been read and a directory that is locked."""
    store = CellStore(directory, saving.overwrite)
    data, test, cells = _cells_for(store, data, search, configure, test)
    configs = {key: cell.plan.resolved(data) for key, cell in cells.items()}
    results, earlier = store.restore(configs, data.schema, search.selection_fraction)
    reused = len(results)
    group = resolve(saving.workdir).name if saving.workdir else f"sweep-{uuid.uuid4().hex[:8]}"

    def listeners(name: str) -> list[Listener]:
        return [in_group(each, group, name) for each in runtime.listeners]

    waiting = {key: cell for key, cell in cells.items() if key not in results}
    for keys, size in _batches(data, waiting, search.cells_at_once):
        plans, recorder = [cells[key].plan for key in keys], Recorder()
        plans += plans[-1:] * (size - len(plans))  # A shorter batch would compile again.
        try:
            heard = Runtime(runtime.hardware, [recorder] if runtime.listeners else [])
            fitted = fit_many(data, plans, progress, heard)[: len(keys)]
        except (InputError, jax.errors.JaxRuntimeError) as error:  # Not kept: it may not recur.
            results |= {key: {"failure": str(error)} for key in keys}
            continue
        results |= {key: _result(data, model) for key, model in zip(keys, fitted, strict=True)}
        if directory:
            outputs = first_outputs(configs[keys[0]], data.schema)  # They share one network.
            store.keep(
                {k: results[k] | {"origin": cells[k].origin, "outputs": outputs} for k in keys}
            )
        for task, (key, model) in enumerate(zip(keys, fitted, strict=True)):
            for listener in listeners(in_words(cells[key].setting)):
                listener.start(uuid.uuid4().hex[:12], cells[key].origin, saving.workdir or None)
                recorder.replay(task, listener)
                listener.finish(for_log(model, results[key].get("log_prob")))

    try:
        table = _table(cells, results)
        winner = table.cell[0]
        saving = saving.replace(overwrite=saving.overwrite or bool(earlier - {winner}))
        runtime = Runtime(runtime.hardware, listeners("winner"))
        text, best = escaped(table).to_csv(index=False), cells[winner]
        try:
            model = fit_dataset(
                data, best.config, test, None, progress, saving, runtime, directory, text
            )
        except FitError as error:
            words = in_words(best.setting)
            raise FitError(f"{words} won, but failed on all the training rows. {error}") from error
    except FitError:  # The user may now mend a network, so the next --overwrite must start afresh.
        store.end_replacing()
        raise
    return Swept(model, best.setting, table, best.plan.rows.calibration, reused)


def _cells_for(
    store: CellStore,
    data: Dataset,
    search: Search,
    configure: Callable[[Setting], Config],
    test: Dataset | None,
) -> tuple[Dataset, Dataset | None, dict[str, Cell]]:
    """Repeated or extended on cells of format 1, a sweep means what it did then."""
    if old := store.format_1_origins():
        old_data, old_test = format_1_data(data, test, next(iter(old.values())))
        cells = _cells(old_data, search, lambda each: format_1_config(configure(each)), old_test)
        if old.keys() & cells.keys():
            return old_data, old_test, cells
    return data, test, _cells(data, search, configure, test)


def in_words(setting: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def _cells(
    data: Dataset, search: Search, configure: Callable[[Setting], Config], test: Dataset | None
) -> dict[str, Cell]:
    """By a key that holds all that decides a cell's result. Equal settings make one cell."""
    first = configure(search.settings(0)[0])  # All have its seed and its splits.
    if first.splits.folds:
        raise InputError("Cross-fitting would calibrate on the rows that choose. Leave out folds.")
    splits = first.splits.replace(folds=0, **{} if test is None else {"test_fraction": 0.0})
    outer = plan_for(data, first.replace(splits=splits), test is not None)
    inner = splits.replace(test_fraction=0.0, calibration_fraction=search.selection_fraction)
    rows = inner.divide(outer.rows.train, first.seed, outer.dependence)
    if len(rows.calibration) < 2:
        raise InputError("Too few rows would score the settings. Raise selection_fraction.")
    cells: dict[str, Cell] = {}
    for setting in search.settings(first.seed):
        config = configure(setting).replace(splits=splits)
        origin = origin_of(data, config, test, None, outer._replace(config=config))
        cell = Cell(setting, config, origin, Plan(config, rows, dependence=outer.dependence))
        twin = cells.setdefault(cell_store.key_of(origin, search.selection_fraction), cell)
        if twin is not cell and twin.plan.resolved(data) != cell.plan.resolved(data):
            raise InputError("Two functions in the search have one name. Give each its own.")
    return cells


def _batches(data: Dataset, cells: dict[str, Cell], most: int) -> Iterator[tuple[list[str], int]]:
    """The keys of cells that share a program, and the size of that program's batches."""
    programs: dict[Any, list[str]] = {}
    for key, cell in cells.items():
        recipe = recipe_for(cell.plan.resolved(data), data.schema)
        programs.setdefault(jax.tree.structure(recipe), []).append(key)
    for keys in programs.values():
        size = math.ceil(len(keys) / math.ceil(len(keys) / most))
        yield from ((keys[start : start + size], size) for start in range(0, len(keys), size))


def _result(data: Dataset, model: Model | FitError) -> Result:
    if isinstance(model, FitError):
        return {"failure": str(model)}
    rows = model.rows.calibration
    p = model.predict_rows(data, rows)
    if not np.isfinite(log_prob := p.joint_log_prob(data.truth(rows))).all():
        return {"failure": "It gave a validation row a log density that is not finite."}
    return {"log_prob": log_prob.tolist()}


def _table(cells: dict[str, Cell], results: dict[str, Result]) -> pd.DataFrame:
    failed = {key: results[key]["failure"] for key in cells if "failure" in results[key]}
    if len(failed) == len(cells):
        raise FitError(f"Every setting failed. The first: {next(iter(failed.values()))}")
    rows, plan = [], next(iter(cells.values())).plan
    clusters = plan.dependence.clusters(plan.rows.calibration)
    count, worked = clusters.max() + 1, (key for key in cells if key not in failed)
    points = {key: by_unit(np.array(results[key]["log_prob"]), clusters) for key in worked}
    for key, each in compare(points).items():
        scores = {"validation_nll": -each.elpd, "validation_nll_se": each.se}
        scores |= {"gap": abs(each.difference), "gap_se": each.difference_se}
        rows.append(cells[key].setting | {n: v / count for n, v in scores.items()} | {"cell": key})
    for key, why in failed.items():
        warnings.warn(f"{in_words(cells[key].setting)} failed. {why}", UqflaxWarning, stacklevel=4)
        rows.append(cells[key].setting | {"cell": key, "failure": why})
    return pd.DataFrame(rows)

"""A search over settings. Each is a cell, and cells that differ only in floats share a program.

Cells see the training rows alone: most to train on, and the rest to be scored on. So the winner's
calibration and test rows have had no part in choosing it.
"""

import dataclasses
import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.splits import Split
from uqflax.diagnostics.elpd import compare
from uqflax.engine.callbacks import Listener
from uqflax.engine.hosts import survivable_errors
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import Hardware
from uqflax.errors import FitError, InputError, warn
from uqflax.files import StrPath
from uqflax.model import migration
from uqflax.model.config import Config
from uqflax.model.fit import fit_batch, fit_dataset, identity_of
from uqflax.model.model import Model
from uqflax.model.provenance import Provenance, provenance_of
from uqflax.model.store import Result, Saving, Store
from uqflax.scores import by_unit
from uqflax.studies.kfold import read_for_all
from uqflax.studies.logs import LoggedRun, StudyLog
from uqflax.studies.search import Search, Setting, configured, in_words
from uqflax.tables.notation import escaped
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns


class Cell(NamedTuple):
    setting: Setting
    config: Config  # as `fit` would be given it
    provenance: Provenance  # of that fit
    resolved: Config  # for the cell's own, fewer training rows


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
    workdir: StrPath | None = None,
    overwrite: bool = False,
    checkpoint_every: float = Saving.checkpoint_every,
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
        workdir: Where to keep checkpoints, the finished cells, the table and the winner.
        log: A listener, which hears of each cell as a fit, and then of the winner.
        x, y, task, errors, columns, reading, overwrite, checkpoint_every, hardware, progress,
            options: As for `fit`.
    """
    config = Config(**options)
    how = Search(
        search=search,
        trials=trials,
        selection_fraction=selection_fraction,
        cells_at_once=cells_at_once,
    )
    networks = (how.search or {}).get("network", [config.network])
    data = read_for_all(
        config, networks, x, y, task=task, errors=errors, columns=columns, reading=reading
    )
    configure = functools.partial(configured, config, data)
    saving = Saving(
        workdir=os.fspath(workdir or ""), overwrite=overwrite, checkpoint_every=checkpoint_every
    )
    runtime = Runtime(hardware or Hardware(), [log] if log else [], progress=progress)
    with saving.open() as store:
        result = sweep_dataset(how, configure, data, None, store, runtime)
    warn(result.model.notes)
    return result


def sweep_dataset(
    search: Search,
    configure: Callable[[Setting], Config],
    data: Dataset,
    test: Dataset | None,
    store: Store,
    runtime: Runtime,
) -> Swept:
    """`sweep`, for data that have been read and a store that is open."""
    data, test, split, cells = _cells_as_begun(search, configure, data, test, store)
    identities = {k: identity_of(c.provenance, c.resolved, data.schema) for k, c in cells.items()}
    log = StudyLog(runtime.listeners, store.workdir, "sweep")
    with store.study(identities, functools.partial(_key, search)) as results, log:
        reused = len(results)
        waiting = {key: cell for key, cell in cells.items() if key not in results}
        for batch in _batches(data, waiting, search.cells_at_once, store.stopped_batches()):
            runs = {k: LoggedRun(in_words(cells[k].setting), cells[k].provenance) for k in batch}
            fits = [(cells[key].resolved, split) for key in batch]
            with store.batch(batch, identities[batch[0]]) as checkpoints:
                watched = log.watching(runtime, list(runs.values()))
                try:
                    fitted = fit_batch(
                        data, fits, dataclasses.replace(watched, checkpoints=checkpoints)
                    )
                except survivable_errors() as error:  # Not kept: it may not recur.
                    if checkpoints and checkpoints.is_resumed:  # or its steps so far would be lost
                        raise
                    results |= {key: {"failure": str(error)} for key in batch}
                    continue
                models = dict(zip(runs, fitted, strict=False))
                store.keep(new := {key: _result(data, model) for key, model in models.items()})
            results |= new
            for key, run in runs.items():
                log.end(run, _for_log(models[key], results[key]))

        table = _table(cells, results, split)
        best = cells[table.cell[0]]
        store.set_winner(table.cell[0], escaped(table).to_csv(index=False))
        runtime = dataclasses.replace(runtime, listeners=log.named("winner") or runtime.listeners)
        try:
            model = fit_dataset(best.config, data, test, store, runtime)
        except FitError as error:
            words = in_words(best.setting)
            raise FitError(f"{words} won, but failed on all the training rows. {error}") from error
    return Swept(model, best.setting, table, split.calibration, reused)


def _cells_as_begun(
    search: Search,
    configure: Callable[[Setting], Config],
    data: Dataset,
    test: Dataset | None,
    store: Store,
) -> tuple[Dataset, Dataset | None, Split, dict[str, Cell]]:
    """Repeated or extended on cells of an earlier format, a sweep means what it did then."""
    saved = store.cell_provenances()
    if old := {key: each for key, each in saved.items() if migration.meant_otherwise(each, data)}:
        first = next(iter(old.values()))
        old_data, old_test = migration.data_as_then(data, test, first)
        split, cells = _cells(
            search,
            lambda each: migration.config_as_then(configure(each), first),
            old_data,
            old_test,
        )
        if old.keys() & cells.keys():
            return old_data, old_test, split, cells
    return data, test, *_cells(search, configure, data, test)


def _cells(
    search: Search, configure: Callable[[Setting], Config], data: Dataset, test: Dataset | None
) -> tuple[Split, dict[str, Cell]]:
    """The cells by key, and their split, whose calibration rows are the validation rows."""
    first = configure(search.settings(0, configure)[0])  # All have its seed and its splits.
    if first.splits.folds:
        raise InputError("Cross-fitting would calibrate on the rows that choose. Leave out folds.")
    outer = first.replace(splits=first.splits.replace(folds=0)).split(data, test is not None)
    inner = outer.options.replace(test_fraction=0.0, calibration_fraction=search.selection_fraction)
    split = inner.divide(outer.train, first.seed, outer.dependence)
    if len(split.calibration) < 2:
        raise InputError("Too few rows would score the settings. Raise selection_fraction.")
    cells: dict[str, Cell] = {}
    for setting in search.settings(first.seed, configure):
        config = configure(setting).replace(splits=outer.options)
        provenance = provenance_of(config.resolve(data, [outer]), data, test, None)
        cell = Cell(setting, config, provenance, config.resolve(data, [split]))
        twin = cells.setdefault(_key(search, provenance), cell)  # Equal settings make one cell.
        if twin is not cell and twin.resolved != cell.resolved:
            raise InputError("Two functions in the search have one name. Give each its own.")
    return split, cells


def _key(search: Search, provenance: Provenance) -> str:
    """A digest of all that decides a cell's result, which is the same in every format."""
    decisive = [migration.format_1_provenance(provenance), search.selection_fraction]
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:16]


def _batches(
    data: Dataset, cells: dict[str, Cell], most: int, stopped: list[list[str]]
) -> Iterator[list[str]]:
    """The keys of cells that share a program, beginning with any `stopped` batches of them.

    A program's last batch repeats its last key, since a shorter one would compile again.
    """
    for batch in stopped:
        if cells.keys() >= set(batch):
            cells = {key: cell for key, cell in cells.items() if key not in batch}
            yield batch
    programs: dict[Any, list[str]] = {}
    for key, cell in cells.items():
        programs.setdefault(cell.resolved.program(data.schema), []).append(key)
    for keys in programs.values():
        size = math.ceil(len(keys) / math.ceil(len(keys) / most))
        padded = keys + keys[-1:] * (-len(keys) % size)
        yield from (padded[start : start + size] for start in range(0, len(keys), size))


def _result(data: Dataset, model: Model | FitError) -> Result:
    if isinstance(model, FitError):
        return {"failure": str(model)}
    rows = model.rows.calibration
    p = model.predict_rows(data, rows)
    if not np.isfinite(log_prob := data.log_prob(p, rows)).all():
        return {"failure": "It gave a validation row a log density that is not finite."}
    return {"log_prob": log_prob.tolist()}


def _table(cells: dict[str, Cell], results: dict[str, Result], split: Split) -> pd.DataFrame:
    failed = {key: results[key]["failure"] for key in cells if "failure" in results[key]}
    if len(failed) == len(cells):
        raise FitError(f"Every setting failed. The first: {next(iter(failed.values()))}")
    rows, clusters = [], split.dependence.clusters(split.calibration)
    count, worked = clusters.max() + 1, (key for key in cells if key not in failed)
    points = {key: by_unit(np.array(results[key]["log_prob"]), clusters) for key in worked}
    for key, each in compare(points).items():
        scores = {"validation_nll": -each.elpd, "validation_nll_se": each.se}
        scores |= {"gap": abs(each.difference), "gap_se": each.difference_se}
        rows.append(cells[key].setting | {n: v / count for n, v in scores.items()} | {"cell": key})
    for key, why in failed.items():
        warn([f"{in_words(cells[key].setting)} failed. {why}"], stacklevel=4)
        rows.append(cells[key].setting | {"cell": key, "failure": why})
    return pd.DataFrame(rows)


def _for_log(model: Model | FitError, result: Result) -> Model | None:
    """With its score, and without the pictures, which take longer to draw than a cell to fit."""
    if isinstance(model, FitError) or "failure" in result:
        return None
    scores = model.evaluation.scores | {"validation_nll": -float(np.mean(result["log_prob"]))}
    evaluation = dataclasses.replace(model.evaluation, scores=scores, saved_report="")
    return dataclasses.replace(model, evaluation=evaluation)

"""The store of a fit or a study: what its work directory lets it reuse, resume or replace.

A run's provenance is a JSON dict of all that decides its results, saved under the key "origin".
Equal provenance means the same run. A different run is replaced only with `overwrite`.
"""

import contextlib
import functools
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, Self

from uqflax.engine.callbacks import Listener, LocalLog
from uqflax.engine.checkpoints import Checkpoints
from uqflax.engine.hosts import any_host, barrier, write_once
from uqflax.engine.mesh import Hardware
from uqflax.errors import FitError, InputError
from uqflax.files import CELL, Content, StrPath, is_local, write
from uqflax.model.migration import ADDED, began_in_format_1
from uqflax.model.provenance import Provenance
from uqflax.model.run_files import (
    CELLS,
    CONFIG,
    FIT_ENTRIES,
    LOG,
    NEXT_LOG,
    PROGRESS,
    REPLACING,
    TABLE,
    UNFINISHED,
    Run,
    RunDirectory,
    digest_of,
    read_run,
    write_run,
)
from uqflax.options import Options, option

Result = dict[str, Any]  # the JSON values that a study keeps of one cell

TOO_LONG_TO_QUOTE = ("data", "test data", "columns", "start")  # parts of a provenance
OTHER_OUTPUTS = "its network has the same name, but gave other outputs"
ADVICE = "Choose another --workdir, or pass --overwrite."
BATCHES, BATCH = "batches", "batch.json"  # A study's unfinished batches, and the record in each.


class Saving(Options):
    workdir: str = option(
        "", "The directory for checkpoints, the model and its report; or gs://..."
    )
    overwrite: bool = option(False, "Replace another run that the directory holds.")
    checkpoint_every: float = option(60.0, "Seconds between checkpoints.", at_least=0)

    def open(self) -> contextlib.AbstractContextManager["Store"]:
        """The locked store. Without a `workdir`, it holds nothing and keeps nothing."""
        if not self.workdir:
            return contextlib.nullcontext(NoStore())
        return Store.open(self.workdir, self.overwrite, self.checkpoint_every)


class Identity(NamedTuple):
    """What tells one fit from another.

    A provenance names the user's own network but cannot hold its code, so a few outputs of the
    untrained network are saved and compared too. They cost a compilation, hence the callables.
    """

    provenance: Provenance
    first_outputs: Callable[[], list[float] | None]
    starts_as_before: Callable[[list[float] | None], bool]  # given the saved outputs


class Progress(NamedTuple):
    """What a fit gets from its store while it trains."""

    run_id: str  # A resumed fit has the one that it began with.
    checkpoints: Checkpoints | None
    listeners: list[Listener]
    save: Callable[[Callable[[], Run]], None]  # It makes the run only if it will be kept.


class Store:
    """A locked work directory. All hosts call each method together.

    A fit asks whether it `holds` the run already, and otherwise works inside `training`. A study
    trains each `batch` with checkpoints. A sweep does so inside `study`: it `keep`s a result for
    each cell, then fits the one of `set_winner`.
    """

    def __init__(self, path: StrPath, overwrite: bool, checkpoint_every: float):
        self.workdir: str | None = os.fspath(path)
        self.overwrite, self.checkpoint_every = overwrite, checkpoint_every
        self._directory = RunDirectory(path)
        self._cells: Mapping[str, Identity] = {}
        self._has_stale_cells = False  # They go when the first new one is kept.
        self._earlier_winners: set[str] = set()
        self._table: str | None = None
        self._resumes_batches = True

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, path: StrPath, overwrite: bool, checkpoint_every: float = Saving.checkpoint_every
    ) -> Iterator[Self]:
        """Lock the directory. Among several hosts, the first holds the lock."""
        store = cls(path, overwrite, checkpoint_every)
        store._check_directory()  # One that is refused gets no lock file.
        with contextlib.ExitStack() as stack:
            write_once(lambda: stack.enter_context(store._directory.locked()))
            yield store

    def _check_directory(self) -> None:
        self._directory.holds_run()

    # Finished runs

    def finished_provenance(self) -> Provenance | None:
        """That of the finished run, unless there is none or it is to be overwritten."""
        if self.overwrite or not self._directory.holds_run():
            return None
        return self._directory.description().get("origin", {})

    def holds(self, provenance: Provenance) -> bool:
        """Whether this very run has finished here, so that `read` can stand in for training."""
        is_finished = self.finished_provenance() == provenance
        was_repeated = self._directory.unfinished().get("origin") == provenance
        barrier()  # Every host has looked before anything changes.
        if is_finished and was_repeated:
            write_once(lambda: self._directory.remove(*FIT_ENTRIES))
        return is_finished

    def read(self, hardware: Hardware | None = None) -> Run:
        return read_run(self._directory.name, hardware)

    def check_room(self) -> None:
        """Refuse to `save` over another run, finished or not, unless asked to overwrite."""
        if (self._directory.holds_run() or self.stopped_provenance()) and not self.overwrite:
            raise InputError(
                f"{self.workdir} already holds a run. Choose another, or pass --overwrite."
            )

    def save(self, run: Run) -> None:
        """Save a model outside a fit. The log and the study here stay only if they trained it."""
        self.check_room()
        earlier = self._directory.read_json(CONFIG).get("origin")
        is_same = earlier and _same_training(earlier, run.description["origin"])
        others = LOG, TABLE, REPLACING, *self._directory.names_like(CELL)
        write_run(self._directory, run, {}, () if is_same else others)

    # Fits

    def stopped_provenance(self) -> Provenance | None:
        """That of the unfinished fit whose checkpoints are here, if there is one."""
        has_checkpoints = (self._directory.path / PROGRESS).exists()
        return self._directory.unfinished().get("origin") if has_checkpoints else None

    @contextlib.contextmanager
    def training(self, identity: Identity) -> Iterator[Progress]:
        """Resume this fit or begin it, with checkpoints and a log.

        Nothing changes until the first block of steps runs, so a fit that is refused before then
        leaves the directory as it was. An earlier finished run stays until `Progress.save`.
        """
        directory, has_begun = self._directory, False
        record, log_name = directory.unfinished(), NEXT_LOG if directory.holds_run() else LOG
        is_resumed = self._check_fit(identity, record)
        if not is_resumed:
            outputs = identity.first_outputs()
            record = {"id": new_run_id(), "origin": identity.provenance, "outputs": outputs}
        elif "outputs" not in record:  # Format 1 began it, and that always wrote to LOG.
            log_name = LOG

        def begin() -> None:
            nonlocal has_begun
            if not has_begun:
                write_once(lambda: self._record_fit(record, log_name, is_resumed))
                has_begun = True

        def save(make_run: Callable[[], Run]) -> None:
            begin()  # in case the method never ran the loop
            checkpoints.close()
            write_once(log.flush)
            self._finish_fit(make_run(), log_name)

        checkpoints = Checkpoints(
            directory.path / PROGRESS, self.checkpoint_every, is_resumed, begin
        )
        log = LocalLog(directory.path / log_name, appends=is_local(directory.path))
        try:
            with contextlib.closing(checkpoints):
                yield Progress(record["id"], checkpoints, [log], save)
        except FitError:
            if has_begun:  # Resuming from these checkpoints would only fail again.
                write_once(lambda: directory.remove(PROGRESS))
            raise

    def _check_fit(self, identity: Identity, record: dict[str, Any]) -> bool:
        """Whether it resumes the unfinished fit of `record`. Refuses to replace another unasked."""
        finished = self.finished_provenance()
        stopped = None if self.overwrite else self.stopped_provenance()
        barrier()  # Every host has looked before anything changes.
        if record.get("origin") == identity.provenance:
            if identity.starts_as_before(record.get("outputs")):
                return True
            if stopped is not None:
                raise self._different("unfinished run", OTHER_OUTPUTS)
        if finished is not None:
            raise self._different("run", changes_between(finished, identity.provenance))
        if stopped is not None:
            raise self._different("unfinished run", changes_between(stopped, identity.provenance))
        return False

    def _record_fit(self, record: dict[str, Any], log_name: str, is_resumed: bool) -> None:
        directory = self._directory
        if not is_resumed:
            directory.remove(*FIT_ENTRIES, log_name)
        directory.record(UNFINISHED, PROGRESS, log_name)
        if not is_resumed:
            write(directory.path / UNFINISHED, json.dumps(record))

    def _finish_fit(self, run: Run, log_name: str) -> None:
        directory, removed = self._directory, [TABLE, REPLACING]
        files: dict[str, Content] = {}
        if self._table is not None:
            files[TABLE] = self._table
        elif self.overwrite or directory.holds_run():
            removed += directory.names_like(CELL)
        if log_name != LOG:
            removed.append(LOG)
            if (log := directory.path / log_name).exists():
                files[LOG] = log.read_bytes()
        write_run(directory, run, files, removed)

    # Studies

    def stopped_batches(self) -> list[list[str]]:
        """The keys of each batch that has begun and not ended, in their order."""
        directory, records = self._directory, []
        are_ours = self._resumes_batches and BATCHES in directory.pointer().entries
        if are_ours and (directory.path / BATCHES).exists():
            names = sorted(folder.name for folder in (directory.path / BATCHES).iterdir())
            records = [directory.read_json(f"{BATCHES}/{name}/{BATCH}") for name in names]
        barrier()  # Every host has looked before anything changes.
        return [record["keys"] for record in records if "keys" in record]

    @contextlib.contextmanager
    def batch(
        self, keys: Sequence[str], first: Identity, begin: Callable[[], None] = lambda: None
    ) -> Iterator[Checkpoints | None]:
        """Checkpoints for fits that share a program. Keep their results before this block ends.

        Each key stands for all that decides one fit, and only the same keys in the same order
        resume a batch. `first` is any of the fits. `begin` is called as the first block runs.
        """
        directory = self._directory
        name = f"{BATCHES}/{digest_of([json.dumps(list(keys)).encode()])[:16]}"
        directory.check_unused([BATCHES])
        saved = directory.read_json(f"{name}/{BATCH}") if self._resumes_batches else {}
        barrier()
        is_resumed = bool(saved) and first.starts_as_before(saved["outputs"])
        if saved and not is_resumed and not self.overwrite:
            raise self._different("unfinished study", OTHER_OUTPUTS)
        record = saved if is_resumed else {"keys": list(keys), "outputs": first.first_outputs()}

        def discard() -> None:
            if (directory.path / name).exists():
                (directory.path / name / BATCH).unlink(missing_ok=True)  # so it is never half there
                (directory.path / name).rmtree(missing_ok=True)

        def start_afresh() -> None:
            discard()
            directory.record(BATCHES)
            write(directory.path / name / BATCH, json.dumps(record))

        def finish() -> None:
            discard()
            if not (folder := directory.path / BATCHES).exists() or not any(folder.iterdir()):
                directory.remove(BATCHES)

        @functools.cache
        def begin_once() -> None:
            begin()
            if not is_resumed:
                write_once(start_afresh)

        every = self.checkpoint_every
        with contextlib.closing(
            Checkpoints(directory.path / name, every, is_resumed, begin_once)
        ) as checkpoints:
            yield checkpoints
        write_once(finish)

    def cell_provenances(self) -> dict[str, Provenance]:
        """Those of the finished cells that a study may reuse, by key."""
        return {key: cell["origin"] for key, cell in self._saved_cells().items()}

    @contextlib.contextmanager
    def study(
        self, cells: Mapping[str, Identity], key_of: Callable[[Provenance], str]
    ) -> Iterator[dict[str, Result]]:
        """Yield the results of those `cells` that have finished. Each key is 16 hex digits.

        A run that is here must be the winner of some of these cells, which `key_of` shows.
        """
        directory, saved = self._directory, self._saved_cells()
        results = {key: saved[key] for key in cells if key in saved}
        is_same = all(cells[key].starts_as_before(saved[key].get("outputs")) for key in results)
        if self.overwrite:
            self._has_stale_cells = not is_same or REPLACING not in directory.pointer().entries
        elif not is_same:
            raise self._different("sweep", OTHER_OUTPUTS)
        else:
            runs = self.finished_provenance(), self.stopped_provenance()
            self._earlier_winners = {key_of(run) for run in runs if run is not None}
            is_users = TABLE not in directory.pointer().entries and directory.find(TABLE).exists()
            if self._earlier_winners - results.keys() or is_users:
                raise InputError(
                    f"{self.workdir} holds results that are no part of this sweep. {ADVICE}"
                )
        self._cells = cells
        try:
            yield results if is_same else {}
        except FitError:  # The user may now mend a network, so the next overwrite starts afresh.
            write_once(lambda: directory.remove(REPLACING))
            raise
        self._update_table()

    def keep(self, results: Mapping[str, Result]) -> None:
        """Save the results of some cells of the study, by key."""
        directory, texts = self._directory, {}
        for key, result in results.items():
            cell = self._cells[key]
            record = result | {"origin": cell.provenance, "outputs": cell.first_outputs()}
            texts[f"{CELLS}/{key}.json"] = json.dumps(record)

        def write_cells() -> None:
            if self._has_stale_cells:
                directory.remove(*directory.names_like(CELL))
                directory.record(REPLACING)
            directory.record(*texts)
            for name, text in texts.items():
                write(directory.path / name, text)

        write_once(write_cells)
        self._has_stale_cells = False

    def set_winner(self, key: str, table: str) -> None:
        """The next fit is this cell's. It replaces an earlier winner, and saves the CSV `table`."""
        self.overwrite |= bool(self._earlier_winners - {key})
        self._table = table

    def _saved_cells(self) -> dict[str, Result]:
        """A key does not cover all the user's code, so overwriting reuses only what it has kept."""
        directory = self._directory
        if self.overwrite and REPLACING not in directory.pointer().entries:
            return {}
        cells = {PurePath(n).stem: directory.read_json(n) for n in directory.names_like(CELL)}
        return {key: cell for key, cell in cells.items() if "origin" in cell}

    def _update_table(self) -> None:
        """A larger study may have the same winner, which was then not saved again."""
        if (table := self._table) is not None:
            file = self._directory.path / TABLE
            if any_host(not file.exists() or file.read_bytes() != table.encode()):
                write_once(lambda: self._directory.save({TABLE: table}))

    def _different(self, what: str, how: str) -> InputError:
        return InputError(f"{self.workdir} holds a different {what}: {how}. {ADVICE}")


class NoStore(Store):
    """For a fit or a study without a work directory."""

    def __init__(self) -> None:
        self.workdir, self.overwrite = None, False

    def finished_provenance(self) -> None:
        return None

    def holds(self, provenance: Provenance) -> bool:
        return False

    def stopped_provenance(self) -> None:
        return None

    @contextlib.contextmanager
    def training(self, identity: Identity) -> Iterator[Progress]:
        yield Progress(new_run_id(), None, [], lambda make_run: None)

    def stopped_batches(self) -> list[list[str]]:
        return []

    @contextlib.contextmanager
    def batch(
        self, keys: Sequence[str], first: Identity, begin: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        yield None

    def cell_provenances(self) -> dict[str, Provenance]:
        return {}

    @contextlib.contextmanager
    def study(
        self, cells: Mapping[str, Identity], key_of: Callable[[Provenance], str]
    ) -> Iterator[dict[str, Result]]:
        yield {}

    def keep(self, results: Mapping[str, Result]) -> None:
        pass

    def set_winner(self, key: str, table: str) -> None:
        pass


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


def _same_training(first: Provenance, second: Provenance) -> bool:
    """Recalibrating a model changes its provenance, but not how it was trained."""
    ignored = {"recalibration": None}
    return first | ignored == second | ignored


def changes_between(saved: Provenance, wanted: Provenance) -> str:
    """The first few differences, in words."""
    saved, wanted = (ADDED | p if began_in_format_1(p) else p for p in (saved, wanted))
    changes = [
        f"its {name} differ"
        if name in TOO_LONG_TO_QUOTE
        else f"its {name} was {saved.get(name)}, not {wanted.get(name)}"
        for name in saved | wanted
        if saved.get(name) != wanted.get(name)
    ]
    return "; ".join(changes[:3])

"""The work directory of a comparison: its models, their scores, and the table made of those.

Each model is an ordinary work directory within it. A study may grow: the table is replaced unasked
only by one that holds all that it showed. docs/workdir.md describes the files.
"""

import contextlib
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from uqflax.engine.callbacks import Block, Listener, LocalLog
from uqflax.engine.hosts import any_host, barrier, is_first_host, write_once
from uqflax.engine.mesh import Hardware
from uqflax.errors import FitError, InputError
from uqflax.files import CHECKPOINT, LOCK, POINTER, is_local, resolve, save_file
from uqflax.model.provenance import Provenance
from uqflax.model.run_files import LOG, Run, RunDirectory, digest_of, read_run
from uqflax.model.store import ADVICE, BATCHES, NoStore, Store, changes_between
from uqflax.report import ComparisonReport

MODELS, SCORES, RECORD = "models", "scores", "study.json"
FIT_FOLDER = r"seed-\d+(-split-\d+)?"


def model_folder(method: str, seed: int, split: int | None) -> str:
    """Where a fit is saved. A name that some file system would not keep apart gains a digest."""
    plain = re.sub(r"[^a-z0-9_=]+", "-", method.lower()).strip("-")[:48]
    name = plain if plain == method else f"{plain}-{digest_of([method.encode()])[:6]}".lstrip("-")
    return f"{MODELS}/{name}/seed-{seed}" + ("" if split is None else f"-split-{split}")


class ComparisonStore(Store):
    """A comparison works inside `comparison`, and ends with `save_table`."""

    _saved: dict[str, str]  # the folders of the models to reuse, with their arrays' checksums
    _stale: list[str]  # those to be overwritten. They go when the first new block of steps runs.
    _record: dict[str, Any]
    _scored_on: Mapping[str, str]
    _is_afresh: bool  # whether the scores, the log and stopped batches go with them

    def _check_directory(self) -> None:
        directory = self._directory
        if (directory.path / CHECKPOINT).exists():
            raise InputError(
                f"{self.workdir} holds a fit, whose report this would replace. Choose another."
            )
        directory.check_unused((MODELS, SCORES, RECORD, LOG))
        is_study = RECORD in directory.pointer().entries
        for file in (directory.path / name for name in ComparisonReport.FILES):
            if file.is_dir():
                raise InputError(f"{file} is a directory. Choose another --workdir.")
            is_ours = is_study and file.name in directory.pointer().entries
            if file.exists() and not (is_ours or self.overwrite):
                raise InputError(f"{file} exists. {ADVICE}")

    @contextlib.contextmanager
    def comparison(
        self, fits: Mapping[str, Provenance], scored_on: Mapping[str, str]
    ) -> Iterator[None]:
        """Refuse to replace other results unasked, and find the models that can be reused.

        Args:
            fits: The provenance of each, by `model_folder`.
            scored_on: A digest of each set of rows that the table will rest on, by its description.
        """
        self._check_directory()
        found = {name: RunDirectory(self._directory.path / name) for name in self._folders()}
        self._record, self._scored_on = self._directory.read_json(RECORD), scored_on
        # A provenance does not cover all the user's code, so overwriting reuses only its own work.
        reuses = not self.overwrite or self._record.get("is_replacing")
        runs = {name: at.description() for name, at in found.items() if reuses and at.holds_run()}
        others = [name for name, run in runs.items() if run["origin"] != fits.get(name)]
        has_table = (self._directory.path / ComparisonReport.FILES[0]).exists()
        barrier()  # Every host has looked before anything changes.

        if others and not self.overwrite:
            name = others[0]
            how = "it is no part of this one"
            how = changes_between(runs[name]["origin"], fits[name]) if name in fits else how
            raise InputError(
                f"{self.workdir} holds a different study. Of its {name}, {how}. To replace that "
                f"method alone, delete {name.rpartition('/')[0]}. Otherwise choose another "
                "--workdir, or pass --overwrite, which trains everything again."
            )
        for what, digest in self._record.get("scored_on", {}).items():
            if has_table and not self.overwrite and scored_on.get(what) != digest:
                raise InputError(
                    f"{self.workdir} holds a table for {what}, which this study "
                    f"{'changes' if what in scored_on else 'leaves out'}. To replace the table and "
                    f"keep the models, delete {ComparisonReport.FILES[0]}. Otherwise choose "
                    "another --workdir, or pass --overwrite, which trains everything again."
                )
        kept = runs.keys() - others
        self._saved = {name: runs[name]["checksums"][CHECKPOINT] for name in kept}
        self._stale = [name for name in found if name not in kept] if self.overwrite else []
        self._has_begun = self._is_afresh = False
        if not reuses:
            self.reuse_nothing()
        try:
            yield
        except FitError:  # The user may now mend a network, so the next overwrite starts afresh.
            if self._has_begun:
                self._save(None, is_replacing=False)
            raise

    def reuse_nothing(self) -> None:
        """Overwrite all that is here, even the work of an overwrite that was stopped."""
        self._stale += self._saved
        self._saved, self._is_afresh, self._resumes_batches = {}, True, False

    def begin(self) -> None:
        """Take the directory, and clear what is to be overwritten. Until then nothing changes."""
        if self._has_begun:
            return
        self._has_begun = True

        def clear() -> None:
            for name in self._stale:
                _remove_run(self._directory.path / name)
            self._directory.remove(*[SCORES, LOG, BATCHES] * self._is_afresh)
            self._directory.record(MODELS, SCORES, LOG)

        write_once(clear)
        self._save(None, is_replacing=self.overwrite)

    def logs(self, folders: Sequence[str]) -> list[Listener]:
        """The local log of a batch, given the folder of each task's fit."""
        return [_BatchLog(self._directory.path / LOG, folders)] if is_first_host() else []

    def checksum(self, folder: str) -> str | None:
        """Of the model that is saved there, if one is and it is to be reused."""
        return self._saved.get(folder)

    def read_model(self, folder: str, hardware: Hardware) -> Run:
        run = read_run(self._directory.path / folder, hardware)
        if self._checksum_in(folder) != self._saved[folder]:
            raise InputError(f"{self.workdir}/{folder} has been replaced since the comparison.")
        return run

    def save_model(self, folder: str, run: Run) -> None:
        self.begin()
        with Store.open(self._directory.path / folder, overwrite=False) as store:
            store.save(run)
        self._saved[folder] = self._checksum_in(folder)

    def has_scores(self, key: str) -> bool:
        """Only the first host looks, since NFS would remember for the others that it was absent."""
        return any_host(is_first_host() and self._scores_file(key).exists())

    def read_scores(self, key: str) -> Any:
        file = self._scores_file(key)
        try:
            arrays = dict(np.load(io.BytesIO(file.read_bytes())))
            return _with_arrays(json.loads(str(arrays["tree"])), arrays)
        except Exception as error:  # A ZIP file and its arrays fail in many ways.
            raise InputError(f"{file} cannot be read. Delete it, to score again.") from error

    def save_scores(self, key: str, scores: Any) -> None:
        """Nested dicts and tuples of arrays and JSON values."""
        self.begin()

        def write() -> None:
            arrays: dict[str, Any] = {}
            tree = json.dumps(_without_arrays(scores, arrays))
            np.savez(content := io.BytesIO(), tree=tree, **arrays)
            save_file(self._scores_file(key), content.getvalue(), overwrite=True)

        write_once(write)

    def save_table(self, report: ComparisonReport) -> None:
        self.begin()
        self._save(report, is_replacing=False, scored_on=dict(self._scored_on))
        if self.overwrite:  # Another study's stopped batches are replaced with the rest of it.
            write_once(lambda: self._directory.remove(BATCHES))

    def _save(self, report: ComparisonReport | None, **changes: Any) -> None:
        self._record |= changes

        def write() -> None:
            files = report.files() if report else {}
            self._directory.save({RECORD: json.dumps(self._record, indent=2) + "\n", **files})

        write_once(write)

    def _folders(self) -> list[str]:
        """Those of the fits here, finished or not. What a link leads to is another directory's."""
        top = self._directory.path
        found = (top / MODELS).glob("*/seed-*") if (top / MODELS).exists() else ()
        ours = (at for at in found if re.fullmatch(FIT_FOLDER, at.name))
        names = sorted(f"{MODELS}/{at.parent.name}/{at.name}" for at in ours)
        return [name for name in names if resolve(top / name) == top / name]

    def _checksum_in(self, folder: str) -> str:
        description = RunDirectory(self._directory.path / folder).description()
        return description["checksums"][CHECKPOINT]

    def _scores_file(self, key: str) -> epath.Path:
        return self._directory.path / SCORES / f"{key}.npz"


class NoComparisonStore(NoStore, ComparisonStore):
    """Without a work directory, scores stay in memory, and the study holds its own models."""

    @contextlib.contextmanager
    def comparison(
        self, fits: Mapping[str, Provenance], scored_on: Mapping[str, str]
    ) -> Iterator[None]:
        self._saved, self._scores = {}, dict[str, Any]()
        yield

    def logs(self, folders: Sequence[str]) -> list[Listener]:
        return []

    def has_scores(self, key: str) -> bool:
        return key in self._scores

    def read_scores(self, key: str) -> Any:
        return self._scores[key]

    def save_scores(self, key: str, scores: Any) -> None:
        self._scores[key] = scores

    def save_table(self, report: ComparisonReport) -> None:
        pass


class _BatchLog(LocalLog):
    """Names each replica by its fit, as in "ensemble/seed-0/3"."""

    def __init__(self, path: epath.Path, folders: Sequence[str]):
        super().__init__(path, appends=is_local(path))
        self.folders = [folder.removeprefix(f"{MODELS}/") for folder in folders]

    def _add(self, block: Block, **fields: Any) -> None:
        parts = (name.removeprefix("task ").rpartition("/") for name in block.names)
        names = [f"{self.folders[int(task or 0)]}/{member}" for task, _, member in parts]
        super()._add(block._replace(names=names), **fields)


def _remove_run(path: epath.Path) -> None:
    """Leave any files that the user has put beside it."""
    directory = RunDirectory(path)
    with directory.locked():
        directory.remove(*directory.pointer().entries)
    if path.exists() and {file.name for file in path.iterdir()} <= {POINTER, LOCK}:
        path.rmtree()
    if path.parent.exists() and not any(path.parent.iterdir()):
        path.parent.rmtree()


def _without_arrays(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    """As JSON, which numbers the arrays and has dicts as pairs, since their keys may be floats."""
    if isinstance(tree, np.ndarray):
        arrays[name := str(len(arrays))] = tree
        return {"array": name}
    if isinstance(tree, dict):
        return {"pairs": [[key, _without_arrays(item, arrays)] for key, item in tree.items()]}
    if isinstance(tree, tuple | list):
        return [_without_arrays(item, arrays) for item in tree]
    return tree.item() if isinstance(tree, np.generic) else tree


def _with_arrays(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(tree, dict) and "array" in tree:
        return arrays[tree["array"]]
    if isinstance(tree, dict):
        return {key: _with_arrays(item, arrays) for key, item in tree["pairs"]}
    return tuple(_with_arrays(item, arrays) for item in tree) if isinstance(tree, list) else tree

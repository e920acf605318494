"""The files of a run, on a disk or in a bucket. docs/workdir.md describes the format."""

import contextlib
import hashlib
import importlib.metadata
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from etils import epath
from flax import traverse_util

from uqflax.engine.checkpoints import ORBAX_LOCK
from uqflax.engine.devices import greatest, write_once
from uqflax.errors import InputError
from uqflax.files import (
    ARRAYS,
    CELL,
    CHECKPOINT,
    METRICS,
    PAGE,
    Content,
    Directory,
    Place,
    Pointer,
)

FORMAT = 2
CONFIG, HISTORY, LOG = "config.json", "history.csv", "log.jsonl"
LOG_START = b'{"activity": "'
TEXTS = METRICS, HISTORY, PAGE, CONFIG  # in the order of writing
# Only until a fit ends. It logs to NEXT_LOG while an earlier run still needs LOG.
PROGRESS, UNFINISHED, NEXT_LOG = f"{CHECKPOINT}/progress", "unfinished.json", "unfinished.jsonl"
FIT_ENTRIES = PROGRESS, UNFINISHED, NEXT_LOG
CELLS, TABLE = "cells", "sweep.csv"  # a sweep's
REPLACING = f"{CELLS}/replacing"  # in the pointer until a sweep that overwrites has ended
PACKAGES = ("uqflax", "jax", "flax", "optax", "orbax-checkpoint", "numpy")


class Run(NamedTuple):
    description: dict[str, Any]  # plain JSON values
    arrays: dict[str, Any]  # nested dicts of arrays
    metrics: dict[str, Any]
    history: pd.DataFrame
    page: str  # the report, which may be empty


class Workdir(Directory):
    """A directory for one run."""

    def pointer(self) -> Pointer:
        """With what no pointer records, but its content shows to be ours, as in format 1."""
        entries, discarded = super().pointer()
        known = {*entries, *discarded}
        found: dict[str, str] = {}
        if not any(name.startswith(f"{CELLS}/") for name in known):
            found |= self._existing(*self._unrecorded_cells())
        if UNFINISHED not in known and _has_origin(record := self.read_json(UNFINISHED)):
            found |= self._existing(UNFINISHED, PROGRESS, *self._log()) if "id" in record else {}
        if CONFIG not in known:
            found |= self._unrecorded_run(is_sweep=any(n.startswith(f"{CELLS}/") for n in found))
        found = {name: at for name, at in found.items() if name not in known}
        return Pointer(found | entries, discarded + [at for n, at in found.items() if at != n])

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the file is absent or unreadable."""
        try:
            return dict(json.loads(_content(self.path / name)))
        except (ValueError, TypeError):
            return {}

    def names_like(self, pattern: str) -> list[str]:
        return [name for name in self.pointer().entries if re.fullmatch(pattern, name)]

    def holds_run(self) -> bool:
        """Whether a finished run is here. Refuses a place where a run would harm anything else."""
        is_here = _is_description(self.find(CONFIG))
        for name in () if is_here else TEXTS:
            if self.find(name).exists():
                raise self.foreign(name)
        self.check_unused((LOG, *FIT_ENTRIES))
        return is_here

    def unfinished(self) -> dict[str, Any]:
        """What identifies the fit that has begun here and not ended, if there is one."""
        return self.read_json(UNFINISHED) if UNFINISHED in self.pointer().entries else {}

    def resumable_origin(self) -> dict[str, Any] | None:
        """The origin of a stopped run whose progress is here, if there is one."""
        return self.unfinished().get("origin") if (self.path / PROGRESS).exists() else None

    def description(self) -> dict[str, Any]:
        file = self.find(CONFIG)
        if not file.exists() and self.unfinished():
            raise InputError(
                f"The fit in {self.place} has not finished. Run it again to resume it."
            )
        if not file.exists():
            raise InputError(
                f"{self.place} holds no uqflax run, since it has no {CONFIG}. Check the path."
            )
        try:
            description = json.loads(file.read_bytes())
            version = int(description["uqflax_format"])
        except (OSError, ValueError, KeyError, TypeError):
            raise self.damaged(f"{CONFIG} cannot be read") from None
        if version > FORMAT:
            raise InputError(
                f"{self.place} has format {version}, which needs a newer uqflax. Upgrade it."
            )
        return description

    def damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self.place} is damaged: {cause}. Restore it, or fit again with --overwrite."
        )

    def _existing(self, *names: str) -> dict[str, str]:
        return {name: name for name in names if (self.path / name).exists()}

    def _log(self) -> list[str]:
        """Its name, if it starts as ours do. A kill may have cut it short."""
        return [LOG] * LOG_START.startswith(_content(self.path / LOG)[: len(LOG_START)])

    def _unrecorded_cells(self) -> list[str]:
        names = [f"{CELLS}/{file.name}" for file in _listed(self.path / CELLS)]
        cells = [name for name in names if re.fullmatch(CELL, name)]
        return [*cells * any(_has_origin(self.read_json(name)) for name in cells), REPLACING]

    def _unrecorded_run(self, is_sweep: bool) -> dict[str, str]:
        texts = self._existing(*TEXTS)
        # Format 1 moved its files into place. A kill among the moves left the rest aside, whole.
        aside = {name: f".{name}.new" for name in TEXTS if (self.path / f".{name}.new").exists()}
        if CONFIG in aside and METRICS not in aside:
            texts |= aside
        if not _is_description(self.path / texts.get(CONFIG, CONFIG)):
            return {}
        arrays = f"{CHECKPOINT}/{self.read_json(texts[CONFIG]).get('checkpoint')}"
        others = *self._log(), *[arrays] * bool(re.fullmatch(ARRAYS, arrays)), *[TABLE] * is_sweep
        return self._existing(*others) | texts


@contextlib.contextmanager
def locked(place: Place) -> Iterator[Workdir]:
    """All hosts call this together, and the first takes the lock."""
    directory = Workdir(place)
    directory.holds_run()  # A place that is refused gets no lock file.
    with contextlib.ExitStack() as stack:
        write_once(lambda: stack.enter_context(directory.locked()))
        yield directory


def write(
    directory: Workdir, run: Run, files: Mapping[str, Content], removed: Collection[str]
) -> None:
    """Save a run with further files, in place of any earlier run and of the `removed` entries.

    All hosts call this together.
    """
    from orbax.checkpoint import v1 as ocp

    folder = directory.path / CHECKPOINT
    taken = [re.fullmatch(r"model-(\d{1,9})", entry.name) for entry in _listed(folder)]
    number = greatest(max((int(match[1]) for match in taken if match), default=0) + 1)
    flat = {k: np.asarray(a) for k, a in _flatten(run.arrays).items() if a is not None}
    config = {
        "uqflax_format": FORMAT,
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
        **run.description,
        "checkpoint": f"model-{number}",
        # Orbax cannot store an array of size 0.
        "empty_arrays": {k: [a.shape, a.dtype.name] for k, a in flat.items() if not a.size},
    }
    stored = {key: array for key, array in flat.items() if array.size}
    texts = {METRICS: _json(run.metrics), HISTORY: run.history.to_csv(index=False)}
    config["checksums"] = _checksums(json.loads(_json(config)), stored, texts)
    arrays = f"{CHECKPOINT}/{config['checkpoint']}"
    write_once(lambda: directory.reserve(arrays))
    in_place = ocp.Context()  # By default, Orbax renames a temporary directory on a disk.
    in_place.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    try:
        with in_place, ORBAX_LOCK:
            ocp.save(directory.path / arrays, stored)
    except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
        cause = " ".join(str(error).split())[:200]
        raise OSError(f"Cannot write {directory.path / arrays}: {cause}") from error

    def commit() -> None:
        earlier = *removed, *directory.names_like(ARRAYS), *FIT_ENTRIES
        own = texts | {PAGE: run.page, CONFIG: _json(config)}
        directory.save({**files, **own}, [arrays], [name for name in earlier if name != arrays])

    write_once(commit)


def read(place: Place) -> Run:
    directory = Workdir(place)
    while True:  # Readers take no lock, so a save may move the files from under them.
        pointer = directory.pointer()
        try:
            run = _read(directory)
        except InputError:
            if directory.pointer() == pointer:
                raise
        else:
            if directory.pointer() == pointer:
                return run


def _read(directory: Workdir) -> Run:
    from orbax.checkpoint import v1 as ocp

    description = directory.description()

    def read_entry(name: str, reader: Callable[[epath.Path], Any]) -> Any:
        try:
            return reader(directory.find(name))
        except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
            raise directory.damaged(f"{name} is missing or cannot be read") from error

    with ORBAX_LOCK:
        stored = read_entry(CHECKPOINT, lambda place: ocp.load(place / description["checkpoint"]))
    texts = {n: read_entry(n, lambda place: place.read_text("utf-8")) for n in (METRICS, HISTORY)}
    saved = description.pop("checksums", None)
    for name, checksum in _checksums(description, stored, texts).items():
        if not isinstance(saved, dict) or saved.get(name) != checksum:
            raise directory.damaged(f"{name} has changed since it was saved")
    has_history = texts[HISTORY].strip()
    history = pd.read_csv(io.StringIO(texts[HISTORY])) if has_history else pd.DataFrame()
    empty = {key: np.empty(*like) for key, like in description["empty_arrays"].items()}
    arrays = traverse_util.unflatten_dict(stored | empty, sep="/")
    page = read_entry(PAGE, lambda place: place.read_text("utf-8") if place.exists() else "")
    return Run(description, arrays, json.loads(texts[METRICS]), history, page)


def _is_description(file: epath.Path) -> bool:
    return b'"uqflax_format"' in _content(file)


def _content(file: epath.Path) -> bytes:
    """Empty if there is no such file. Other errors are raised: a fault must not restart a run."""
    try:
        return file.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


def _has_origin(record: dict[str, Any]) -> bool:
    return isinstance(origin := record.get("origin"), dict) and {"data", "columns"} <= origin.keys()


def _listed(folder: epath.Path) -> list[epath.Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _flatten(arrays: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(jax.device_get(arrays), sep="/")


def _json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _checksums(config: dict, arrays: dict[str, Any], texts: dict[str, str]) -> dict[str, str]:
    """One for each entry. They survive a copy that changes line endings."""
    parts: dict[str, Iterable[bytes]] = {
        CONFIG: [json.dumps(config, sort_keys=True).encode()],
        CHECKPOINT: (key.encode() + np.asarray(arrays[key]).tobytes() for key in sorted(arrays)),
        **{name: ["\n".join(text.splitlines()).encode()] for name, text in texts.items()},
    }
    return {name: digest_of(chunks) for name, chunks in parts.items()}


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()

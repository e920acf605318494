"""The files of a saved run, on a disk or in a bucket. docs/workdir.md describes the format."""

import contextlib
import hashlib
import importlib.metadata
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from etils import epath
from flax import traverse_util
from jax.sharding import PartitionSpec

from uqflax.engine.checkpoints import ORBAX_LOCK, cause_of
from uqflax.engine.hosts import max_over_hosts, sum_over_hosts, write_once
from uqflax.engine.mesh import Hardware, mesh_to_hold
from uqflax.engine.partition import MODEL_AXIS, model_axis_of, shapes_on
from uqflax.errors import InputError
from uqflax.files import (
    ARRAYS,
    CELL,
    CHECKPOINT,
    METRICS,
    PAGE,
    Content,
    Directory,
    Pointer,
    StrPath,
    is_local,
)

FORMAT = 4
PACKAGES = ("uqflax", "jax", "flax", "optax", "orbax-checkpoint", "numpy")

CONFIG, HISTORY, LOG = "config.json", "history.csv", "log.jsonl"
TEXTS = METRICS, HISTORY, PAGE, CONFIG  # in the order of writing
SHARDED = "sharded_arrays"  # in the config: the names of their axes, by key
FROZEN = "frozen"  # among the arrays: the weights that all members share
LOG_START = b'{"activity": "'

# A fit has these until it ends. It logs to NEXT_LOG while an earlier run still needs LOG.
PROGRESS, UNFINISHED, NEXT_LOG = f"{CHECKPOINT}/progress", "unfinished.json", "unfinished.jsonl"
FIT_ENTRIES = PROGRESS, UNFINISHED, NEXT_LOG

CELLS, TABLE = "cells", "sweep.csv"
REPLACING = f"{CELLS}/replacing"  # No file: the pointer lists it until an overwriting study ends.


class Run(NamedTuple):
    """A model as plain data."""

    description: dict[str, Any]  # JSON values, with the provenance under "origin"
    arrays: dict[str, Any]  # nested dicts of arrays
    metrics: dict[str, Any]
    history: pd.DataFrame
    page: str  # the report, which may be empty


def read_run(path: StrPath, hardware: Hardware | None = None) -> Run:
    """Read a finished run and check its checksums. It needs no lock.

    Arrays that were saved sharded go straight to the devices, if this `hardware` needs them so.
    """
    directory = RunDirectory(path)
    while True:  # A save may move the files while they are read. Then the pointer has changed.
        pointer = directory.pointer()
        try:
            run = _read_once(directory, hardware or Hardware())
        except InputError:
            if directory.pointer() == pointer:
                raise
        else:
            if directory.pointer() == pointer:
                return run


def write_run(
    directory: "RunDirectory", run: Run, files: Mapping[str, Content], removed: Collection[str]
) -> None:
    """Save a run and further files, in place of any earlier run and of the `removed` entries.

    The directory must be locked. All hosts call this together.
    """
    checkpoint = _unused_checkpoint(directory)
    flat = {
        key: array if model_axis_of(array) > 1 else np.asarray(array)
        for key, array in traverse_util.flatten_dict(run.arrays, sep="/").items()
        if array is not None
    }
    arrays = {key: array for key, array in flat.items() if array.size}
    texts = {METRICS: _to_json(run.metrics), HISTORY: run.history.to_csv(index=False)}
    config = {
        "uqflax_format": FORMAT,
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
        **run.description,
        "checkpoint": checkpoint,
        # Orbax cannot store an array of size 0.
        "empty_arrays": {k: [a.shape, a.dtype.name] for k, a in flat.items() if not a.size},
    }
    if sharded := {key: _axis_names(a) for key, a in arrays.items() if model_axis_of(a) > 1}:
        config[SHARDED] = sharded
    config["checksums"] = _checksums(json.loads(_to_json(config)), arrays, texts)
    texts |= {PAGE: run.page, CONFIG: _to_json(config)}
    entry = f"{CHECKPOINT}/{checkpoint}"

    def commit() -> None:
        earlier = *removed, *directory.names_like(ARRAYS), *FIT_ENTRIES
        directory.save({**files, **texts}, [entry], [name for name in earlier if name != entry])

    write_once(lambda: directory.reserve(entry))
    _write_arrays(directory.path / entry, arrays)
    write_once(commit)


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class RunDirectory(Directory):
    """A directory that may hold a finished run, an unfinished fit and the cells of a study."""

    def holds_run(self) -> bool:
        """Whether a finished run is here. Refuses a directory where one would harm other files."""
        has_run = _is_description(self.find(CONFIG))
        if not has_run:
            for name in TEXTS:
                if self.find(name).exists():
                    raise self.foreign(name)
        self.check_unused((LOG, *FIT_ENTRIES))
        return has_run

    def description(self) -> dict[str, Any]:
        """The finished run's config.json."""
        file = self.find(CONFIG)
        if not file.exists():
            raise InputError(
                f"The fit in {self.name} has not finished. Run it again to resume it."
                if self.unfinished()
                else f"{self.name} holds no uqflax run, since it has no {CONFIG}. Check the path."
            )
        try:
            description = json.loads(file.read_bytes())
            version = int(description["uqflax_format"])
        except (OSError, ValueError, KeyError, TypeError):
            raise self.damaged(f"{CONFIG} cannot be read") from None
        if version > FORMAT:
            raise InputError(
                f"{self.name} has format {version}, which needs a newer uqflax. Upgrade it."
            )
        return description

    def unfinished(self) -> dict[str, Any]:
        """The "id", "origin" and "outputs" of a fit that has begun and not ended; or empty."""
        return self.read_json(UNFINISHED) if UNFINISHED in self.pointer().entries else {}

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the file is absent or holds no JSON object."""
        try:
            return dict(json.loads(_read_bytes(self.path / name)))
        except (ValueError, TypeError):
            return {}

    def names_like(self, pattern: str) -> list[str]:
        return [name for name in self.pointer().entries if re.fullmatch(pattern, name)]

    def damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self.name} is damaged: {cause}. Restore it, or fit again with --overwrite."
        )

    def pointer(self) -> Pointer:
        """Format 1 had no pointer, so this adds the files whose content shows them to be ours."""
        entries, discarded = super().pointer()
        # In a bucket, each look would be a request.
        if not is_local(self.path) and (entries or discarded or not self.path.exists()):
            return Pointer(entries, discarded)
        recorded = {*entries, *discarded}
        has_cells = any(name.startswith(f"{CELLS}/") for name in recorded)
        cells = {} if has_cells else self._unrecorded_cells()
        fit = {} if UNFINISHED in recorded else self._unrecorded_fit()
        run = {} if CONFIG in recorded else self._unrecorded_run(is_sweep=bool(cells))
        found = {name: at for name, at in (cells | fit | run).items() if name not in recorded}
        temporary = [at for name, at in found.items() if at != name]
        return Pointer(found | entries, discarded + temporary)

    def _unrecorded_cells(self) -> dict[str, str]:
        names = [f"{CELLS}/{name}" for name in _names_in(self.path / CELLS)]
        cells = [name for name in names if re.fullmatch(CELL, name)]
        are_ours = any(_has_provenance(self.read_json(name)) for name in cells)
        return self._existing(*cells, REPLACING) if are_ours else self._existing(REPLACING)

    def _unrecorded_fit(self) -> dict[str, str]:
        record = self.read_json(UNFINISHED)
        if "id" not in record or not _has_provenance(record):
            return {}
        return self._existing(UNFINISHED, PROGRESS) | self._unrecorded_log()

    def _unrecorded_run(self, is_sweep: bool) -> dict[str, str]:
        texts = self._existing(*TEXTS)
        # Format 1 wrote temporary files and then renamed them. A kill among the renames left the
        # rest of them whole.
        temporary = {n: f".{n}.new" for n in TEXTS if (self.path / f".{n}.new").exists()}
        if CONFIG in temporary and METRICS not in temporary:
            texts |= temporary
        if not _is_description(self.path / texts.get(CONFIG, CONFIG)):
            return {}
        found = self._unrecorded_log()
        arrays = f"{CHECKPOINT}/{self.read_json(texts[CONFIG]).get('checkpoint')}"
        if re.fullmatch(ARRAYS, arrays):
            found |= self._existing(arrays)
        if is_sweep:
            found |= self._existing(TABLE)
        return found | texts

    def _unrecorded_log(self) -> dict[str, str]:
        start = _read_bytes(self.path / LOG)[: len(LOG_START)]  # A kill may have cut it short.
        return self._existing(LOG) if LOG_START.startswith(start) else {}

    def _existing(self, *names: str) -> dict[str, str]:
        return {name: name for name in names if (self.path / name).exists()}


def _read_once(directory: RunDirectory, hardware: Hardware) -> Run:
    from orbax.checkpoint import v1 as ocp

    @contextlib.contextmanager
    def reading(name: str) -> Iterator[epath.Path]:
        try:
            yield directory.find(name)
        except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
            raise directory.damaged(f"{name} is missing or cannot be read") from error

    description, texts = directory.description(), {}
    with ORBAX_LOCK, reading(CHECKPOINT) as folder:
        path = folder / description["checkpoint"]
        names = {key: tuple(axes) for key, axes in description.get(SHARDED, {}).items()}
        found = ocp.metadata(path).metadata if names else {}
        saved = {key: jax.ShapeDtypeStruct(a.shape, a.dtype) for key, a in found.items()}
        sharded = {key: saved[key] for key in names}
    frozen = [array for key, array in saved.items() if key.startswith(f"{FROZEN}/")]
    mesh, spare = mesh_to_hold(sharded, frozen, hardware, names)
    targets = {key: np.empty(array.shape, array.dtype) for key, array in saved.items()}
    if MODEL_AXIS in mesh.shape and spare >= 0:
        targets |= shapes_on(sharded, mesh, PartitionSpec(None), names)
    with ORBAX_LOCK, reading(CHECKPOINT):
        arrays = ocp.load(path, targets or None)
    for name in (METRICS, HISTORY):
        with reading(name) as file:
            texts[name] = file.read_text("utf-8")
    with reading(PAGE) as file:
        page = file.read_text("utf-8") if file.exists() else ""

    expected = description.pop("checksums", None)
    for name, checksum in _checksums(description, arrays, texts).items():
        if not isinstance(expected, dict) or expected.get(name) != checksum:
            raise directory.damaged(f"{name} has changed since it was saved")

    empty = {key: np.empty(*like) for key, like in description["empty_arrays"].items()}
    nested = traverse_util.unflatten_dict(arrays | empty, sep="/")
    history = pd.read_csv(io.StringIO(texts[HISTORY])) if texts[HISTORY].strip() else pd.DataFrame()
    return Run(description, nested, json.loads(texts[METRICS]), history, page)


def _unused_checkpoint(directory: RunDirectory) -> str:
    """The earlier run's arrays must stay until the new run is whole, so each save has a number."""
    taken = (re.fullmatch(r"model-(\d{1,9})", n) for n in _names_in(directory.path / CHECKPOINT))
    last = max((int(match[1]) for match in taken if match), default=0)
    return f"model-{max_over_hosts(last + 1)}"


def _write_arrays(path: epath.Path, arrays: dict[str, Any]) -> None:
    from orbax.checkpoint import v1 as ocp

    in_place = ocp.Context()  # By default, Orbax renames a temporary directory on a disk.
    in_place.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    try:
        with in_place, ORBAX_LOCK:
            ocp.save(path, arrays)
    except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
        cause = cause_of(error)
        raise OSError(f"Cannot write {path}: {cause}") from error


def _checksums(
    config: dict[str, Any], arrays: dict[str, Any], texts: dict[str, str]
) -> dict[str, str]:
    """One for each entry. They survive a copy that changes line endings."""

    def content(key: str) -> bytes:
        if key in config.get(SHARDED, ()):
            return _sum_of_shards(arrays[key]).to_bytes(8)
        return np.asarray(arrays[key]).tobytes()

    parts: dict[str, Iterable[bytes]] = {
        CONFIG: [json.dumps(config, sort_keys=True).encode()],
        CHECKPOINT: (key.encode() + content(key) for key in sorted(arrays)),
        **{name: ["\n".join(text.splitlines()).encode()] for name, text in texts.items()},
    }
    return {name: digest_of(chunks) for name, chunks in parts.items()}


def _axis_names(array: Any) -> list[str | None]:
    spec = array.sharding.spec
    return [*spec, *[None] * (array.ndim - len(spec))]


def _sum_of_shards(array: Any) -> int:
    """A 64-bit checksum that is the same in any layout, and for which a host reads only its shards.

    It adds up the bits of each value, times an odd random number for each of its indices.
    """
    if not isinstance(array, jax.Array):
        return _weighted_sum(array, [slice(None)] * array.ndim, array.shape)
    own = (shard for shard in array.addressable_shards if shard.replica_id == 0)
    total = sum(_weighted_sum(np.asarray(s.data), s.index, array.shape) for s in own)
    return total % 2**64 if array.is_fully_addressable else sum_over_hosts(total)


def _weighted_sum(values: np.ndarray, index: Sequence[slice], shape: tuple[int, ...]) -> int:
    total = values.view(f"u{values.itemsize}").astype(np.uint64)
    for axis in reversed(range(len(shape))):  # NumPy never changes these streams.
        factors = np.random.RandomState(axis).randint(0, 2**64, shape[axis], np.uint64) | 1
        total = total @ factors[index[axis]]
    return int(total)


def _to_json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _is_description(file: epath.Path) -> bool:
    return b'"uqflax_format"' in _read_bytes(file)


def _has_provenance(record: dict[str, Any]) -> bool:
    provenance = record.get("origin")
    return isinstance(provenance, dict) and {"data", "columns"} <= provenance.keys()


def _read_bytes(file: epath.Path) -> bytes:
    """Empty if there is no such file. Other errors are raised: a fault must not restart a run."""
    try:
        return file.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


def _names_in(folder: epath.Path) -> list[str]:
    return [entry.name for entry in folder.iterdir()] if folder.is_dir() else []

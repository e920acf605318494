"""The files of a work directory, on a disk or in a bucket. docs/workdir.md describes the format."""

import hashlib
import importlib.metadata
import io
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from etils import epath
from flax import traverse_util

from uqflax.engine.devices import greatest, write_once
from uqflax.errors import InputError
from uqflax.files import CHECKPOINT, METRICS, PAGE, Place, aside, resolve, writable, write_texts

FORMAT = 1
CONFIG, HISTORY, LOG = "config.json", "history.csv", "log.jsonl"
PROGRESS, UNFINISHED = f"{CHECKPOINT}/progress", "unfinished.json"  # only until a fit ends
PACKAGES = ("uqflax", "jax", "flax", "optax", "orbax-checkpoint", "numpy")


class Run(NamedTuple):
    description: dict[str, Any]  # plain JSON values
    arrays: dict[str, Any]  # nested dicts of arrays
    metrics: dict[str, Any]
    history: pd.DataFrame
    page: str  # the report, which may be empty


def holds_run(place: Place) -> bool:
    """Whether a finished run is here. Refuses a place where saving would harm anything else."""
    path = writable(place)
    present = [n for n in (CHECKPOINT, METRICS, HISTORY, PAGE, LOG, CONFIG) if (path / n).exists()]
    is_ours = CONFIG in present and b'"uqflax_format"' in (path / CONFIG).read_bytes()
    if present and not is_ours and not (path / UNFINISHED).exists():
        raise InputError(
            f"{place} has a {present[0]} that belongs to no whole uqflax run. "
            "Remove it, or choose another directory."
        )
    return is_ours


def write(place: Place, run: Run) -> None:
    """All hosts call this together. An earlier run stays whole until the new one is all written."""
    from orbax.checkpoint import v1 as ocp

    path = resolve(place)
    earlier = list((path / CHECKPOINT).glob("model-*")) if (path / CHECKPOINT).exists() else []
    numbers = [
        int(digits) for e in earlier if (digits := e.name.removeprefix("model-")).isdecimal()
    ]
    flat = {k: np.asarray(a) for k, a in _flatten(run.arrays).items() if a is not None}
    config = {
        "uqflax_format": FORMAT,
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
        **run.description,
        "checkpoint": f"model-{greatest(max(numbers, default=0) + 1)}",
        # Orbax cannot store an array of size 0.
        "empty_arrays": {k: [a.shape, a.dtype.name] for k, a in flat.items() if not a.size},
    }
    stored = {key: array for key, array in flat.items() if array.size}
    texts = {METRICS: _json(run.metrics), HISTORY: run.history.to_csv(index=False)}
    config["checksums"] = _checksums(json.loads(_json(config)), stored, texts)
    checkpoint = path / CHECKPOINT / config["checkpoint"]
    try:
        ocp.save(checkpoint, stored)
    except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
        raise OSError(f"Cannot write {checkpoint}: {' '.join(str(error).split())[:200]}") from error

    def commit() -> None:
        write_texts(path, texts | {PAGE: run.page, CONFIG: _json(config)})  # The config marks it.
        for old in earlier:
            old.rmtree(missing_ok=True)

    write_once(commit)


def was_moving(path: epath.Path) -> bool:
    """Whether a save was killed among its moves. With what lies aside, it is whole."""
    return aside(path, CONFIG).exists() and not aside(path, METRICS).exists()


def _current(place: Place, name: str) -> epath.Path:
    path = resolve(place)
    return aside(path, name) if was_moving(path) and aside(path, name).exists() else path / name


def read_description(path: Place) -> dict[str, Any]:
    file = _current(path, CONFIG)
    if not file.exists() and (resolve(path) / UNFINISHED).exists():
        raise InputError(f"The fit in {path} has not finished. Run it again to resume it.")
    if not file.exists():
        raise InputError(f"{path} holds no uqflax run, since it has no {CONFIG}. Check the path.")
    try:
        description = json.loads(file.read_bytes())
        version = int(description["uqflax_format"])
    except (OSError, ValueError, KeyError, TypeError):
        raise _damaged(path, f"{CONFIG} cannot be read") from None
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, which needs a newer uqflax. Upgrade it.")
    return description


def read(path: Place) -> Run:
    from orbax.checkpoint import v1 as ocp

    description = read_description(path)

    def read_entry(name: str, reader: Callable[[epath.Path], Any]) -> Any:
        try:
            return reader(_current(path, name))
        except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
            raise _damaged(path, f"{name} is missing or cannot be read") from error

    stored = read_entry(CHECKPOINT, lambda place: ocp.load(place / description["checkpoint"]))
    texts = {n: read_entry(n, lambda place: place.read_text("utf-8")) for n in (METRICS, HISTORY)}
    saved = description.pop("checksums", None)
    for name, checksum in _checksums(description, stored, texts).items():
        if not isinstance(saved, dict) or saved.get(name) != checksum:
            raise _damaged(path, f"{name} has changed since it was saved")
    has_history = texts[HISTORY].strip()
    history = pd.read_csv(io.StringIO(texts[HISTORY])) if has_history else pd.DataFrame()
    empty = {key: np.empty(*like) for key, like in description["empty_arrays"].items()}
    arrays = traverse_util.unflatten_dict(stored | empty, sep="/")
    page = read_entry(PAGE, lambda place: place.read_text("utf-8") if place.exists() else "")
    return Run(description, arrays, json.loads(texts[METRICS]), history, page)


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


def _damaged(path: Place, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Restore it, or fit again with --overwrite.")

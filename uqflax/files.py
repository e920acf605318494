"""Directories for results, on a disk or in a bucket."""

import os
from collections.abc import Collection, Mapping

from etils import epath

from uqflax.errors import InputError

CHECKPOINT, METRICS, PAGE = "checkpoints", "metrics.json", "report.html"

Place = str | os.PathLike[str]


def resolve(place: Place) -> epath.Path:
    path = epath.Path(place)
    return path.expanduser().resolve() if is_local(path) else path  # Orbax needs an absolute one.


def is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def writable(place: Place) -> epath.Path:
    """As `resolve`, but refuses a local path where no directory can be written."""
    path = resolve(place)
    if is_local(path):
        nearest = next(each for each in (path, *path.parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is no directory that can be written to. Choose another.")
    return path


def check_room(place: Place, names: Collection[str], overwrite: bool) -> None:
    """Refuse a place where these files cannot go. Call it first, so that it costs no fit."""
    path = writable(place)
    if PAGE in names and (path / CHECKPOINT).exists():
        raise InputError(f"{place} holds a fit, whose report this would replace. Choose another.")
    for file in (path / name for name in names):
        if file.exists() and not overwrite:
            raise InputError(f"{file} exists. Choose another --workdir, or pass --overwrite.")


def write_texts(place: Place, texts: Mapping[str, str | bytes]) -> None:
    """Write all aside, and then move each into place, in order."""
    path = resolve(place)
    path.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        aside(path, name).write_bytes(text.encode() if isinstance(text, str) else text)
    for name in texts:
        aside(path, name).replace(path / name)


def aside(path: epath.Path, name: str) -> epath.Path:
    return path / f".{name}.new"

"""A private, bounded cache on the local disk, of copies of buckets' data and of decoded data."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from etils import epath

from uqflax.errors import InputError
from uqflax.files import StrPath, is_local, resolve

DISK_SHARE = 0.5  # of the room that the disk would have without the cache
BLOCK = 1 << 24  # bytes that are copied at once


def local_copy(name: StrPath, only: Sequence[epath.Path] | None = None) -> Path:
    """A local path itself, or a copy of a bucket's file, or of `only` some in its directory."""
    if is_local(source := epath.Path(name)):
        return Path(source).expanduser()
    with in_bucket(source):
        files = [source] if only is None else only
        if not (entry := entry_for(files, str(source))).exists():
            with filling(entry) as directory:
                for file in files:
                    copy = directory / file.relative_to(source.parent)
                    if ".." in copy.parts:
                        raise InputError(f"The name of {file} holds '..'. Rename it.")
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    with file.open("rb") as original, copy.open("wb") as new:
                        shutil.copyfileobj(original, new, BLOCK)
    return entry / source.name


def local_files(source: epath.Path, files: Sequence[epath.Path]) -> list[Path]:
    """Where `local_copy` has these files, which lie in `source` or are it."""
    copy = local_copy(source, files)
    return [copy / file.relative_to(source) for file in files]


def as_path(name: StrPath) -> epath.Path:
    path = epath.Path(name)
    return path.expanduser() if is_local(path) else path


def files_in(source: epath.Path) -> list[epath.Path]:
    """This file, or the files and folders in this directory, by name."""
    with in_bucket(source):
        if not source.is_dir():
            return [source]
        # A bucket may list a folder within itself. `walk` would lose the gs:// of each path.
        return sorted(path for path in source.iterdir() if path != source)


def size_of(file: epath.Path) -> int:
    with in_bucket(file):
        return file.stat().length


@contextlib.contextmanager
def in_bucket(path: epath.Path) -> Iterator[None]:
    """If the path is in a bucket, put any failure to read it in one line."""
    try:
        yield
    except Exception as error:  # Each bucket's client has errors of its own.
        if is_local(path) or isinstance(error, InputError):
            raise
        if isinstance(error, FileNotFoundError):
            raise InputError(f"There is no {path}. Check the path.") from None
        raise InputError(f"Cannot copy {path} to {_root()}: {error}.") from None


def entry_for(files: Sequence[StrPath], *key: object) -> Path:
    """The directory for what is made from these files. It is another once they change."""
    states = []
    for file in map(resolve, files):
        with in_bucket(file):
            found = file.stat()
        exact = Path(file).stat().st_mtime_ns if is_local(file) else found.mtime
        states.append((str(file), found.length, exact))
    entry = _root() / hashlib.sha256(repr((states, key)).encode()).hexdigest()
    with contextlib.suppress(OSError):
        os.utime(entry)  # It is now the last to be evicted.
    return entry


@contextlib.contextmanager
def filling(entry: Path) -> Iterator[Path]:
    """An empty directory, which becomes the entry if all goes well."""
    entry.parent.parent.mkdir(0o700, parents=True, exist_ok=True)  # as the compile cache needs it
    entry.parent.mkdir(0o700, exist_ok=True)
    _trim()
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=entry.parent) as temporary:
        (directory := Path(temporary, entry.name)).mkdir()
        yield directory
        try:
            directory.rename(entry)
        except OSError:
            if not entry.exists():  # Or else another host has just made it.
                raise


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "uqflax", "data").expanduser()


def _trim() -> None:
    """Remove the entries that were used longest ago, until the rest keep to their share."""
    with contextlib.suppress(OSError):  # Another process is doing the same.
        entries = sorted(_root().iterdir(), key=lambda entry: -entry.stat().st_mtime)
        sizes = [sum(file.stat().st_size for file in entry.rglob("*")) for entry in entries]
        room = DISK_SHARE * (shutil.disk_usage(_root()).free + sum(sizes))
        for entry, size in zip(entries, sizes, strict=True):
            if (room := room - size) < 0:
                shutil.rmtree(entry)

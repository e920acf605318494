"""A private, bounded cache on the local disk, of copies of buckets' data and of decoded data."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from uqflax.errors import InputError
from uqflax.files import StrPath, is_local, resolve

DISK_SHARE = 0.5  # of the room that the disk would have without the cache
BLOCK = 1 << 24  # bytes that are copied at once


def local_copy(name: StrPath) -> Path:
    """A local path itself. For a bucket's file or directory, a copy of what it holds now."""
    if is_local(source := epath.Path(name)):
        return Path(source).expanduser()
    try:
        if not (entry := entry_for(source)).exists():
            with filling(entry) as directory:
                for file in _files(source):
                    copy = directory / file.relative_to(source.parent)
                    if ".." in copy.parts:
                        raise InputError(f"the name of {file} holds '..'")
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    with file.open("rb") as original, copy.open("wb") as new:
                        shutil.copyfileobj(original, new, BLOCK)
    except FileNotFoundError:
        raise InputError(f"There is no {source}. Check the path.") from None
    except Exception as error:  # Each bucket's client has errors of its own.
        raise InputError(f"Cannot copy {source} to {_root()}: {error}.") from None
    return entry / source.name


def entry_for(source: StrPath, *key: object) -> Path:
    """The directory for what is made from these files. It is another once they change."""
    source, files = resolve(source), []
    for file in _files(source):
        found = file.stat()
        exact = Path(file).stat().st_mtime_ns if is_local(file) else found.mtime
        files.append((str(file), found.length, exact))
    entry = _root() / hashlib.sha256(repr((str(source), files, key)).encode()).hexdigest()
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


def _files(source: epath.Path) -> list[epath.Path]:
    if not source.is_dir():
        return [source]
    # A bucket may list a folder within itself. `walk` would lose the gs:// of each path.
    return [file for path in sorted(source.iterdir()) if path != source for file in _files(path)]


def _trim() -> None:
    """Remove the entries that were used longest ago, until the rest keep to their share."""
    with contextlib.suppress(OSError):  # Another process is doing the same.
        entries = sorted(_root().iterdir(), key=lambda entry: -entry.stat().st_mtime)
        sizes = [sum(file.stat().st_size for file in entry.rglob("*")) for entry in entries]
        room = DISK_SHARE * (shutil.disk_usage(_root()).free + sum(sizes))
        for entry, size in zip(entries, sizes, strict=True):
            if (room := room - size) < 0:
                shutil.rmtree(entry)

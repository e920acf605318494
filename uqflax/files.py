"""Atomic saves, on a disk or in a bucket. docs/workdir.md describes them for users.

A directory has one pointer file that lists its results. Replacing that file is the only step that
changes which results it holds, so a kill leaves the old ones or the new ones. Files that the
pointer does not list are the user's, and are never removed.
"""

import contextlib
import errno
import json
import os
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import filelock
from etils import epath

from uqflax.errors import InputError, storage_errors, warn

CHECKPOINT, METRICS, PAGE = "checkpoints", "metrics.json", "report.html"
POINTER, LOCK = "uqflax.json", ".lock"
ARRAYS, CELL = rf"{CHECKPOINT}/model-\d+", r"cells/[0-9a-f]{16}\.json"
# A pointer may come from anyone, so it may name only what uqflax itself would write.
ENTRY = rf"\.?\w[\w.-]*|{ARRAYS}|{CHECKPOINT}/progress|{CELL}|cells/replacing"
STAGED = r"\.uqflax-\w+/(old|new)-[\w.-]+"  # Only ever read, since its folder may be a link.
NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}  # as from Lustre or NFS, by their mounts

StrPath = str | os.PathLike[str]
Content = str | bytes


class Pointer(NamedTuple):
    """The files and folders that belong to uqflax in a directory, as paths within it."""

    entries: dict[str, str]  # from each name to its path, which differs only during a save
    discarded: list[str]  # to be removed


class Directory:
    """A directory of results. Whenever a kill comes, its pointer names one whole set of them.

    Anyone may read. Only the holder of `locked` may call the methods that write.
    """

    def __init__(self, path: StrPath):
        self.name = os.fspath(path)  # as the user gave it, for messages
        self.path = resolve(path)
        if not is_local(self.path):
            # gcsfs would answer from its last listing, whatever other hosts have written since.
            epath.backend.fsspec_backend.fs(self.path).dircache.use_listings_cache = False

    def pointer(self) -> Pointer:
        try:
            saved = json.loads((self.path / POINTER).read_bytes())
            entries, discarded = dict(saved["entries"]), list(saved["discarded"])
            paths = [path for path in entries.values() if not re.fullmatch(STAGED, path)]
            if all(re.fullmatch(ENTRY, name) for name in (*entries, *paths, *discarded)):
                return Pointer(entries, discarded)
        except (FileNotFoundError, NotADirectoryError):
            return Pointer({}, [])
        except (ValueError, TypeError, KeyError):
            pass
        raise InputError(
            f"{self.name} has a {POINTER} that is damaged, or that uqflax did not write. "
            "Remove it, or choose another directory."
        )

    def find(self, name: str) -> epath.Path:
        """The path of an entry now."""
        return self.path / self.pointer().entries.get(name, name)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Self]:
        """Keep other commands out, and finish any save that was cut short."""
        _check_writable(self.path)
        is_new, lock = not self.path.exists(), self.path / LOCK
        busy = f"Another fit is running in {self.name}, or another command is saving there"
        with _lock(lock, busy):
            self._tidy()
            try:
                yield self
            finally:
                with contextlib.suppress(*storage_errors()):  # The next command tries again.
                    self._tidy()
                    if is_new and is_local(lock) and [*Path(self.path).iterdir()] == [Path(lock)]:
                        self.path.rmtree()

    def check_unused(self, names: Collection[str]) -> None:
        """Refuse names that the user's own files have."""
        entries, discarded = self.pointer()
        for name in names:
            if name not in entries and name not in discarded and (self.path / name).exists():
                raise self.foreign(name)

    def foreign(self, name: str) -> InputError:
        return InputError(
            f"{self.name} has a {name} that belongs to no whole uqflax run. "
            "Remove it, or choose another directory."
        )

    def record(self, *names: str) -> None:
        """List entries that are about to be written in place, such as a log."""
        self.check_unused(names)
        entries, discarded = self.pointer()
        self._write_pointer({name: name for name in names} | entries, discarded)

    def reserve(self, name: str) -> None:
        """Take an unused name. What is written there is removed again, unless `save` adds it."""
        entries, discarded = self.pointer()
        self._write_pointer(entries, [*discarded, name])

    def remove(self, *names: str) -> None:
        """Remove those that are listed. The pointer drops them first, so none is half there."""
        entries, discarded = self.pointer()
        if gone := [name for name in names if entries.pop(name, None)]:
            self._write_pointer(entries, discarded + gone)
            self._tidy()

    def save(
        self,
        files: Mapping[str, Content],
        added: Collection[str] = (),
        removed: Collection[str] = (),
    ) -> None:
        """In one step, write or replace files, add reserved entries, and remove listed ones.

        Old files leave their names before that step and new ones take theirs after it, in order.
        So no name ever shows other results than the pointer does.
        """
        self.reserve(staging := f".uqflax-{uuid.uuid4().hex[:8]}")
        entries, discarded = self.pointer()
        removed = [name for name in removed if name in entries and name not in files]

        # Stage the new files, and copies of the old ones that a user may open by name.
        top_level = (name for name in (*removed, *files) if "/" not in name)
        old = {name: f"{staging}/old-{name}" for name in top_level if (self.path / name).exists()}
        new = {name: f"{staging}/new-{name}" for name in files}
        for name, content in files.items():
            write(self.path / new[name], content)
        for name, copy in old.items():
            write(self.path / copy, (self.path / name).read_bytes())

        # Point to the copies, so that the old files can leave their names.
        if old:
            others = {name: path for name, path in entries.items() if name not in old}
            self._write_pointer(others | old, discarded)
        for name in reversed(old):
            _delete(self.path / name)

        # Point to the new files. This step is the save.
        kept = {n: path for n, path in entries.items() if n not in removed and n not in files}
        discarded = [name for name in discarded if name not in added] + removed
        self._write_pointer(kept | {name: name for name in added} | new, discarded)
        self._tidy()

    def _tidy(self) -> None:
        """Put each entry under its own name, and remove what is discarded."""
        entries, discarded = self.pointer()
        staged = {name: path for name, path in entries.items() if path != name}
        for name, path in staged.items():
            with contextlib.suppress(FileNotFoundError):  # Reading reports what is missing.
                write(self.path / name, (self.path / path).read_bytes())
        entries = {name: name for name in entries}
        if staged:
            self._write_pointer(entries, discarded)
        for name in discarded:
            _delete(self.path / name)
            if "/" in name and is_local(self.path):
                with contextlib.suppress(OSError):  # Its folder goes too, if that is now empty.
                    Path(self.path, name).parent.rmdir()
        if discarded:
            self._write_pointer(entries, [])

    def _write_pointer(self, entries: dict[str, str], discarded: list[str]) -> None:
        text = json.dumps(Pointer(entries, discarded)._asdict(), indent=2)
        _replace(self.path / POINTER, text + "\n")


def check_file(name: StrPath, overwrite: bool, source: str = "") -> epath.Path:
    """Refuse a path where a file of results cannot go. Call it first, so that no work is lost.

    `source` is the data file, if the results leave out some of its content.
    """
    path = resolve(name)
    if path.exists():
        if source and resolve(source) == path:
            raise InputError(f"{name} holds the data, which would be lost. Choose another name.")
        if path.is_dir() or (is_local(path) and not Path(path).is_file()):
            raise InputError(f"{name} is no plain file. Choose another name.")
        if not overwrite:
            raise InputError(f"{name} exists. Choose another name, or pass --overwrite.")
    return path


def save_file(name: StrPath, content: Content, overwrite: bool) -> None:
    """Save a result that is one file, and so needs no pointer."""
    path = check_file(name, overwrite)
    lock = path.with_name(f".{path.name}.uqflax-lock")
    with _lock(lock, f"Another command is writing {name}"):
        try:
            _replace(check_file(name, overwrite), content)
        finally:
            if is_local(lock):
                lock.unlink(missing_ok=True)


def resolve(name: StrPath) -> epath.Path:
    """An absolute path, which Orbax needs, or a bucket's URL."""
    path = epath.Path(name)
    return path.expanduser().resolve() if is_local(path) else path


def is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def write(path: epath.Path, content: Content) -> None:
    """Write a new file, and wait until it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_local(path):
        path.unlink(missing_ok=True)  # It may be a link, which writing would follow.
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())


def _check_writable(path: epath.Path) -> None:
    if is_local(path):
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is no directory that can be written to. Choose another.")


def _replace(path: epath.Path, content: Content) -> None:
    """Replace a file atomically. A bucket cannot rename, but shows only whole objects."""
    if not is_local(path):
        write(path, content)
        return
    temporary = path.with_name(f".{path.name}.uqflax-new")
    try:
        write(temporary, content)
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise


def _delete(path: epath.Path) -> None:
    if path.is_dir() and not (is_local(path) and Path(path).is_symlink()):
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _lock(path: epath.Path, busy: str) -> Iterator[None]:
    """The system frees the lock when a process dies. A bucket has no such lock.

    A file that stood in for one would outlive a job that is killed, and keep it from resuming.
    """
    with contextlib.ExitStack() as stack:
        if is_local(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(path, timeout=0, fallback_to_soft=False))
            except filelock.Timeout:
                raise InputError(f"{busy}. Wait, or choose another name.") from None
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                warn([f"{path.parent} has no file locks, so let one command at a time save there."])
        yield

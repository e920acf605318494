"""The one way to save, on a disk or in a bucket. docs/workdir.md describes it for users."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import filelock
from etils import epath

from uqflax.errors import InputError

CHECKPOINT, METRICS, PAGE = "checkpoints", "metrics.json", "report.html"
POINTER, LOCK = "uqflax.json", ".lock"
ARRAYS, CELL = rf"{CHECKPOINT}/model-\d+", r"cells/[0-9a-f]{16}\.json"
# A pointer may come from anyone, so it cannot name more than uqflax ever writes.
ENTRY = rf"\.?\w[\w.-]*|{ARRAYS}|{CHECKPOINT}/progress|{CELL}|cells/replacing"
STAGED = r"\.uqflax-\w+/(old|new)-[\w.-]+"  # Only ever read, since its folder may be a link.

Place = str | os.PathLike[str]
Content = str | bytes


class Pointer(NamedTuple):
    """All that belongs to uqflax in a directory, as paths within it."""

    entries: dict[str, str]  # where each lies: under its own name, except during a save
    discarded: list[str]  # to be removed


class Directory:
    """A directory of results. Whenever a kill comes, its pointer names one whole set of them.

    Anyone may read. Only the holder of `locked` may call the methods that write.
    """

    def __init__(self, place: Place):
        self.place, self.path = place, resolve(place)

    def pointer(self) -> Pointer:
        try:
            saved = json.loads((self.path / POINTER).read_bytes())
            entries, discarded = dict(saved["entries"]), list(saved["discarded"])
            places = [at for at in entries.values() if not re.fullmatch(STAGED, at)]
            if all(re.fullmatch(ENTRY, name) for name in (*entries, *places, *discarded)):
                return Pointer(entries, discarded)
        except (FileNotFoundError, NotADirectoryError):
            return Pointer({}, [])
        except (ValueError, TypeError, KeyError):
            pass
        raise InputError(
            f"{self.place} has a {POINTER} that is damaged, or that uqflax did not write. "
            "Remove it, or choose another directory."
        )

    def find(self, name: str) -> epath.Path:
        """Where an entry lies now."""
        return self.path / self.pointer().entries.get(name, name)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Self]:
        """Keep other commands out, and finish any save that was cut short."""
        is_new = not writable(self.path).exists()
        busy = f"Another fit is running in {self.place}, or another command is saving there"
        with _lock(lock := self.path / LOCK, busy):
            self._tidy()
            try:
                yield self
            finally:
                with contextlib.suppress(OSError):  # The next command tries again.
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
            f"{self.place} has a {name} that belongs to no whole uqflax run. "
            "Remove it, or choose another directory."
        )

    def record(self, *names: str) -> None:
        """Own entries that are about to be written in place, such as a log."""
        self.check_unused(names)
        entries, discarded = self.pointer()
        self._point({name: name for name in names} | entries, discarded)

    def reserve(self, name: str) -> None:
        """Own an unused name, whose entry is removed again unless `save` adds it."""
        entries, discarded = self.pointer()
        self._point(entries, [*discarded, name])

    def remove(self, *names: str) -> None:
        """Those that are recorded. They cease to count at once, so none is ever half there."""
        entries, discarded = self.pointer()
        if gone := [name for name in names if entries.pop(name, None)]:
            self._point(entries, discarded + gone)
            self._tidy()

    def save(
        self,
        files: Mapping[str, Content],
        added: Collection[str] = (),
        removed: Collection[str] = (),
    ) -> None:
        """In one step, write or replace files, add reserved entries, and remove recorded ones.

        Old files leave their names before that step and new ones take theirs after it, in order.
        So no name ever shows other results than the pointer does.
        """
        self.reserve(staging := f".uqflax-{uuid.uuid4().hex[:8]}")
        entries, discarded = self.pointer()
        removed = [name for name in removed if name in entries and name not in files]
        shown = (name for name in (*removed, *files) if "/" not in name)
        old = {name: f"{staging}/old-{name}" for name in shown if (self.path / name).exists()}
        new = {name: f"{staging}/new-{name}" for name in files}
        for name, content in files.items():
            write(self.path / new[name], content)
        for name, copy in old.items():
            write(self.path / copy, (self.path / name).read_bytes())
        if old:
            self._point({n: at for n, at in entries.items() if n not in old} | old, discarded)
        for name in reversed(old):
            _delete(self.path / name)
        kept = {n: at for n, at in entries.items() if n not in removed and n not in files}
        discarded = [name for name in discarded if name not in added] + removed
        self._point(kept | {name: name for name in added} | new, discarded)
        self._tidy()

    def _tidy(self) -> None:
        """Put each entry under its own name, and remove what is discarded."""
        entries, discarded = self.pointer()
        elsewhere = {name: at for name, at in entries.items() if at != name}
        for name, at in elsewhere.items():
            with contextlib.suppress(FileNotFoundError):  # Reading reports what is missing.
                write(self.path / name, (self.path / at).read_bytes())
        entries = {name: name for name in entries}
        if elsewhere:
            self._point(entries, discarded)
        for name in discarded:
            _delete(self.path / name)
            if "/" in name and is_local(self.path):
                with contextlib.suppress(OSError):  # Its folder goes too, if that is now empty.
                    Path(self.path, name).parent.rmdir()
        if discarded:
            self._point(entries, [])

    def _point(self, entries: dict[str, str], discarded: list[str]) -> None:
        text = json.dumps(Pointer(entries, discarded)._asdict(), indent=2)
        _replace(self.path / POINTER, text + "\n")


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


def check_file(place: Place, overwrite: bool, source: str = "") -> epath.Path:
    """Refuse a place where a file of results cannot go. Call it first, so that no work is lost.

    `source` is the file that they are made from, if they could not stand in for it.
    """
    path = resolve(place)
    if path.exists():
        if source and resolve(source) == path:
            raise InputError(f"{place} holds the data, which would be lost. Choose another name.")
        if path.is_dir() or (is_local(path) and not Path(path).is_file()):
            raise InputError(f"{place} is no plain file. Choose another name.")
        if not overwrite:
            raise InputError(f"{place} exists. Choose another name, or pass --overwrite.")
    return path


def save_file(place: Place, content: Content, overwrite: bool) -> None:
    """A result that is one file, and so its own pointer."""
    path = check_file(place, overwrite)
    lock = path.with_name(f".{path.name}.uqflax-lock")
    with _lock(lock, f"Another command is writing {place}"):
        try:
            _replace(check_file(place, overwrite), content)
        finally:
            if is_local(lock):
                lock.unlink(missing_ok=True)


def write(path: epath.Path, content: Content) -> None:
    """A new file, which is on the disk before any pointer names it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_local(path):
        path.unlink(missing_ok=True)  # It may be a link, which writing would follow.
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())


def _replace(path: epath.Path, content: Content) -> None:
    """Atomically. A bucket shows an object only once it is whole, and cannot rename."""
    if not is_local(path):
        write(path, content)
        return
    aside = path.with_name(f".{path.name}.uqflax-new")
    try:
        write(aside, content)
        aside.replace(path)
    except OSError:
        aside.unlink(missing_ok=True)
        raise


def _delete(path: epath.Path) -> None:
    if path.is_dir() and not (is_local(path) and Path(path).is_symlink()):
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _lock(path: epath.Path, busy: str) -> Iterator[None]:
    """The system frees the lock when a process dies. A bucket has no such lock."""
    with contextlib.ExitStack() as stack:
        if is_local(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(path, timeout=0))
            except filelock.Timeout:
                raise InputError(f"{busy}. Wait, or choose another name.") from None
        yield

"""A fit's hold on its work directory: whether it may write there, and what it can resume."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import filelock
from etils import epath

from uqflax.engine.devices import greatest, is_first_host, write_once
from uqflax.errors import FitError, InputError
from uqflax.files import CHECKPOINT, Place, is_local, resolve, write_texts
from uqflax.model import workdir
from uqflax.model.workdir import LOG, PROGRESS, UNFINISHED

LOCK = ".lock"
BULKY = ("data", "test data", "columns", "start")  # parts of an origin that no message can quote


class Claim(NamedTuple):
    path: epath.Path
    run_id: str | None  # None if this very run is already finished


@contextlib.contextmanager
def claimed(place: Place, origin: dict[str, Any], overwrite: bool) -> Iterator[Claim]:
    """Hold the directory for the run with this origin. Another run's results are refused."""
    path = resolve(place)
    workdir.holds_run(path)
    is_new = not path.exists()
    with _locked(path, place):
        run_id = _run_id(path, place, origin, overwrite)
        try:
            yield Claim(path, run_id)
        except FitError:  # Resuming would only fail again.
            _remove(path, PROGRESS)
            raise
        except InputError:
            if run_id and not (path / PROGRESS).exists():
                leftovers = () if workdir.holds_run(path) else (CHECKPOINT,)
                _remove(path, *leftovers, LOG, UNFINISHED)
                if is_new and _is_locking(path) and [e.name for e in path.iterdir()] == [LOCK]:
                    path.rmtree()
            raise
        if _unfinished(path).get("origin", origin) == origin:
            _remove(path, UNFINISHED, PROGRESS)  # So half-removed progress is never resumed.


def _run_id(path: epath.Path, place: Place, origin: dict[str, Any], overwrite: bool) -> str | None:
    run_id = _decide(path, place, origin, overwrite)
    is_new = run_id is not None and run_id != _unfinished(path).get("id")
    greatest(0)  # Every host has decided before anything changes.

    def begin() -> None:
        _remove(path, PROGRESS, LOG)
        write_texts(path, {UNFINISHED: json.dumps({"id": run_id, "origin": origin})})

    if is_new:
        write_once(begin)
    return run_id


def _decide(path: epath.Path, place: Place, origin: dict[str, Any], overwrite: bool) -> str | None:
    """The id of the run to resume, a new id, or None if the run is finished."""
    unfinished, is_kept = _unfinished(path), workdir.holds_run(path) and not overwrite
    finished = workdir.read_description(place).get("origin", {}) if is_kept else {}
    if finished == origin and not workdir.was_moving(path):
        return None
    if unfinished.get("origin") == origin:
        return unfinished["id"]
    if is_kept:
        _refuse_another(place, "run", finished, origin)
        return None
    if not overwrite and (stopped := resumable_origin(path)) is not None:
        _refuse_another(place, "unfinished run", stopped, origin)
    return uuid.uuid4().hex[:12]


def resumable_origin(path: epath.Path) -> dict[str, Any] | None:
    """The origin of a stopped run whose progress is here, if there is one."""
    return _unfinished(path).get("origin", {}) if (path / PROGRESS).exists() else None


def _refuse_another(place: Place, what: str, saved: dict, origin: dict[str, Any]) -> None:
    changes = [
        f"its {name} {'differ' if name in BULKY else f'was {saved.get(name)}, not {value}'}"
        for name, value in (dict.fromkeys(saved) | origin).items()
        if saved.get(name) != value
    ]
    if changes:
        raise InputError(
            f"{place} holds a different {what}: {'; '.join(changes[:3])}. "
            "Choose another --workdir, or pass --overwrite."
        )


def _unfinished(path: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads((path / UNFINISHED).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # A passing fault must not restart a run.
        return {}


def _remove(path: epath.Path, *names: str) -> None:
    for entry in (path / name for name in names if is_first_host()):
        if entry.exists():
            entry.rmtree() if entry.is_dir() else entry.unlink()


def _is_locking(path: epath.Path) -> bool:
    return is_first_host() and is_local(path)


@contextlib.contextmanager
def _locked(path: epath.Path, place: Place) -> Iterator[None]:
    """The system frees the lock when a process dies. A bucket has no such lock."""
    with contextlib.ExitStack() as stack:
        is_taken = False
        if _is_locking(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(path / LOCK, timeout=0))
            except filelock.Timeout:
                is_taken = True
        if greatest(is_taken):
            raise InputError(
                f"Another fit is running in {place}. Wait, or choose another --workdir."
            )
        yield

"""Whether a fit may write to its work directory, what it can resume, and what it replaces."""

import dataclasses
import json
import uuid
from collections.abc import Mapping
from typing import Any

from uqflax.data.schema import Schema
from uqflax.engine.devices import greatest, write_once
from uqflax.errors import InputError
from uqflax.files import CELL, Content, Place, write
from uqflax.model import probes, workdir
from uqflax.model.config import Config
from uqflax.model.migration import ADDED, began_in_format_1
from uqflax.model.workdir import (
    CONFIG,
    FIT_ENTRIES,
    LOG,
    NEXT_LOG,
    PROGRESS,
    REPLACING,
    TABLE,
    UNFINISHED,
    Run,
    Workdir,
)

BULKY = ("data", "test data", "columns", "start")  # parts of an origin that no message can quote
ADVICE = "Choose another --workdir, or pass --overwrite."


@dataclasses.dataclass
class Claim:
    """A fit's right to a locked directory. All hosts call each method together."""

    directory: Workdir
    record: dict[str, Any]  # of unfinished.json
    is_resumed: bool
    log: str
    has_begun: bool = False

    def begin(self) -> None:
        """Change the directory for the first time. Until then, a refusal leaves it as it was."""

        def replace_stopped_fit() -> None:
            if not self.is_resumed:
                self.directory.remove(*FIT_ENTRIES, self.log)
            self.directory.record(UNFINISHED, PROGRESS, self.log)
            if not self.is_resumed:
                write(self.directory.path / UNFINISHED, json.dumps(self.record))

        if not self.has_begun:
            write_once(replace_stopped_fit)
            self.has_begun = True

    def give_up(self) -> None:
        """Drop the progress of a fit that would only fail again."""
        if self.has_begun:
            write_once(lambda: self.directory.remove(PROGRESS))

    def finish(self, run: Run, table: str | None, overwrite: bool) -> None:
        """Save the run, with its log. `table` is that of the sweep which it won, if any."""
        files: dict[str, Content] = {} if table is None else {TABLE: table}
        removed = [TABLE, REPLACING] + [LOG] * (self.log != LOG)
        if self.log != LOG and (log := self.directory.path / self.log).exists():
            files[LOG] = log.read_bytes()
        if table is None and (overwrite or self.directory.holds_run()):
            removed += self.directory.names_like(CELL)
        workdir.write(self.directory, run, files, removed)


def claim(
    directory: Workdir, origin: dict[str, Any], config: Config, schema: Schema, overwrite: bool
) -> Claim | None:
    """None if this very run is already finished. Another run's results are refused."""
    place, unfinished, has_run = directory.place, directory.unfinished(), directory.holds_run()
    finished = directory.description().get("origin", {}) if has_run and not overwrite else None
    stopped = directory.resumable_origin()
    log = NEXT_LOG if has_run else LOG
    greatest(0)  # Every host has looked before anything changes.
    if finished == origin:
        if unfinished.get("origin") == origin:
            write_once(lambda: directory.remove(*FIT_ENTRIES))
        return None
    if unfinished.get("origin") == origin:
        if probes.starts_as_before(config, schema, unfinished.get("outputs")):
            # A fit that format 1 began has no outputs, and has always written to LOG.
            return Claim(directory, unfinished, True, log if "outputs" in unfinished else LOG)
        if stopped is not None and not overwrite:
            raise InputError(
                f"{place} holds a different unfinished run: its network has the same name, but "
                f"gave other outputs. {ADVICE}"
            )
    if finished is not None:
        raise _another(place, "run", finished, origin)
    if stopped is not None and not overwrite:
        raise _another(place, "unfinished run", stopped, origin)
    outputs = probes.first_outputs(config, schema)
    record = {"id": uuid.uuid4().hex[:12], "origin": origin, "outputs": outputs}
    return Claim(directory, record, False, log)


def check_room(directory: Workdir, overwrite: bool) -> None:
    """Refuse to save a model over another run, finished or not, unless asked to."""
    if (directory.holds_run() or directory.resumable_origin()) and not overwrite:
        raise InputError(
            f"{directory.place} already holds a run. Choose another, or pass --overwrite."
        )


def save(directory: Workdir, run: Run) -> None:
    """A model by itself. The log and the sweep that are here stay only if they trained it."""
    earlier = directory.read_json(CONFIG).get("origin", {})
    is_same = bool(earlier) and _training(earlier) == _training(run.description["origin"])
    others = LOG, TABLE, REPLACING, *directory.names_like(CELL)
    workdir.write(directory, run, {}, () if is_same else others)


def _training(origin: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in origin.items() if name != "recalibration"}


def _another(place: Place, what: str, saved: dict, origin: dict[str, Any]) -> InputError:
    saved, origin = (ADDED | each if began_in_format_1(each) else each for each in (saved, origin))
    changes = [
        f"its {name} {'differ' if name in BULKY else f'was {saved.get(name)}, not {value}'}"
        for name, value in (dict.fromkeys(saved) | origin).items()
        if saved.get(name) != value
    ]
    return InputError(f"{place} holds a different {what}: {'; '.join(changes[:3])}. {ADVICE}")

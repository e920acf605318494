"""The finished cells of a sweep, in its work directory."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from uqflax.data.schema import Schema
from uqflax.engine.devices import write_once
from uqflax.errors import InputError
from uqflax.files import CELL, write
from uqflax.model import Config, probes
from uqflax.model.claim import ADVICE
from uqflax.model.migration import began_in_format_1, format_1_origin
from uqflax.model.workdir import CELLS, REPLACING, TABLE, Workdir

Result = dict[str, Any]  # "log_prob" for each validation row, or a "failure"


def key_of(origin: dict[str, Any], selection_fraction: float) -> str:
    text = json.dumps([format_1_origin(origin), selection_fraction], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class CellStore:
    """For a locked directory. Without one, it holds nothing."""

    def __init__(self, directory: Workdir | None, overwrite: bool):
        self.directory, self.overwrite = directory, overwrite
        entries = directory.pointer().entries if directory else {}
        # A key holds a network's name but not all its code, so overwriting reuses no earlier cell.
        self._is_stale = overwrite and REPLACING not in entries
        names = directory.names_like(CELL) if directory and not self._is_stale else []
        read = {name: directory.read_json(name) for name in names} if directory else {}
        self._saved = {PurePath(name).stem: cell for name, cell in read.items() if "origin" in cell}

    def format_1_origins(self) -> dict[str, dict[str, Any]]:
        """By key."""
        origins = {key: cell["origin"] for key, cell in self._saved.items()}
        return {key: origin for key, origin in origins.items() if began_in_format_1(origin)}

    def restore(
        self, configs: Mapping[str, Config], schema: Schema, fraction: float
    ) -> tuple[dict[str, Result], set[str]]:
        """The finished cells, and the earlier winners among them, which a better one replaces."""
        if (directory := self.directory) is None:
            return {}, set()
        results = {key: self._saved[key] for key in configs if key in self._saved}
        is_same = all(
            probes.starts_as_before(configs[key], schema, result.get("outputs"))
            for key, result in results.items()
        )
        if self.overwrite:
            self._is_stale |= not is_same
            return results if is_same else {}, set()
        if not is_same:
            raise InputError(
                f"{directory.place} holds a different sweep: its network has the same name, but "
                f"gave other outputs. {ADVICE}"
            )
        has_model = directory.holds_run()
        finished = directory.description().get("origin", {}) if has_model else None
        origins = finished, directory.resumable_origin()
        earlier = {key_of(origin, fraction) for origin in origins if origin is not None}
        is_foreign = (directory.path / TABLE).exists() and TABLE not in directory.pointer().entries
        if earlier - results.keys() or is_foreign:
            raise InputError(
                f"{directory.place} holds results that are no part of this sweep. {ADVICE}"
            )
        return results, earlier

    def keep(self, results: dict[str, Result]) -> None:
        def write_cells(directory: Workdir) -> None:
            if self._is_stale:
                directory.remove(*directory.names_like(CELL))
                directory.record(REPLACING)
            directory.record(*map(_name, results))
            for key, result in results.items():
                write(directory.path / _name(key), json.dumps(result))

        if directory := self.directory:
            write_once(lambda: write_cells(directory))
            self._is_stale = False

    def end_replacing(self) -> None:
        if directory := self.directory:
            write_once(lambda: directory.remove(REPLACING))


def _name(key: str) -> str:
    return f"{CELLS}/{key}.json"

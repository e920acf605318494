"""The finished cells of a sweep, in its work directory."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from uqflax.errors import InputError
from uqflax.files import resolve, write_texts
from uqflax.model.claim import resumable_origin
from uqflax.model.fitting import Saving
from uqflax.model.workdir import holds_run, read_description

CELLS, TABLE = "cells", "sweep.csv"
REPLACING = "replacing"  # among the cells, until a sweep that overwrites has ended
Result = dict[str, Any]  # "log_prob" for each validation row, or a "failure"


def key_of(origin: dict[str, Any], selection_fraction: float) -> str:
    text = json.dumps([origin, selection_fraction], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def restore(saving: Saving, keys: Iterable[str], fraction: float) -> tuple[dict, set[str]]:
    """The finished cells, and the earlier winners among them, which a better one may replace."""
    if not saving.workdir:
        return {}, set()
    place, path = saving.workdir, resolve(saving.workdir)
    has_model = holds_run(place)
    if saving.overwrite and not (path / CELLS / REPLACING).exists():
        # A key holds a network's name but not its code, so no earlier cell may be reused later.
        for file in list((path / CELLS).glob("*.json")) if (path / CELLS).exists() else []:
            if re.fullmatch("[0-9a-f]{16}", file.stem):
                file.unlink()
        write_texts(path / CELLS, {REPLACING: ""})
    results = {}
    for key in keys:
        with contextlib.suppress(FileNotFoundError, ValueError):  # A damaged cell is fitted again.
            results[key] = json.loads((path / CELLS / f"{key}.json").read_bytes())
    if saving.overwrite:
        return results, set()
    finished = read_description(place).get("origin", {}) if has_model else None
    earlier = {key_of(o, fraction) for o in (finished, resumable_origin(path)) if o is not None}
    if earlier - results.keys() or ((path / TABLE).exists() and not has_model):
        raise InputError(
            f"{place} holds results that are no part of this sweep. "
            "Choose another --workdir, or pass --overwrite."
        )
    return results, earlier


def keep(saving: Saving, results: dict[str, Result]) -> None:
    if saving.workdir:
        texts = {f"{key}.json": json.dumps(result) for key, result in results.items()}
        write_texts(resolve(saving.workdir) / CELLS, texts)


def end_replacing(saving: Saving) -> None:
    if saving.workdir:
        (resolve(saving.workdir) / CELLS / REPLACING).unlink(missing_ok=True)

"""Runs of earlier formats. Each keeps the reading, splits, scaling and sets that it began with."""

import contextlib
import re
from collections.abc import Collection
from typing import Any

from uqflax.data.dataset import Dataset
from uqflax.data.schema import Schema
from uqflax.errors import InputError
from uqflax.model.config import Config
from uqflax.model.provenance import Provenance, provenance_of
from uqflax.tables import kinds
from uqflax.tables.names import words_of
from uqflax.tables.roles import find_sentinels

# The options that format 1 did not have, with the values that do as it did.
ADDED: dict[str, Any] = {
    "independent": True,
    "groups": None,
    "time_ordered": False,
    "robust": False,
    "sets": "marginal",
}
# The names that format 1 left out unasked too.
IDENTIFIER = re.compile(
    r"(.* )?(id|uuid|seed)|id .*"
    r"|(sample|run|row|case|record|serial|sim|simulation|obs|observation|trial|subject|job)"
    r" ?(number|num|no|nr|index|idx|id|#)"
)
# How formats 1 and 2 began the note that calibration added.
CALIBRATION_NOTES = "No temperature was fitted", "The temperature hit a bound"


def migrated(description: dict[str, Any]) -> dict[str, Any]:
    """A saved description in today's format. Arrays that earlier formats lack are optional."""
    if description["uqflax_format"] < 2:
        config = description["config"]
        added = {
            "splits": config["splits"] | {"independent": ADDED["independent"]},
            "scaling": config["scaling"] | {"robust": ADDED["robust"]},
            "sets": ADDED["sets"],
        }
        description = description | {"config": config | added, "ruled_out": []}
    if "calibration_note" not in description:
        notes = description["notes"]
        note = next((note for note in notes if note.startswith(CALIBRATION_NOTES)), None)
        others = [other for other in notes if other != note]
        description = description | {"notes": others, "calibration_note": note}
    return description


def as_begun(
    config: Config,
    data: Dataset,
    test: Dataset | None,
    start: Any,
    finished: Provenance | None,
    stopped: Provenance | None,
    overwrite: bool,
) -> tuple[Config, Dataset, Dataset | None]:
    """Repeated on a finished or stopped run of an earlier format, a call means what it did then."""
    old = [saved for saved in (finished, stopped) if saved and meant_otherwise(saved, data)]
    if not old:
        return config, data, test
    old_config, (old_data, old_test) = (
        config_as_then(config, old[-1]),
        data_as_then(data, test, old[-1]),
    )
    resolved = old_config.resolve(old_data, [old_config.split(old_data, test is not None)])
    is_same = as_saved(provenance_of(resolved, old_data, old_test, start), old) in old
    # If it will be refused anyway, the message should name only what the user has changed.
    is_refused = not overwrite and stopped in (None, *old)
    return (old_config, old_data, old_test) if is_same or is_refused else (config, data, test)


def repeats(
    config: Config,
    data: Dataset,
    test: Dataset | None,
    finished: Provenance | None,
    stopped: Provenance | None,
    overwrite: bool,
) -> bool:
    """Whether a call with no method is that of a saved ensemble, the default up to format 3."""
    method = config.to_json()["method"]
    old = [saved for saved in (finished, stopped) if saved and saved.get("method") == method]
    if not (old and overwrite):  # If it is refused, the message names only what has changed.
        return bool(old) and stopped in (None, *old)
    config, data, test = as_begun(config, data, test, None, finished, stopped, overwrite)
    resolved = config.resolve(data, [config.split(data, test is not None)])
    return as_saved(provenance_of(resolved, data, test, None), old) in old


def as_saved(provenance: Provenance, saved: Collection[Provenance | None]) -> Provenance:
    """A run keeps its provenance when it is resumed or saved again, whatever the format is then."""
    return old if (old := format_1_provenance(provenance)) in saved else provenance


def began_in_format_1(provenance: Provenance) -> bool:
    return bool(provenance) and "sets" not in provenance


def format_1_provenance(provenance: Provenance) -> Provenance:
    """What format 1 would have recorded of this run, and any options that it could not."""
    return {name: value for name, value in provenance.items() if (name, value) not in ADDED.items()}


def meant_otherwise(saved: Provenance, data: Dataset) -> bool:
    """Whether the call that made this run would make another today."""
    return began_in_format_1(saved) or (data.schema.is_raw and not _schema(saved, data).is_raw)


def config_as_then(config: Config, saved: Provenance) -> Config:
    if not began_in_format_1(saved):
        return config
    is_open = config.splits.groups is None and not config.splits.time_ordered
    return config.replace(
        splits=config.splits.replace(independent=is_open),
        scaling=config.scaling.replace(robust=ADDED["robust"]),
        sets=ADDED["sets"],
    )


def data_as_then(
    data: Dataset, test: Dataset | None, saved: Provenance
) -> tuple[Dataset, Dataset | None]:
    """As that run read them, in all that the reader decided and the user did not."""
    with contextlib.suppress(InputError):  # Data that cannot be read so are another run's.
        # Formats 1 and 2 turned all inputs into floats.
        schema = _schema(saved, data) if data.schema.is_raw else _format_1_schema(saved, data)
        if schema != data.schema:
            return data.reread(schema), test and test.reread(schema)
    return data, test


def _schema(saved: Provenance, data: Dataset) -> Schema:
    today = data.schema
    return Schema.from_json(saved["columns"], reading=today.reading, is_flat=today.is_flat)


def _format_1_schema(saved: Provenance, data: Dataset) -> Schema:
    then, schema = _schema(saved, data), data.schema
    if schema.numbered and then.classes:  # Format 1 sorted even these by name.
        schema = schema.replace(classes=then.classes, numbered=False)
    if not then.is_table or _roles(then, _new_identifiers(data)) != _roles(schema, ()):
        return schema
    used = {feature.name for feature in then.features}
    left_out = {name: why for name, why in schema.left_out.items() if name not in used}
    schema = schema.replace(features=then.features, left_out=left_out)
    reading = schema.reading.replace(missing=schema.reading.missing or _sentinels(data, schema))
    return schema.replace(reading=reading)


def _new_identifiers(data: Dataset) -> list[str]:
    """Columns such as kepid, which are left out today and were features in format 1."""
    found = [name for name, why in data.schema.left_out.items() if why == kinds.IDENTIFIER]
    return [name for name in found if not IDENTIFIER.fullmatch(words_of(name))]


def _roles(schema: Schema, ignored: Collection[str]) -> tuple:
    features = [(f.name, f.categories) for f in schema.features if f.name not in ignored]
    return features, schema.targets, schema.errors


def _sentinels(data: Dataset, schema: Schema) -> tuple[str, ...]:
    """Format 1 looked for them in typed columns too."""
    names = schema.numeric_names
    return tuple(find_sentinels(data.table, [n for n in names if n not in data.table.unnamed]))

"""Runs of format 1, which keep the columns, splits, scaling and sets that they began with."""

import contextlib
import dataclasses
import re
from collections.abc import Collection
from typing import Any

from uqflax.data.dataset import Dataset, inputs
from uqflax.data.names import words_of
from uqflax.data.reading import Reading
from uqflax.data.schema import Schema
from uqflax.data.sentinels import find_sentinels
from uqflax.errors import InputError
from uqflax.model.config import Config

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


def migrated(description: dict[str, Any]) -> dict[str, Any]:
    """A saved description in today's format. Arrays that format 1 lacks are optional."""
    if description["uqflax_format"] > 1:
        return description
    config = description["config"]
    added = {
        "splits": config["splits"] | {"independent": ADDED["independent"]},
        "scaling": config["scaling"] | {"robust": ADDED["robust"]},
        "sets": ADDED["sets"],
    }
    return description | {"config": config | added, "ruled_out": []}


def began_in_format_1(origin: dict[str, Any]) -> bool:
    """A run keeps its origin when it is resumed or saved again, whatever the format is then."""
    return bool(origin) and "sets" not in origin


def format_1_origin(origin: dict[str, Any]) -> dict[str, Any]:
    """What format 1 would have recorded of this run, and any options that it could not."""
    return {name: value for name, value in origin.items() if (name, value) not in ADDED.items()}


def format_1_data(
    data: Dataset, test: Dataset | None, origin: dict[str, Any]
) -> tuple[Dataset, Dataset | None]:
    """As that run read them, in all that the reader decided and the user did not."""
    saved = Schema.from_json(origin["columns"])
    with contextlib.suppress(InputError):  # Data that cannot be read so are another run's.
        if data.schema.numbered and saved.classes:  # Format 1 sorted even these by name.
            data, test = data.in_order_of(saved.classes), test and test.in_order_of(saved.classes)
        if not saved.shape and _roles(saved, _new_identifiers(data)) == _roles(data.schema, ()):
            used = {feature.name for feature in saved.features}
            left_out = {name: why for name, why in data.schema.left_out.items() if name not in used}
            schema = dataclasses.replace(data.schema, features=saved.features, left_out=left_out)
            reading = data.reading.replace(missing=data.reading.missing or _sentinels(data, schema))
            if (schema, reading) != (data.schema, data.reading):
                return _read_as(data, schema, reading), test and _read_as(test, schema, reading)
    return data, test


def _new_identifiers(data: Dataset) -> list[str]:
    """Columns such as kepid, which are left out today and were features in format 1."""
    found = [name for name, why in data.schema.left_out.items() if why == "identifier"]
    return [name for name in found if not IDENTIFIER.fullmatch(words_of(name))]


def _roles(schema: Schema, ignored: Collection[str]) -> tuple:
    features = [(f.name, f.categories) for f in schema.features if f.name not in ignored]
    return features, schema.targets, schema.errors


def _sentinels(data: Dataset, schema: Schema) -> tuple[str, ...]:
    """Format 1 looked for them in typed columns too."""
    names = [feature.name for feature in schema.features if feature.categories is None]
    names += () if schema.classes else schema.targets
    return tuple(find_sentinels(data.table, [n for n in names if n not in data.table.unnamed]))


def _read_as(data: Dataset, schema: Schema, reading: Reading) -> Dataset:
    notation = dataclasses.replace(data.table.notation, missing=reading.missing)
    table = dataclasses.replace(data.table, notation=notation)
    x, y = inputs(schema, table), schema.target_values(table)
    return dataclasses.replace(data, schema=schema, reading=reading, table=table, x=x, y=y)


def format_1_config(config: Config) -> Config:
    """What the same command or call meant in format 1."""
    is_open = config.splits.groups is None and not config.splits.time_ordered
    return config.replace(
        splits=config.splits.replace(independent=is_open),
        scaling=config.scaling.replace(robust=ADDED["robust"]),
        sets=ADDED["sets"],
    )

"""Runs of format 1, which keep the splits, scaling and sets that they began with."""

import contextlib
from typing import Any

from uqflax.data.dataset import Dataset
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
    """With the classes in that run's order, since format 1 sorted even numbered ones by name."""
    if data.schema.numbered and (classes := origin["columns"]["classes"]):
        with contextlib.suppress(InputError):  # Other classes make it another run.
            return data.in_order_of(classes), test and test.in_order_of(classes)
    return data, test


def format_1_config(config: Config) -> Config:
    """What the same command or call meant in format 1."""
    is_open = config.splits.groups is None and not config.splits.time_ordered
    return config.replace(
        splits=config.splits.replace(independent=is_open),
        scaling=config.scaling.replace(robust=ADDED["robust"]),
        sets=ADDED["sets"],
    )

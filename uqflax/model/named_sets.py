"""Further sets that a model is scored on: shifted ones with targets, and unfamiliar ones."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.inputs import num_rows
from uqflax.data.schema import Schema
from uqflax.data.sources import Source
from uqflax.data.splits import NO_ROWS, Split
from uqflax.data.targets import EVERY, Targets
from uqflax.data.tfds import ADDRESS, _tfds
from uqflax.errors import FitError, InputError, warn
from uqflax.model.config import Config
from uqflax.model.evaluate import split_of_new_rows
from uqflax.model.predictor import Predictor
from uqflax.model.run_files import digest_of
from uqflax.model.shifts import SHIFTS, Shifted
from uqflax.model.train import check_targets_for
from uqflax.options import Options, option
from uqflax.tables.reader import as_table

TEST = "test"  # the name and the kind of the test rows, among the sets
# TFDS's corrupted sets, each with the split that is scored.
CORRUPTED = {
    "cifar10_corrupted": "test",
    "mnist_corrupted": "test",
    "imagenet2012_corrupted": "validation",
}
BUILT_IN = re.compile(rf"(?P<shift>{'|'.join(SHIFTS)})(:(?P<severity>.*))?")
GRADED = re.compile(r"(?P<shift>.+)_(?P<severity>\d+(\.\d+)?)")


class Sets(Options):
    shifted: Any = option(
        None,
        "Further sets with targets to score, as in 'noisy=n.npz,rotate,blur:2': anything that "
        f"--data names, or the test images under {', '.join(SHIFTS)} at severity 1 to 5.",
    )
    ood: Any = option(
        None, "Sets of unfamiliar inputs to tell from the test rows, as in 'mnist=m.npz'."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class NamedSet:
    """A set that has been checked. It holds no rows, since there may be a hundred such sets."""

    name: str
    kind: str  # "shifted" or "ood"
    shift: str | None  # with `severity`, its place in a series of sets
    severity: float | None
    digest: str  # of its rows; or of a built-in shift, whatever the test rows are
    read: Callable[[], Dataset] | None = None  # None for a built-in shift

    @property
    def is_built_in(self) -> bool:
        return self.read is None

    def open(self, data: Dataset, split: Split) -> tuple[Dataset, Split]:
        """This set and the split whose `test` it is, given the same of the test rows."""
        if self.read is None:
            assert self.shift and self.severity
            return Shifted.of(data, self.shift, int(self.severity)), split
        own = self.read()
        if self.kind == "ood":
            return own, Split(NO_ROWS, NO_ROWS, own.usable)
        return own, split_of_new_rows(split.options, own)

    def doubts(self, predictor: Predictor, data: Dataset) -> list[str]:
        """What may flatter the scores of this set, as `open` gave it."""
        # A corruption may rightly change the contrast.
        notes = [] if self.severity else predictor.scale_notes(data.x)
        trained = predictor.row_hashes[predictor.split.train]
        has_own_targets = self.kind == "shifted" and not self.is_built_in  # Hashes cover those.
        if has_own_targets and (seen := np.isin(data.row_hashes, trained).sum()):
            notes.append(f"{seen:,} of the {len(data):,} rows also trained the model.")
        return [f"In the set {self.name!r}: {note}" for note in notes]


def read_sets(
    schema: Schema,
    shifted: Any = None,
    ood: Any = None,
    source: Source | None = None,
    configs: Sequence[Config] = (),
) -> list[NamedSet]:
    """Read each set once, to refuse a bad one before any training.

    Args:
        shifted, ood: Each a dict by name, the text of its flag, or a list of that text's items.
        source: Its `data_dir` and `image_size` apply to every set.
        configs: Those whose likelihoods must take the targets of every set.
    """
    sets: dict[str, NamedSet] = {}
    for kind, given in ("shifted", shifted), ("ood", ood):
        for label, whole in _items(kind, given):
            for name, value in _members(label, whole):
                if name in (TEST, *sets):
                    raise InputError(f"Two sets are called {name!r}. Rename one, as in NAME=FILE.")
                with blaming(kind, name):
                    sets[name] = _checked(name, kind, value, schema, source or Source(), configs)
    return list(sets.values())


def _items(kind: str, given: Any) -> Iterator[tuple[str | None, Any]]:
    """Each value, with its name if it has one."""
    if isinstance(given, Mapping):
        for name, value in given.items():
            if not isinstance(name, str) or not name.strip():
                raise InputError(f"The names in {kind} must be text, not {name!r}.")
            yield name, os.fspath(value) if isinstance(value, os.PathLike) else value
        return
    items = given.split(",") if isinstance(given, str) else () if given is None else given
    for item in items if isinstance(items, list | tuple) else [items]:
        if isinstance(item, os.PathLike):
            yield None, os.fspath(item)
        elif not isinstance(item, str):
            raise InputError(f"{kind} takes a dict of sets by name, as in {{'far': (x, y)}}.")
        elif named := re.fullmatch(r"([^/=]+)=(.*)", item := item.strip(), re.S):
            yield named[1].strip(), named[2].strip()
        elif item:
            yield None, item


def _members(name: str | None, value: Any) -> Iterator[tuple[str, Any]]:
    """The sets that one value stands for, each with its name."""
    if not isinstance(value, str):
        yield str(name), value
    elif value in SHIFTS:
        for severity in range(1, len(SHIFTS[value]) + 1):
            yield f"{name or value}_{severity}", f"{value}:{severity}"
    elif BUILT_IN.fullmatch(value):
        yield name or value.replace(":", "_"), value
    elif value.startswith("tfds:") and (parts := ADDRESS.fullmatch(value.removeprefix("tfds:"))):
        path, colon, version = parts["name"].partition(":")
        builder, _, config = path.partition("/")
        split = parts["split"] or CORRUPTED.get(builder)
        rest = f"{colon}{version}{f':{split}' if split else ''}"
        if builder in CORRUPTED and not config:
            for each in _tfds().builder_cls(builder).BUILDER_CONFIGS:
                own = f"{name}_{each.name}" if name else each.name
                yield own, f"tfds:{builder}/{each.name}{rest}"
        else:
            yield name or (config if builder in CORRUPTED else builder), f"tfds:{path}{rest}"
    else:
        yield name or PurePath(value).stem, value


def _checked(
    name: str, kind: str, value: Any, schema: Schema, source: Source, configs: Sequence[Config]
) -> NamedSet:
    if isinstance(value, str) and (built_in := BUILT_IN.fullmatch(value)):
        _check_built_in(kind, schema, *built_in.group("shift", "severity"))
        return NamedSet(name, kind, built_in["shift"], float(built_in["severity"]), value)

    def read() -> Dataset:
        given = value if isinstance(value, tuple) else (value,)
        if isinstance(value, str):
            given = source.replace(data=value).open(schema.reading, schema)
        return _unlabelled(schema, given[0]) if kind == "ood" else Dataset.read_like(schema, *given)

    data = read()
    warn(f"In the set {name!r}: {note}" for note in data.notes)
    if kind == "ood":
        return NamedSet(name, kind, None, None, data.fingerprint, read)
    for config in configs:
        check_targets_for(config, data)
    corruption = re.match(r"tfds:\w+_corrupted/(\w+)", value) if isinstance(value, str) else None
    graded = GRADED.fullmatch(name) or (corruption and GRADED.fullmatch(corruption[1]))
    shift, severity = (graded["shift"], float(graded["severity"])) if graded else (None, None)
    return NamedSet(name, kind, shift, severity, _digest(data, configs), read)


def _digest(data: Dataset, configs: Sequence[Config]) -> str:
    """Of the rows, and of any column of groups, which decides their standard errors."""
    if not (configs and isinstance(configs[0].splits.groups, str)):
        return data.fingerprint
    clusters = split_of_new_rows(configs[0].splits, data).dependence.clusters(data.usable)
    return digest_of([data.fingerprint.encode(), clusters.astype("<i8").tobytes()])


def _check_built_in(kind: str, schema: Schema, shift: str, severity: str) -> None:
    if kind == "ood":
        raise InputError(f"{shift} keeps the targets, so give it among the shifted sets.")
    if not schema.is_image:
        raise InputError(f"{shift} takes images, (rows, height, width, channels). Name a file.")
    if shift == "rotate" and schema.positions:
        raise InputError("rotate would move the pixels away from their targets. Name a file.")
    if severity not in map(str, range(1, len(SHIFTS[shift]) + 1)):
        raise InputError(f"A severity is 1 to {len(SHIFTS[shift])}, not {severity!r}.")


def _unlabelled(schema: Schema, x: Any) -> Dataset:
    """A data set whose schema has no targets. Its `y` only says which positions are masked."""
    if isinstance(x, Dataset):
        inputs = x.x
    else:
        inputs, _ = schema.read_inputs(x)
    y = np.zeros((num_rows(inputs), *schema.positions, 1))
    if schema.positions:
        if lacking := [m for m in schema.masks if m != EVERY and not m.startswith("x[")]:
            raise InputError(
                f"The fit's positions were masked by {lacking[0]}, which unfamiliar inputs lack. "
                "Mask them with x['mask'] alone."
            )
        mask = True if EVERY in schema.masks else None
        y[~Targets.read(y, schema.positions, mask, inputs).counts] = np.nan
    return Dataset(schema.replace(targets=()), as_table(np.zeros(len(y))), inputs, y, None)


@contextlib.contextmanager
def blaming(kind: str, name: str) -> Iterator[None]:
    """Name the set in any error."""
    try:
        yield
    except (InputError, FitError) as error:
        raise type(error)(f"In the {kind} set {name!r}: {error}") from None

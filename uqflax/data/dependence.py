"""Which rows of a data set depend on each other: as the user says, or as the rows show."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.data.arrays import as_array, require_same_rows
from uqflax.data.dataset import Dataset
from uqflax.data.dates import dates_of
from uqflax.data.names import find_columns
from uqflax.data.repeats import find_repeats, numbered
from uqflax.data.roles import ASKED
from uqflax.data.serial import Serial, examine, few_outcomes, stretches
from uqflax.errors import InputError

MIN_GROUPS = 5  # Fewer that were found unasked are counted by the verdict, but not held out.
BLOCK_ROWS, FEWEST_BLOCKS, MOST_BLOCKS = 50, 20, 200
CUT_REACH = 64  # rows. A block may end this far from its place, where the inputs jump.
FEW_PAIRS = 0.1  # for each row. Repeats as rare as this move a standard error by under 5%.
MOST_KEYS = 256  # inputs that are searched for a sort


class Dependence(NamedTuple):
    """Each array is (rows given,), and says nothing of a row that has no target."""

    groups: np.ndarray | None = None  # equal for repeats, or for the user's groups
    blocks: np.ndarray | None = None  # equal for rows that no split parts: groups, or runs in time
    times: np.ndarray | None = None  # along which errors may be correlated; None after a sort
    is_time_ordered: bool = False  # The latest rows are to be held out.
    is_serial: bool = False  # Errors were found to depend on the order.
    notes: tuple[str, ...] = ()  # what was found unasked

    @classmethod
    def of(cls, data: Dataset, groups: Any = None, time_ordered: bool = False) -> Self:
        """`groups` is a column's name, or a label for each row. The rest is looked for."""
        rows, notes = data.usable, []
        group = None if groups is None else _given_groups(data, groups)
        if group is None and not time_ordered:
            group, notes = _repeats(data)
        counted = rows if group is None else rows[numbered(group)[1]]
        name, times, serial = _order(data, counted, time_ordered)
        if group is not None and time_ordered and (np.diff(_by_time(group, times[rows])) < 0).any():
            raise InputError("Time-ordered splits need each group's rows together. Sort them.")
        blocks = group if groups is not None or len(counted) >= MIN_GROUPS else None
        if serial.is_dependent or time_ordered:
            runs = _blocks(data, counted, times)
            blocks = runs if group is None else runs[group]
            if not time_ordered:
                notes.append(
                    f"Rows that are close in {name} have like errors, so rows are held out in "
                    f"{runs.max() + 1} blocks. To test on the latest, pass --time_ordered. "
                    "If new rows will be mixed in among these, pass --independent."
                )
                group = group if serial.is_telling else blocks
        return cls(
            groups=_for_all_rows(data, group),
            blocks=_for_all_rows(data, blocks),
            times=times if serial.is_telling or time_ordered else None,
            is_time_ordered=time_ordered,
            is_serial=serial.is_dependent,
            notes=tuple(notes),
        )

    def of_rows(self, rows: np.ndarray) -> dict[str, Any]:
        """The `units` and `times` of an `Evidence` about these rows."""
        arrays = {"units": self.groups, "times": self.times}
        return {name: None if values is None else values[rows] for name, values in arrays.items()}

    def clusters(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) numbers from 0, equal for rows that a standard error must count as one."""
        labels = self.blocks if self.is_serial else self.groups
        return np.arange(len(rows)) if labels is None else numbered(labels[rows])[0]

    def matters(self, rows: np.ndarray) -> bool:
        """Whether enough of these rows share a cluster to move a score or its standard error."""
        clusters = self.clusters(rows)
        return bool(np.bincount(clusters)[clusters].mean() > 1 + FEW_PAIRS)

    def block_numbers(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) from 0, in order of appearance. An independent row is a block of its own."""
        return np.arange(len(rows)) if self.blocks is None else numbered(self.blocks[rows])[0]

    def block_count(self, rows: np.ndarray) -> int:
        return len(rows) if self.blocks is None else len(pd.unique(self.blocks[rows]))

    def moments(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) the rank in time, from 0, which a group's rows share, and those of one date."""
        assert self.times is not None
        times = self.times[rows]
        if self.groups is not None:
            times = pd.Series(times).groupby(self.groups[rows]).transform("min").to_numpy()
        return np.unique(times, return_inverse=True)[1]

    def shuffled(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The rows in a random order, in which each block's are adjacent."""
        rows = rng.permutation(rows)
        if self.blocks is None or not len(rows):
            return rows
        block = self.block_numbers(rows)
        return rows[np.argsort(rng.permutation(block.max() + 1)[block], kind="stable")]


INDEPENDENT = Dependence()


def _for_all_rows(data: Dataset, values: np.ndarray | None) -> np.ndarray | None:
    """From (usable rows,)."""
    if values is None:
        return None
    spread = np.full(len(data.x), -1)
    spread[data.usable] = values
    return spread


def _given_groups(data: Dataset, groups: Any) -> np.ndarray:
    """(usable rows,) counted from 0 in order of appearance."""
    if isinstance(groups, str):
        (name,) = find_columns([groups], data.table.names)
        if name in (*(feature.name for feature in data.schema.features), *data.schema.targets):
            raise InputError(f"{name!r} sets the groups, so it can be no feature or target.")
        codes = data.table.labels(name).codes
    else:
        require_same_rows(x=data.table.index, groups=groups)
        labels = as_array(groups, "groups")
        if labels.shape != (len(data.x),):
            raise InputError(f"groups has shape {labels.shape}. Make it ({len(data.x)},).")
        codes = pd.factorize(labels)[0]
    if len(lost := data.usable[codes[data.usable] < 0]):
        raise InputError(f"The group is missing in {data.table.where(lost[0])}. Fill it in.")
    return numbered(codes[data.usable])[0]


def _repeats(data: Dataset) -> tuple[np.ndarray | None, list[str]]:
    """(usable rows,) group numbers and a note on them, if any inputs repeat."""
    schema, rows = data.schema, data.usable
    is_label = np.array([feature.categories is not None for feature in schema.features], bool)

    def codes_of(chosen: np.ndarray) -> np.ndarray:
        frame = schema.frame(data.x[chosen])
        pairs = zip(frame, is_label, strict=True)
        return np.column_stack([frame[n].factorize()[0] if is_ else frame[n] for n, is_ in pairs])

    group, are_near = find_repeats(
        data.x,
        rows,
        data.input_hashes,
        _outcomes(data, rows),
        None if schema.shape else (codes_of, is_label),
    )
    sizes = np.bincount(group)
    if len(sizes) == len(rows):
        return None, []
    did = "Each stays on one side of every split, and" if len(sizes) >= MIN_GROUPS else "Each"
    return group, [
        f"{sizes[sizes > 1].sum():,} rows have {'nearly ' * are_near}the same inputs as another, "
        f"so the {len(rows):,} rows make {len(sizes):,} groups. {did} counts once in the verdict. "
        "If new rows will repeat these inputs, pass --independent."
    ]


def _order(data: Dataset, rows: np.ndarray, is_given: bool) -> tuple[str, np.ndarray, Serial]:
    """The order that matters, of a date column or of the file: its name, times and finding."""
    unasked = [name for name, why in data.schema.left_out.items() if why not in ASKED]
    dates = {repr(name): dates_of(data.table, name) for name in unasked}
    orders = {n: t for n, t in dates.items() if t is not None and _are_times(t[rows])}
    in_file = {"the file's order": np.arange(len(data.x), dtype=float)}
    if is_given:  # With several dates, only the file can say which is meant.
        orders = orders if len(orders) == 1 else in_file
    findings = []
    for name, times in (orders if is_given else orders | in_file).items():
        # A row with no date follows the one above it.
        times = pd.Series(times).ffill().bfill().to_numpy()
        findings.append((name, times, _examined(data, rows, times[rows])))
        if findings[-1][2].is_dependent:
            return findings[-1]
    return findings[0]


def _are_times(times: np.ndarray) -> bool:
    return bool(np.isnan(times).mean() < 0.5 and np.nanmin(times) < np.nanmax(times))


def _examined(data: Dataset, rows: np.ndarray, times: np.ndarray) -> Serial:
    if not (np.diff(times) > 0).all():  # The file's order, which may be a sort, must break no tie.
        shuffle = np.random.default_rng(0).permutation(len(rows))
        rows = rows[shuffle[np.argsort(times[shuffle])]]
    if data.schema.classes:
        labels = data.y[rows, 0].astype(int)
        by_chance = 1 - np.sum((np.bincount(labels) / len(rows)) ** 2)
        if np.mean(np.diff(labels) != 0) < by_chance / 10:  # Put together a class at a time.
            rows = rows[np.argsort(labels, kind="stable")]
    rows = rows[stretches(len(rows), data.x[0].size)]
    x, y = data.x[rows], data.y[rows]
    inputs = x[:, :MOST_KEYS] if x.ndim == 2 else np.empty((len(rows), 0))
    errors = [] if data.errors is None else [data.errors[rows, :MOST_KEYS]]
    keys = np.hstack([inputs, *errors, y[:, :MOST_KEYS]])
    return examine(x, _outcomes(data, rows), keys, inputs.shape[1])


def _outcomes(data: Dataset, rows: np.ndarray) -> np.ndarray:
    return few_outcomes(data.y[rows], data.schema.classes is not None)


def _by_time(group: np.ndarray, times: np.ndarray) -> np.ndarray:
    return numbered(group[np.lexsort((group, times))])[0]


def _blocks(data: Dataset, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(rows,) the numbers of runs in time. They end between dates, or where the inputs jump."""
    count = min(np.clip(len(data.usable) // BLOCK_ROWS, FEWEST_BLOCKS, MOST_BLOCKS), len(rows))
    order = np.argsort(times[rows], kind="stable")
    ordered, cuts = times[rows[order]], np.arange(1, count) * len(rows) // count
    if FEWEST_BLOCKS <= 1 + np.count_nonzero(np.diff(ordered)) < len(rows):
        cuts = ordered.searchsorted(ordered[cuts])
    elif data.x.ndim == 2 and (reach := min(len(rows) // count // 3, CUT_REACH)):
        near = cuts[:, None] + np.arange(-reach - 1, reach + 1)
        steps = np.nan_to_num(np.abs(np.diff(data.x[rows[order[near]], :MOST_KEYS], axis=1)))
        jumps = steps @ (1 / steps.mean(axis=(0, 1)).clip(1e-300))
        cuts = cuts - reach + jumps.argmax(axis=1)
    blocks = np.empty(len(rows), int)
    blocks[order] = np.unique(cuts[cuts > 0]).searchsorted(np.arange(len(rows)), side="right")
    return blocks

"""Which rows of a data set depend on each other: as the user says, or as the rows show."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.data.arrays import as_array, require_same_rows
from uqflax.data.dataset import Dataset
from uqflax.data.dates import dates_of
from uqflax.data.names import find_columns
from uqflax.data.repeats import find_repeats, numbered
from uqflax.data.roles import DROPPED
from uqflax.data.serial import Serial, examine, few_outcomes, stretches
from uqflax.errors import InputError

MIN_TRAINING_ROWS = 10
MIN_GROUPS = 5  # Fewer that were found unasked are counted by the verdict, but not held out.
BLOCK_ROWS, FEWEST_BLOCKS, MOST_BLOCKS = 50, 20, 200
CUT_REACH = 64  # rows. A block may end this far from its place, where the inputs jump.
FEW_PAIRS = 0.1  # for each row. Repeats as rare as this move a standard error by under 5%.
IN_FILE = "the file's order"
FEW_TO_SHARE = (
    f"A fit knows fewer than {MIN_GROUPS} groups or dates, so it calibrates on rows of those that "
    "it trains on. Its error bars may be too narrow for a new one."
)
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
        rows = data.usable
        notes: list[str] = []
        group = None if groups is None else _given_groups(data, groups)
        if group is None and not time_ordered:
            group, notes = _repeats(data)
        counted = rows if group is None else rows[numbered(group)[1]]
        name, times, serial = _order(data, group, time_ordered)
        if time_ordered and name != IN_FILE and (np.diff(times[rows]) < 0).any():
            notes.append(f"The rows are not oldest first, so they are put in the order of {name}.")
        if time_ordered and len(pd.unique(times)) < MIN_GROUPS:
            times = _untied(times)
        if group is not None and time_ordered and (np.diff(_by_time(group, times[rows])) < 0).any():
            raise InputError("Time-ordered splits need each group's rows together. Sort them.")
        blocks = group if groups is not None or _can_be_held_out(group) else None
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

    def for_inner_split(self, rows: np.ndarray) -> Self:
        """For a fit within a study. Too few groups or dates to share out are parted after all."""
        if self.is_time_ordered and self.times is not None:
            if self.moments(rows).max() + 1 >= MIN_GROUPS:
                return self._replace(notes=())
            return self._replace(groups=None, times=_untied(self.times), notes=(FEW_TO_SHARE,))
        if self.blocks is None or self.block_count(rows) >= MIN_GROUPS:
            return self._replace(notes=())
        return self._replace(blocks=None, notes=(FEW_TO_SHARE,))

    def shuffled(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The rows in a random order, in which each block's are adjacent."""
        rows = rng.permutation(rows)
        if self.blocks is None or not len(rows):
            return rows
        block = self.block_numbers(rows)
        return rows[np.argsort(rng.permutation(block.max() + 1)[block], kind="stable")]


INDEPENDENT = Dependence()


def _can_be_held_out(group: np.ndarray | None) -> bool:
    """Whether enough would be left to train on, even without the largest two fifths of them."""
    if group is None or group.max() + 1 < MIN_GROUPS:
        return False
    sizes = np.sort(np.bincount(group))
    return bool(sizes[: 3 * len(sizes) // 5].sum() >= MIN_TRAINING_ROWS)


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
        # Whether a cell is missing says nothing of which specimen it is.
        data.x[..., : data.x.shape[-1] - sum(feature.has_missing for feature in schema.features)],
        rows,
        data.input_hashes,
        _outcomes(data, rows),
        None if schema.shape else (codes_of, is_label),
    )
    sizes = np.bincount(group)
    if len(sizes) == len(rows):
        return None, []
    did = "Each stays on one side of every split, and" if _can_be_held_out(group) else "Each"
    return group, [
        f"{sizes[sizes > 1].sum():,} rows have {'nearly ' * are_near}the same inputs as another, "
        f"so the {len(rows):,} rows make {len(sizes):,} groups. {did} counts once in the verdict. "
        "If new rows will repeat these inputs, pass --independent."
    ]


def _order(
    data: Dataset, group: np.ndarray | None, is_given: bool
) -> tuple[str, np.ndarray, Serial]:
    """The order that matters, of a date column or of the file: its name, times and finding."""
    rows, dates = data.usable, _dates(data, is_given)
    if is_given and len(dates) > 1:  # Only the file can say which is meant.
        dates = {}
    # One row stands for a group: any, since a group may span the dates; in the file its first.
    firsts = drawn = rows
    if group is not None:
        shuffle = np.random.default_rng(0).permutation(len(rows) if dates else 0)
        firsts, drawn = rows[numbered(group)[1]], rows[shuffle[numbered(group[shuffle])[1]]]
    findings = [(name, t, _by_date(data, drawn, t[drawn])) for name, t in dates.items()]
    if not (is_given and dates):
        findings.append((IN_FILE, np.arange(len(data.x), dtype=float), _in_file(data, firsts)))
    return max(findings, key=lambda finding: finding[2].is_dependent)


def _dates(data: Dataset, is_needed: bool) -> dict[str, np.ndarray]:
    """(rows,) times by name, from the columns that are no feature, and from an index of dates."""
    left_out, index = data.schema.left_out, data.table.index
    found = {repr(n): dates_of(data.table, n) for n, why in left_out.items() if why != DROPPED}
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        found["the index"] = np.where(index.isna(), np.nan, index.asi8)
    unread = [name for name, why in left_out.items() if why == "dates"]
    if is_needed and len(unread) == 1 and all(times is None for times in found.values()):
        raise InputError(
            f"{unread[0]!r} may have the day or the month first. Write dates as 2024-01-31, "
            "or name the column in --drop if the rows are oldest first."
        )
    known = {name: t for name, t in found.items() if t is not None and _are_times(t[data.usable])}
    # A row with no date follows the one above it.
    return {name: pd.Series(times).ffill().bfill().to_numpy() for name, times in known.items()}


def _are_times(times: np.ndarray) -> bool:
    return bool(np.isnan(times).mean() < 0.5 and np.nanmin(times) < np.nanmax(times))


def _by_date(data: Dataset, rows: np.ndarray, times: np.ndarray) -> Serial:
    """Dates are no sort, whichever inputs follow them."""
    shuffle = np.random.default_rng(0).permutation(len(rows))  # The file must break no tie.
    rows = rows[shuffle[np.argsort(times[shuffle])]][stretches(len(rows), data.x[0].size)]
    return examine(data.x[rows], _outcomes(data, rows), np.empty((len(rows), 0)), 0)


def _in_file(data: Dataset, rows: np.ndarray) -> Serial:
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


def _untied(times: np.ndarray) -> np.ndarray:
    """For dates too few to share out. The file's order breaks their ties."""
    return pd.Series(times).rank(method="first").to_numpy()


def _by_time(group: np.ndarray, times: np.ndarray) -> np.ndarray:
    return numbered(group[np.lexsort((group, times))])[0]


def _blocks(data: Dataset, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(rows,) the numbers of runs in time. They end between dates, or where the inputs jump."""
    count = min(np.clip(len(data.usable) // BLOCK_ROWS, FEWEST_BLOCKS, MOST_BLOCKS), len(rows))
    order = np.argsort(times[rows], kind="stable")
    ordered, cuts = times[rows[order]], np.arange(1, count) * len(rows) // count
    if MIN_GROUPS <= 1 + np.count_nonzero(np.diff(ordered)) < len(rows):
        cuts = ordered.searchsorted(ordered[cuts])
    elif data.x.ndim == 2 and (reach := min(len(rows) // count // 3, CUT_REACH)):
        near = cuts[:, None] + np.arange(-reach - 1, reach + 1)
        steps = np.nan_to_num(np.abs(np.diff(data.x[rows[order[near]], :MOST_KEYS], axis=1)))
        jumps = steps @ (1 / steps.mean(axis=(0, 1)).clip(1e-300))
        cuts = cuts - reach + jumps.argmax(axis=1)
    blocks = np.empty(len(rows), int)
    blocks[order] = np.unique(cuts[cuts > 0]).searchsorted(np.arange(len(rows)), side="right")
    return blocks

"""Which rows of a data set depend on each other: as the user says, or as the rows show."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.data.repeats import Features, numbered
from uqflax.data.scaling import row_chunks
from uqflax.data.serial import SearchData, Serial, examine_by_time, few_outcomes, search_rows
from uqflax.errors import InputError
from uqflax.tables.containers import as_array, require_same_rows
from uqflax.tables.kinds import DATES, dates_of
from uqflax.tables.memory import concatenate
from uqflax.tables.names import find_columns
from uqflax.tables.roles import DROPPED
from uqflax.tables.shares import map_shares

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
RAW_VALUES = 64  # of each row of raw inputs, that stand for it in the search


class Dependence(NamedTuple):
    """Each array is (rows given,), and says nothing of a row that has no target."""

    groups: np.ndarray | None = None  # equal for repeats, or for the user's groups
    blocks: np.ndarray | None = None  # equal for rows that no split parts: groups, or runs in time
    times: np.ndarray | None = None  # along which errors may be correlated; None after a sort
    is_time_ordered: bool = False  # The latest rows are to be held out.
    is_serial: bool = False  # Errors were found to depend on the order.
    notes: tuple[str, ...] = ()  # what was found unasked

    def evidence_fields(self, rows: np.ndarray) -> dict[str, Any]:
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


def find_dependence(data: Dataset, groups: Any = None, time_ordered: bool = False) -> Dependence:
    """`groups` is a column's name, or a label for each row. What is not given is looked for."""
    rows, search, notes = data.usable, _search_data(data), []
    given = None if groups is None else _given_groups(data, groups)
    group, are_near, file_order = search_rows(search, rows, given, find_groups=not time_ordered)
    if given is None and group is not None:
        group = group if group.max() + 1 < len(rows) else None
        notes += [] if group is None else [_repeats_note(group, are_near)]

    name, times, serial = _choose_order(data, search, group, file_order, time_ordered)
    if time_ordered:
        if name != IN_FILE and (np.diff(times[rows]) < 0).any():
            notes.append(f"The rows are not oldest first, so they are put in the order of {name}.")
        if len(pd.unique(times)) < MIN_GROUPS:
            times = _untied(times)
        if group is not None and _are_interleaved(group, times[rows]):
            raise InputError("Time-ordered splits need each group's rows together. Sort them.")

    blocks = group if given is not None or _can_be_held_out(group) else None
    if serial.is_dependent or time_ordered:
        runs = _runs_in_time(data, rows if group is None else rows[numbered(group)[1]], times)
        blocks = runs if group is None else runs[group]
        if not time_ordered:
            notes.append(
                f"Rows that are close in {name} have like errors, so rows are held out in "
                f"{runs.max() + 1} blocks. To test on the latest, pass --time_ordered. "
                "If new rows will be mixed in among these, pass --independent."
            )
            group = group if serial.is_telling else blocks
    return Dependence(
        groups=_for_all_rows(data, group),
        blocks=_for_all_rows(data, blocks),
        times=times if serial.is_telling or time_ordered else None,
        is_time_ordered=time_ordered,
        is_serial=serial.is_dependent,
        notes=tuple(notes),
    )


def _search_data(data: Dataset) -> SearchData:
    schema = data.schema
    x, features = _raw_matrix(data) if schema.is_raw else (data.x, _table_features(data))
    return SearchData(
        x=x,
        outcomes=lambda rows: few_outcomes(data.y_by_row[rows], schema.classes is not None),
        input_keys=x[:, :MOST_KEYS] if x.ndim == 2 else np.empty((len(x), 0)),
        other_keys=tuple(a[:, :MOST_KEYS] for a in (data.errors, data.y_by_row) if a is not None),
        features=features,
        labels=data.y_by_row[:, 0] if schema.classes else None,
        hashes=data.input_hashes,
        gap_columns=sum(feature.has_missing for feature in schema.features),
        has_distances=not schema.is_raw,
    )


def _table_features(data: Dataset) -> Features | None:
    is_label = np.array([feature.categories is not None for feature in data.schema.features], bool)

    def codes(rows: np.ndarray) -> np.ndarray:
        columns = zip(data.schema.frame(data.x[rows]).items(), is_label, strict=True)
        return np.column_stack([c.factorize()[0] if label else c for (_, c), label in columns])

    return Features(codes, is_label) if data.schema.is_table else None


def _raw_matrix(data: Dataset) -> tuple[np.ndarray, Features | None]:
    """(rows, few) evenly spaced values of each raw array, which are features if they are all.

    Ids make a poor model for the test of order, but even a poor one raises no false alarm.
    """
    width = sum(array[0].size for array in jax.tree.leaves(data.x))
    step = -(-width // RAW_VALUES)

    def sample(x: Inputs) -> np.ndarray:
        parts = jax.tree.leaves(x)
        return np.hstack([part.reshape(len(part), -1)[:, ::step].astype(float) for part in parts])

    def of_share(x: Inputs) -> np.ndarray:
        chunks = (sample(take_rows(x, part)) for part in row_chunks(num_rows(x), width))
        return concatenate(chunks, 8 * num_rows(x) * width / step)

    x = map_shares(of_share, data.x)
    return x, Features(lambda rows: x[rows], np.zeros(width, bool)) if step == 1 else None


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
        if labels.shape != (len(data),):
            raise InputError(f"groups has shape {labels.shape}. Make it ({len(data)},).")
        codes = pd.factorize(labels)[0]
    if len(lost := data.usable[codes[data.usable] < 0]):
        raise InputError(f"The group is missing in {data.table.where(lost[0])}. Fill it in.")
    return numbered(codes[data.usable])[0]


def _repeats_note(group: np.ndarray, are_near: bool) -> str:
    sizes = np.bincount(group)
    did = "Each stays on one side of every split, and" if _can_be_held_out(group) else "Each"
    return (
        f"{sizes[sizes > 1].sum():,} rows have {'nearly ' * are_near}the same inputs as another, "
        f"so the {len(group):,} rows make {len(sizes):,} groups. {did} counts once in the verdict. "
        "If new rows will repeat these inputs, pass --independent."
    )


def _can_be_held_out(group: np.ndarray | None) -> bool:
    """Whether enough would be left to train on, even without the largest two fifths of them."""
    if group is None or group.max() + 1 < MIN_GROUPS:
        return False
    sizes = np.sort(np.bincount(group))
    return bool(sizes[: 3 * len(sizes) // 5].sum() >= MIN_TRAINING_ROWS)


def _choose_order(
    data: Dataset,
    search: SearchData,
    group: np.ndarray | None,
    file_order: Serial,
    time_ordered: bool,
) -> tuple[str, np.ndarray, Serial]:
    """The order that matters, of a date column or of the file: its name, times and finding."""
    rows, dates = data.usable, _dates(data, time_ordered)
    if time_ordered and len(dates) > 1:  # Only the file can say which is meant.
        dates = {}
    if group is not None and dates:  # A random row stands for a group, which may span the dates.
        shuffle = np.random.default_rng(0).permutation(len(rows))
        rows = rows[shuffle[numbered(group[shuffle])[1]]]
    orders = [(name, t, examine_by_time(search, rows, t[rows])) for name, t in dates.items()]
    if not (time_ordered and dates):
        orders.append((IN_FILE, np.arange(len(data), dtype=float), file_order))
    return max(orders, key=lambda order: order[2].is_dependent)


def _dates(data: Dataset, is_needed: bool) -> dict[str, np.ndarray]:
    """(rows,) times by name, from the columns that are no feature, and from an index of dates."""
    left_out, index = data.schema.left_out, data.table.index
    found = {repr(n): dates_of(data.table, n) for n, why in left_out.items() if why != DROPPED}
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        found["the index"] = np.where(index.isna(), np.nan, index.asi8)
    unread = [name for name, why in left_out.items() if why == DATES]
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


def _untied(times: np.ndarray) -> np.ndarray:
    """For dates too few to share out. The file's order breaks their ties."""
    return pd.Series(times).rank(method="first").to_numpy()


def _are_interleaved(group: np.ndarray, times: np.ndarray) -> bool:
    """Whether any group has another's rows between its own, in the order of time."""
    return bool((np.diff(numbered(group[np.lexsort((group, times))])[0]) < 0).any())


def _runs_in_time(data: Dataset, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(rows,) the numbers of runs in time. They end between dates, or where the inputs jump."""
    count = min(np.clip(len(data.usable) // BLOCK_ROWS, FEWEST_BLOCKS, MOST_BLOCKS), len(rows))
    order = np.argsort(times[rows], kind="stable")
    ordered, cuts = times[rows[order]], np.arange(1, count) * len(rows) // count
    has_columns = not data.schema.is_raw and data.x.ndim == 2
    if MIN_GROUPS <= 1 + np.count_nonzero(np.diff(ordered)) < len(rows):
        cuts = ordered.searchsorted(ordered[cuts])
    elif has_columns and (reach := min(len(rows) // count // 3, CUT_REACH)):
        near = cuts[:, None] + np.arange(-reach - 1, reach + 1)
        steps = np.nan_to_num(np.abs(np.diff(data.x[rows[order[near]], :MOST_KEYS], axis=1)))
        jumps = steps @ (1 / steps.mean(axis=(0, 1)).clip(1e-300))
        cuts = cuts - reach + jumps.argmax(axis=1)
    blocks = np.empty(len(rows), int)
    blocks[order] = np.unique(cuts[cuts > 0]).searchsorted(np.arange(len(rows)), side="right")
    return blocks


def _for_all_rows(data: Dataset, values: np.ndarray | None) -> np.ndarray | None:
    """From (usable rows,)."""
    if values is None:
        return None
    spread = np.full(len(data), -1)
    spread[data.usable] = values
    return spread

"""What all checks share: the budget of false alarms, remedies, slices, and a test of counts."""

import bisect
import csv
import io
import shlex
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from uqflax.diagnostics.evidence import Evidence

FALSE_ALARMS = 0.05  # for all checks of all targets together
MAIN_SHARE = 0.8  # of that for over- and underconfidence, which sets how many rows a pass needs
TOLERANCE = 1.1  # Error bars may be this factor too narrow or too wide.
MUST_CATCH = 1.5  # A pass needs enough rows to have caught this factor...
MISSES = 0.04  # ...all but this often: the promised 5%, less a margin for approximations.
MIN_ROWS = 5  # for any check, of all rows or of a slice
MAX_ROWS = 10**7  # that a verdict may ask for


class Setting(NamedTuple):
    """An option of `fit` with a value, which a verdict may suggest. A switch's value is True."""

    option: str
    value: str | int | bool = True

    @property
    def flag(self) -> str:
        """As it is typed in a shell, whatever a target is called."""
        if self.value is True:
            return f"--{self.option}"
        item = io.StringIO()  # A list flag is read as a line of CSV.
        csv.writer(item, lineterminator="").writerow([self.value])
        return f"--{self.option}={shlex.quote(item.getvalue())}"

    def is_among(self, flags: Collection[str]) -> bool:
        """Whether the flags hold this one. A bare "--folds" stands for every value."""
        return self.flag in flags or Setting(self.option).flag in flags


# Every setting that a verdict suggests.
STUDENT_T, MIXTURE = Setting("likelihood", "student_t"), Setting("likelihood", "mixture")
MCMC, LOG_TARGETS = Setting("method", "mcmc"), Setting("log_targets")
SUPPORT = Setting("support")  # This and LOG_TARGETS get their targets as their value.
FOLDS, TIME_ORDERED = Setting("folds", 5), Setting("time_ordered")


class Remedy(NamedTuple):
    """What to try, in words, and the settings that would each do it."""

    words: str
    settings: tuple[Setting, ...] = ()


class Finding(NamedTuple):
    """One test of the hypothesis that a flaw is within its tolerance."""

    name: str
    p_value: float
    measured: str  # a clause that is true whether or not the test fails
    fault: str  # a clause that says what a failure means
    remedy: Remedy
    # Only the main check has this: the p-value of the hypothesis that the flaw is MUST_CATCH.
    p_if_flawed: float | None = None
    column: str | None = None  # the input or group that `measured` is about


class SliceTest(NamedTuple):
    """The result for the worst slice of one `Slicing`."""

    p_value: float
    measured: str
    column: str | None


class Slicing(NamedTuple):
    """Rows divided by the values of one column."""

    codes: np.ndarray  # (rows,) each row's slice
    describe: Callable[[int], str]  # from a slice's code to a clause
    column: str | None = None  # its name, if it is one of the user's

    @classmethod
    def by_label(cls, name: str, labels: np.ndarray, column: str | None = None) -> "Slicing":
        """A slice for each label. Sentences call the labels `name`."""
        levels = np.unique(labels)
        codes = np.searchsorted(levels, labels)
        return cls(codes, lambda code: f"{name} is {str(levels[code])!r}", column)

    @classmethod
    def by_size(cls, name: str, x: np.ndarray, column: str | None = None) -> "Slicing":
        """Thirds, or fifths from 500 rows. Missing values and ties at a cut get their own slice."""
        parts, is_known = 3 if len(x) < 500 else 5, np.isfinite(x)
        known, codes = x[is_known], is_known.astype(np.int8)
        if known.size:
            sample = known[:: 1 + len(known) // 20_000]
            for cut in np.quantile(sample, np.arange(1, parts) / parts):
                codes += (x > cut) & is_known
                codes += (x >= cut) & is_known

        def describe(code: int) -> str:
            low, high = (f"{end(x[codes == code]):.6g}" for end in (np.min, np.max))
            span = low if low == high else f"{low} to {high}"
            return f"{name} is {span if code else 'missing'}"

        return cls(codes, describe, column)

    def sums(self, values: np.ndarray | None = None) -> np.ndarray:
        """(rows,) -> (slices,). With no values, the rows in each slice."""
        return np.bincount(self.codes, values)


def slicings(evidence: Evidence) -> Iterator[tuple[str, list[Slicing]]]:
    """The ways to divide the rows by their inputs and by their groups, where there are any."""
    inputs = [Slicing.by_size(repr(name), x, name) for name, x in evidence.inputs.items()]
    if evidence.distance is not None:
        inputs.append(Slicing.by_size("the distance from the training rows", evidence.distance))
    if inputs:
        yield "inputs", inputs
    if evidence.groups:
        yield "groups", [Slicing.by_label(repr(n), x, n) for n, x in evidence.groups.items()]


def worst_count(
    hits: np.ndarray, rows: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[int, float]:
    """Which count of hits is least likely if each chance lies in [low, high], and a joint p-value.

    The tails are binomial, which is on the safe side where chances vary by row (Hoeffding 1956).
    The arguments broadcast, and the index is into their flattened shape.
    """
    hits, rows, low, high = (a.ravel() for a in np.broadcast_arrays(hits, rows, low, high))
    hits, is_tested = hits.astype(int), rows >= MIN_ROWS
    tails = np.minimum(special.bdtr(hits, rows, low), special.bdtrc(hits - 1, rows, high))
    tails = np.where(is_tested, tails, 1 + (rows == 0))
    # Tails underflow to 0 with many rows. Among equals, the furthest count is the one to show.
    excess = np.maximum(low * rows - hits, hits - high * rows)
    worst = int(np.lexsort([-excess, tails])[0])
    return worst, min(1.0, float(2 * max(is_tested.sum(), 1) * tails[worst]))


def worst_slice(name: str, tests: list[SliceTest], fault: str, remedy: Remedy) -> Finding:
    """The test with the least p-value, allowing for their number."""
    worst = min(tests, key=lambda test: test.p_value)
    p_value = min(1.0, worst.p_value * len(tests))
    return Finding(name, p_value, worst.measured, fault, remedy, column=worst.column)


def least_rows(is_enough: Callable[[int], bool]) -> int | None:
    """The least count of rows that is enough; None if no count is."""
    rows = bisect.bisect_left(range(MAX_ROWS), True, lo=2, key=is_enough)
    return rows if rows < MAX_ROWS else None

"""Which inputs lie far from the training rows."""

from typing import NamedTuple, Self

import numpy as np

from uqflax.data.scaling import row_chunks

REFERENCE_ROWS = 1024
THRESHOLD_ROWS = 4096
NEIGHBOURS = 5
FALSE_ALARMS = 0.01
MARGINS = 0.5, 2.0  # the least and the most, in units of a column's range


class Territory(NamedTuple):
    """Where the training rows lie, on the standardised scale."""

    reference: np.ndarray  # (up to 1024, inputs) distinct training rows
    radius: np.ndarray  # all but 1% of rows are this close to their fifth neighbour among those
    low: np.ndarray  # (inputs,)
    high: np.ndarray
    margin: np.ndarray  # how far past those a row may lie, in units of the range

    @classmethod
    def of(cls, sample: np.ndarray, low: np.ndarray, high: np.ndarray) -> Self:
        """From a random sample of (rows, inputs) training rows, and the range of all of them."""
        sample = sample[:THRESHOLD_ROWS]
        first_seen = {row.tobytes(): row for row in sample}
        distinct = np.array(list(first_seen.values()))
        reference, others = distinct[:REFERENCE_ROWS], distinct[REFERENCE_ROWS:]
        # A reference row is its own nearest neighbour, which a new row will not be.
        own = _distance(reference, reference, NEIGHBOURS + 1)
        distances = np.concatenate([own, _distance(others, reference, NEIGHBOURS)])
        radius = np.quantile(distances, 1 - FALSE_ALARMS, method="weibull")
        return cls(reference, np.asarray(radius), low, high, _margin(distinct))

    def distance(self, x: np.ndarray) -> np.ndarray:
        """(rows,) the distance of (rows, inputs) to their fifth neighbour, in radii."""
        return _distance(x, self.reference, NEIGHBOURS) / (self.radius + 1e-6)

    def is_outside(self, x: np.ndarray) -> np.ndarray:
        """(rows,) True for rows that are far from their neighbours, or well out of range.

        Among many columns, one wild value hardly moves the distance; the range catches that.
        """
        margin = self.margin * (self.high - self.low) + 1e-6
        out_of_range = ((x < self.low - margin) | (x > self.high + margin)).any(axis=-1)
        return out_of_range | (self.distance(x) > 1)


def _margin(x: np.ndarray) -> np.ndarray:
    """How far all but 1% of rows overstep the others' range: far, among many long-tailed inputs."""
    overstep = np.zeros(len(x))
    for values in (x, -x) if len(x) > 1 else ():
        second, first = np.partition(values, -2, axis=0)[-2:]
        span = second - values.min(axis=0)
        np.maximum.at(overstep, values.argmax(0), (first - second) / np.where(span, span, np.inf))
    return np.asarray(np.clip(np.quantile(overstep, 1 - FALSE_ALARMS, method="lower"), *MARGINS))


def _distance(x: np.ndarray, reference: np.ndarray, neighbour: int) -> np.ndarray:
    reference, nth = reference.astype(float), min(neighbour, len(reference)) - 1
    lifted = np.vstack([-2 * reference.T, (reference**2).sum(axis=-1)])
    squared = np.empty(len(x))
    # Few large products, since on a busy machine each one waits for all the threads of BLAS.
    for part in row_chunks(len(x), max(reference.shape)):
        rows = x[part].astype(float)
        less_own_norm = np.column_stack([rows, np.ones(len(rows))]) @ lifted
        less_own_norm.partition(nth, axis=-1)
        squared[part] = less_own_norm[:, nth] + (rows**2).sum(axis=-1)
    return np.sqrt(np.maximum(squared, 0))

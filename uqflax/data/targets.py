"""Targets that are more than a table's columns: one for each token or pixel, and soft labels."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.errors import InputError
from uqflax.tables.containers import as_array, as_floats, as_pandas, as_plain_array
from uqflax.tables.kinds import MAX_UNASKED_CATEGORIES
from uqflax.tables.names import few

MASK_KEYS = "mask", "attention_mask"
ARGUMENT, EVERY = "mask=", "mask=True"  # among `Schema.masks`
IGNORED = -100, -1  # labels that mark a position as masked
ROUNDING = 0.021  # how far from 1 a row of probabilities that were printed short may sum

# From the `Schema.input_spec` and a count of targets, the shape of a network's outputs for one row.
OutputShape = Callable[[Any, int], tuple[int, ...]]


def observed(y: np.ndarray) -> np.ndarray:
    """(rows, *positions, targets) -> a row for each position that is not masked."""
    return y if y.ndim == 2 else y[~np.isnan(y[..., 0])]


def at_one_position(y: np.ndarray) -> np.ndarray:
    """(rows, targets) at the middle one of each row's unmasked positions; NaN if it has none."""
    y = y.reshape(len(y), -1, y.shape[-1])
    seen = (~np.isnan(y[..., 0])).cumsum(axis=1, dtype=np.int32)
    return y[np.arange(len(y)), (seen > seen[:, -1:] // 2).argmax(axis=1)]


def find_positions(y: Any, input_spec: Any, output_shape: OutputShape) -> tuple[int, ...]:
    """The axes of `y` that the network's outputs have too. Any axis after them holds targets."""
    if y is None or as_pandas(y, "y") is not None or len(shape := as_array(y, "y").shape) < 2:
        return ()
    returned = output_shape(input_spec, shape[-1])
    positions = returned[:-1]
    if positions not in (shape[1:], shape[1:-1]):
        raise InputError(
            f"y has shape {shape}, but the network returns {(shape[0], *returned)}. With a target "
            "for each position, y is (rows, *positions) and the network returns "
            "(rows, *positions, outputs)."
        )
    return positions


class Targets(NamedTuple):
    """A target for each position, as it was given."""

    values: np.ndarray  # (rows, *positions, columns) of their own type
    counts: np.ndarray  # (rows, *positions) False where masked
    masks: tuple[str, ...]  # what masked them, in words
    has_last_axis: bool  # as it was given

    @classmethod
    def read(cls, y: Any, positions: tuple[int, ...], mask: Any, x: Any) -> Self:
        """`x` holds the default mask, if it is a dict."""
        if y is None or isinstance(y, str):
            raise InputError("Give the targets as y.")
        values = as_plain_array(np.ma.getdata(y) if np.ma.isMaskedArray(y) else y, "y")
        if positions not in (values.shape[1:], values.shape[1:-1]):
            wanted = *values.shape[:1], *positions
            raise InputError(f"y has shape {values.shape}, but the model predicts {wanted}.")
        shape = len(values), *positions
        has_last_axis = values.shape != shape
        values = values.reshape(*shape, -1)
        is_missing = pd.isna(values)
        if np.ma.isMaskedArray(y):
            is_missing |= np.ma.getmaskarray(y).reshape(values.shape)
        given, counts = _given_masks(mask, x, shape), np.ones(shape, bool)
        for is_kept in given.values():
            counts &= is_kept
        found = cls(values, counts, tuple(given), has_last_axis)
        found = found.without(is_missing.any(axis=-1), "gaps in y")
        if not found.counts.any():
            raise InputError(f"y has no unmasked position, given {' and '.join(found.masks)}.")
        return found

    def without(self, is_masked: np.ndarray, name: str) -> Self:
        if not (is_masked & self.counts).any():
            return self
        return self._replace(counts=self.counts & ~is_masked, masks=(*self.masks, name))

    def without_ignored_labels(self, classes: tuple = ()) -> Self:
        """A label that is among the classes stays, and so does -1 with `mask=True`."""
        kept = classes or ((-1,) if EVERY in self.masks else ())
        for label in IGNORED if self.values.dtype.kind in "if" else ():
            if label not in kept:
                self = self.without((self.values == label).any(axis=-1), f"the label {label}")
        return self

    def notes(self, x: Any) -> Iterator[str]:
        """Doubts about which positions count, given the inputs."""
        if "the label -1" in self.masks:
            yield (
                "Left out the positions that have the label -1. If it is a class, fit with "
                'mask=True and task="classification". If not, write -100 for it.'
            )
        for name, array in _masks_among(None if EVERY in self.masks else x).items():
            if not _fits(array, self.counts.shape):
                if not self.masks:
                    yield (
                        f"{name} has shape {array.shape}, and y has {self.counts.shape} positions, "
                        "so all of them count, with any padding. Pass mask= to leave some out."
                    )
            elif padding := np.count_nonzero(self.counts.ravel()[np.ravel(array) == 0]):
                yield (
                    f"{padding:,} positions count although {name} is 0 there, since mask= replaces "
                    "it. If they are padding, pass the two masks joined with &."
                )

    def look_like_classes(self) -> bool:
        """Text, booleans and a few integers from 0 do. What could be either is refused."""
        kind, columns = self.values.dtype.kind, self.values.shape[-1]
        if kind not in "iuf":
            return True
        found = pd.unique(self.values[self.without_ignored_labels().counts].ravel())
        are_few = len(found) <= MAX_UNASKED_CATEGORIES
        if kind == "f" and not (are_few and (found == np.round(found)).all()):
            return False
        if kind != "f" and columns == 1 and are_few and (found >= 0).all():
            return True
        raise InputError(
            f"y holds {len(found):,} distinct whole number(s) as {self.values.dtype}, which may be "
            'labels or amounts. Pass task="classification" or task="regression".'
        )

    def find_classes(self, fixed_width: int | None) -> tuple:
        """The sorted labels. Whole numbers index the outputs of a network of fixed width."""
        if (columns := self.values.shape[-1]) > 1:
            return tuple(range(columns))
        labels = np.sort(pd.unique(self.values[self.counts][:, 0]))
        if labels.dtype.kind == "f":
            if (labels != np.round(labels)).any():
                raise InputError(
                    "y holds fractions, which are no labels. Give soft labels a last axis of "
                    'classes, or pass task="regression".'
                )
            labels = labels.astype(int)
        if len(labels) < 2:
            masked = f" without {' and '.join(self.masks)}" if self.masks else ""
            raise InputError(f"y needs two classes or more, but has {len(labels)}{masked}.")
        if fixed_width and labels.dtype.kind in "iu" and np.isin(labels, range(fixed_width)).all():
            return tuple(range(fixed_width))
        return tuple(labels.tolist())

    def numbers(self, columns: int) -> np.ndarray:
        """(rows, *positions, columns) float64, NaN where masked."""
        if self.values.shape[-1] != columns:
            raise InputError(
                f"y has {self.values.shape[-1]} value(s) for each position, but the model takes "
                f"{columns}."
            )
        y = as_floats(np.where(self.counts[..., None], self.values, np.nan), "y")
        self._refuse(np.isinf(y).any(axis=-1), "It must be finite. Correct it, or mask it.")
        if not {ARGUMENT, EVERY} & set(self.masks):
            problem = "That marks padding among labels alone. Write NaN there, or pass mask=."
            self._refuse((y == IGNORED[0]).any(axis=-1), problem)
        return y

    def indices(self, classes: tuple) -> np.ndarray:
        """(rows, *positions, 1) each label's place among the classes, NaN where masked."""
        if self.values.shape[-1] > 1:
            raise InputError(f"y has shape {self.values.shape}. Give one label for each position.")
        codes, labels = pd.factorize(self.values[self.counts][:, 0])
        place = {label: k for k, label in enumerate(classes)}
        y = np.full(self.values.shape, np.nan)
        y[self.counts, 0] = np.array([place.get(label, -1) for label in labels.tolist()])[codes]
        self._refuse(y[..., 0] < 0, f"The fit saw no such class, only {few(classes)}.")
        return y

    def _refuse(self, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            at = np.unravel_index(is_bad.argmax(), is_bad.shape)
            raise InputError(f"y[{', '.join(map(str, at))}] is {few(self.values[at])}. {problem}")


def draw_labels(probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(..., classes) soft labels -> a (..., 1) class index drawn from each, and them normalised.

    Whatever holds for true labels holds for these draws, which depend on the probabilities alone.
    """
    total = probs.sum(axis=-1, keepdims=True)
    if (is_bad := (abs(total[..., 0] - 1) > ROUNDING) | (probs < 0).any(axis=-1)).any():
        raise InputError(
            "With classes there can be only one target, or else soft labels: a probability for "
            f"each class, adding up to 1. Row {np.argwhere(is_bad)[0, 0] + 1} has "
            f"{few(probs[is_bad][0])}."
        )
    probs = probs / total
    noise = np.random.default_rng(zlib.crc32(np.nan_to_num(probs).tobytes())).random(total.shape)
    drawn = (probs.cumsum(axis=-1)[..., :-1] <= noise).sum(axis=-1, keepdims=True)
    return np.where(np.isnan(total), np.nan, drawn), probs


def _masks_among(x: Any) -> dict[str, np.ndarray]:
    return {f"x[{key!r}]": x[key] for key in MASK_KEYS if isinstance(x, dict) and key in x}


def _fits(mask: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Attention takes its masks with further axes of size 1."""
    return [n for n in mask.shape if n != 1] == [n for n in shape if n != 1]


def _given_masks(mask: Any, x: Any, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """By name: the argument, or else those of the inputs that have this shape."""
    masks = {name: np.asarray(a) for name, a in _masks_among(x).items() if _fits(a, shape)}
    if mask is not None:
        mask = as_array(mask, "mask")
        same = [name for name, array in masks.items() if np.array_equal(array, mask)]
        name = same[0] if same else ARGUMENT if mask.ndim or not mask else EVERY
        masks = {name: np.broadcast_to(mask, mask.shape or shape)}
    for name, array in masks.items():
        name = name.removesuffix("=")
        if not _fits(array, shape):
            raise InputError(f"{name} has shape {array.shape}. Make it {shape}, as y's positions.")
        if not ((array == 0) | (array == 1)).all():
            raise InputError(
                f"{name} must be True or 1 where a position counts, and False or 0 elsewhere. "
                "Pass such an array as mask=, or mask=True to count every position."
            )
    return {name: array.reshape(shape) == 1 for name, array in masks.items()}

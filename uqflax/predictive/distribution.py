"""What all predictions share: weighted parts, evaluated in float64 a chunk of rows at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from uqflax.data.devices import FOR_BRIEF_WORK, FOR_CPU, float64_device, float64_on_cpu
from uqflax.data.inputs import padded
from uqflax.errors import FitError, InputError, NotAssessableError
from uqflax.likelihoods import Support
from uqflax.predictive.part import Part, merged
from uqflax.tables.containers import as_array, as_floats, require_same_rows
from uqflax.tables.memory import concatenate

CHUNK_VALUES = 1 << 20
HELD_VALUES = 1 << 26  # Larger outputs are computed again for each use.
MAX_PADDED = 2048
# XLA's own loops are three times as fast here as those of YNNPACK, which it would hand sums to.
COMPILER_OPTIONS = FOR_CPU | {"xla_cpu_experimental_ynn_fusion_type": ""}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Predictive:
    """For each row, a weighted mixture of the distributions that the draws predict.

    One model's draws make one part, and count equally. Results are float64 NumPy arrays with a
    leading axis of rows, and then the axes of any `positions`.
    """

    parts: tuple[Part, ...]
    weights: tuple[float, ...] = (1.0,)  # of the parts; they add up to 1
    temperature: Any = 1.0  # one, or (targets,); above 1 is less certain
    index: pd.Index | None = None  # of the rows, which a pandas `y` must then share
    # Of a row, as (height, width). The parts, `as_matrix` and `evaluate` have a row for each.
    positions: tuple[int, ...] = ()

    # Makes a chunk's mixture, whose methods do the arithmetic, from its parts and `_settings`.
    _mixture: ClassVar[Callable]

    @staticmethod
    def mix(parts: Sequence["Predictive"], weights: ArrayLike | None = None) -> Any:
        """The weighted mixture of predictions for the same rows; by default they count equally.

        They may differ in their likelihoods, scalings, temperatures and numbers of draws.
        """
        parts = list(parts) if isinstance(parts, Sequence) else []
        if not parts or not all(isinstance(p, Predictive) for p in parts):
            raise InputError("mix takes a list of predictions, as model.predict gives them.")
        shares = np.ones(len(parts)) if weights is None else as_floats(weights, "weights")
        if shares.shape != (len(parts),) or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
            raise InputError(f"Give {len(parts)} finite weights of 0 or more, not all 0.")
        if len({(type(p), len(p), p.positions) for p in parts}) > 1:
            raise InputError(f"Only predictions of one kind for the same rows mix, not {parts}.")
        index = require_same_rows(**{f"parts[{k}]": p.index for k, p in enumerate(parts)})
        shared: dict[str, Any] = {"index": index, "positions": parts[0].positions}
        shared |= parts[0]._shared_fields(parts)
        kept = [(p, share) for p, share in zip(parts, shares / shares.sum(), strict=True) if share]
        if len(kept) == 1:
            return dataclasses.replace(kept[0][0], **shared)
        mixed, of_mixed = merged(
            [part for p, _ in kept for part in p._calibrated_parts()],
            [share * weight for p, share in kept for weight in p.weights],
            Outputs.joined,
        )
        return type(parts[0])(parts=mixed, weights=of_mixed, **shared)

    def __len__(self) -> int:
        return self._size // math.prod(self.positions)

    def __repr__(self) -> str:
        parts = f", parts={len(self.parts)}" if len(self.parts) > 1 else ""
        positions = f", positions={self.positions}" if self.positions else ""
        return f"{type(self).__name__}(rows={len(self)}{positions}, draws={self.draws}{parts})"

    @property
    def draws(self) -> int:
        """How many members, passes or posterior draws are mixed."""
        return sum(part.outputs.shape[0] for part in self.parts)

    @property
    def draw_weights(self) -> np.ndarray:
        """(draws, rows) each draw's share of the mixture."""
        return self.shaped(self.evaluate("draw_weights").T, axis=1)

    @property
    def support(self) -> Support:
        """The values that the target can take. Where targets differ, `support.each` has theirs."""
        return Support.union([part.likelihood.support for part in self.parts])

    @property
    def has_temperature(self) -> bool:
        """Whether a temperature can recalibrate it. Counts have none by default."""
        return all(part.likelihood.has_temperature for part in self.parts)

    def tempered(self, temperature: ArrayLike) -> Self:
        """This prediction at another temperature, which replaces the present one.

        The parts of a `mix` keep the temperatures that they were mixed at, beneath this one.
        """
        temperature = self._by_target(temperature, "temperature")
        if not np.all(np.isfinite(temperature) & (temperature > 0)):
            raise InputError(f"A temperature must be positive and finite, not {temperature}.")
        if not self.has_temperature and np.any(temperature != 1):
            likelihood = next(p.likelihood for p in self.parts if not p.likelihood.has_temperature)
            raise InputError(
                f"{type(likelihood).__name__} has no temperature, since {likelihood.support} "
                "cannot be stretched. Give it a with_temperature method."
            )
        return dataclasses.replace(self, temperature=temperature)

    def uncalibrated(self) -> Self:
        """This prediction as the draws made it."""
        return self._with_parts(temperature=1.0, offset=None).tempered(1.0)

    def log_prob(self, y: ArrayLike) -> np.ndarray:
        """The mixture's log density, or log probability, of each value of `y`."""
        raise NotImplementedError

    def joint_log_prob(self, y: ArrayLike) -> np.ndarray:
        """(rows,) that of all of a row's targets together."""
        y = self.as_matrix(y)
        log_prob = self.evaluate("joint_log_prob", y)
        return self.shaped(np.where(np.isnan(y).any(axis=1), np.nan, log_prob))

    def at(self, mask: ArrayLike) -> Self:
        """The prediction for `y[mask]`: a row for each True in a (rows, *positions) mask."""
        mask, shape = as_array(mask, "mask"), (len(self), *self.positions)
        if mask.shape != shape or not np.isin(mask, (0, 1)).all() or not mask.any():
            raise InputError(
                f"mask has shape {mask.shape}. Make it {shape} booleans, and some of them True."
            )
        return self.take(np.flatnonzero(mask))

    def sample(self, key: jax.Array, count: int) -> np.ndarray:
        """(count, rows, ...) draws of y. Within a sample, all rows come from the same member."""
        keys, cost = jax.random.split(key, count), len(self.parts) * (1 + count // self.draws)
        samples = self.evaluate("sample", np.arange(self._size), keys=keys, cost=cost)
        return self._from_matrix(samples.swapaxes(0, 1))

    # The rest of the package calls these.

    def take(self, places: np.ndarray | None) -> Self:
        """The prediction at these sorted places among all rows' positions. None takes it whole."""
        if places is None:
            return self

        def cut(array: np.ndarray | None, axis: int = 0) -> Any:
            return None if array is None else array.take(places, axis)

        parts = tuple(
            p._replace(
                outputs=p.outputs.take(places),
                offset=cut(p.offset),
                included=cut(p.included, axis=1),
                errors=cut(p.errors),
            )
            for p in self.parts
        )
        return dataclasses.replace(self, parts=parts, positions=(), index=None)

    def kept(self) -> Self:
        """This prediction with its outputs stored, so that no later use runs the network again."""
        parts = tuple(part._replace(outputs=part.outputs.kept()) for part in self.parts)
        return dataclasses.replace(self, parts=parts)

    @property
    def flat(self) -> Self:
        """This prediction with a row for each position."""
        return dataclasses.replace(self, positions=(), index=None) if self.positions else self

    def shaped(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """An array of the `flat` prediction, with that axis as (rows, *positions)."""
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        return values.reshape(*before, len(self), *self.positions, *after)

    def require_flat(self) -> None:
        """Refuse a prediction that has positions, for code that takes one value a row."""
        if self.positions:
            raise InputError(
                f"This takes one prediction for each row, and these have positions {self.positions}"
                ". Use the model's own methods, or pass p.at(mask) with y[mask]."
            )

    def draw_log_probs(self, y: ArrayLike) -> np.ndarray:
        """(draws, rows) each draw's `joint_log_prob`."""
        return self.evaluate("draw_log_probs", self.as_matrix(y)).T

    def draw_summaries(self) -> dict[str, np.ndarray]:
        """(draws, rows, ...) the likelihood's `summaries`, in the units of y or its logarithm."""
        return {name: a.swapaxes(0, 1) for name, a in self.evaluate("draw_summaries").items()}

    def epistemic_deviations(self) -> np.ndarray:
        """(rows, values), whose products are the epistemic covariances between rows.

        Those are summed over standardised targets. Classification takes root probabilities, whose
        variance is close to half the mutual information.
        """
        return self.evaluate("deviations")

    def epistemic_variance(self) -> np.ndarray:
        """(rows,) each row's own such covariance."""
        return self.evaluate("epistemic_variance")

    @property
    def outputs(self) -> "Outputs":
        """Those of a prediction that has one part."""
        (part,) = self.parts
        return part.outputs

    def with_outputs(self, outputs: "Outputs") -> Self:
        """A prediction that has one part, for other draws or rows. Known errors are dropped."""
        return dataclasses.replace(self._with_parts(outputs=outputs, errors=None), index=None)

    def including(self, included: np.ndarray) -> Self:
        """This prediction with only those draws that are True in (draws, rows) `included`."""
        masks = np.split(included, np.cumsum([part.outputs.shape[0] for part in self.parts[:-1]]))
        parts = (p._replace(included=mask) for p, mask in zip(self.parts, masks, strict=True))
        return dataclasses.replace(self, parts=tuple(parts))

    def as_matrix(self, y: ArrayLike) -> np.ndarray:
        """(rows, targets) true values, as the likelihood takes them but for their scaling."""
        raise NotImplementedError

    def evaluate(self, method: str, *by_row: np.ndarray, cost: int = 1, **shared: Any) -> Any:
        """The mixture's `method(*by_row, **shared)` over all rows, compiled, in float64.

        `cost` is how many times the size of the outputs the method needs as working space.
        """
        # The outputs for a reduction are fewer than the targets.
        widths = (max(part.outputs.shape[2], len(part.y_scaler.shift)) for part in self.parts)
        most, settings = CHUNK_VALUES // (self.draws * max(widths) * cost), self._settings()
        compiled = _compiled(type(self)._mixture, method, self._size <= min(most, MAX_PADDED))

        def one_chunk(rows: slice, size: int) -> Any:
            parts = [_chunk(part, rows, size) for part in self.parts]
            return compiled(parts, settings, *(padded(a[rows], size) for a in by_row), **shared)

        with float64_on_cpu():
            return in_chunks(one_chunk, self._size, most)

    def require_several_draws(self, what: str) -> None:
        if self.draws < 2:
            raise NotAssessableError(f"{what} is not assessable from one member. Fit two or more.")

    @property
    def _size(self) -> int:
        return self.parts[0].outputs.shape[1]

    def _settings(self) -> tuple:
        targets = len(self.parts[0].y_scaler.shift)
        return np.array(self.weights), np.full(targets, self.temperature, float)

    def _by_target(self, values: ArrayLike, what: str) -> Any:
        """One number, or one for each target, as float64."""
        return as_floats(values, what)[()]

    def _from_matrix(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `as_matrix`, for (..., rows, targets)."""
        raise NotImplementedError

    def _shared_fields(self, predictions: Sequence[Any]) -> dict[str, Any]:
        """The subclass's own fields for a mixture of these, if they can be mixed."""
        raise NotImplementedError

    def _calibrated_parts(self) -> list[Part]:
        """The parts with this prediction's temperature made their own."""
        return [p._replace(temperature=p.temperature * self.temperature) for p in self.parts]

    def _with_parts(self, **changes: Any) -> Self:
        return dataclasses.replace(self, parts=tuple(p._replace(**changes) for p in self.parts))


class Outputs(NamedTuple):
    """A (draws, rows, width) array that is read a slice of rows at a time.

    A network's own may have axes of positions before the width, which `flat` makes rows of.
    """

    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]

    def __reduce__(self) -> tuple:
        """A pickle holds the values, since the function that computes them may not pickle."""
        return Outputs.held, (self.read(slice(0, None)),)

    @classmethod
    def held(cls, array: np.ndarray) -> Self:
        _check_finite(array)
        return cls(array.shape, lambda rows: array[:, rows])

    @classmethod
    def computed(cls, shape: tuple[int, ...], read: Callable[[slice], np.ndarray]) -> Self:
        if np.prod(shape) <= HELD_VALUES:
            return cls.held(read(slice(None)))
        return cls(shape, lambda rows: _check_finite(read(rows), rows.start))

    @classmethod
    def joined(cls, several: Sequence["Outputs"]) -> Self:
        """The draws of each in turn."""
        shape = sum(each.shape[0] for each in several), *several[0].shape[1:]
        return cls(shape, lambda rows: np.concatenate([each.read(rows) for each in several]))

    def kept(self) -> Self:
        """These outputs read once, into memory or, if they are too large for it, onto disk."""
        if (size := math.prod(self.shape)) <= HELD_VALUES:
            return self
        rows = self.shape[1]
        step = max(HELD_VALUES * rows // (4 * size), 1)
        blocks = (
            self.read(slice(first, min(first + step, rows))) for first in range(0, rows, step)
        )
        array = concatenate((block.swapaxes(0, 1) for block in blocks), 4 * size)
        return self._replace(read=lambda part: array[part].swapaxes(0, 1))

    def flat(self) -> Self:
        draws, rows, *positions, width = self.shape
        if not positions:
            return self
        count = math.prod(positions)
        step = max(HELD_VALUES // (draws * count * width), 1)

        @functools.lru_cache(1)  # Many slices in turn may lie within one large image.
        def block(first: int) -> np.ndarray:
            return self.read(slice(first, min(first + step, rows))).reshape(draws, -1, width)

        def read(part: slice) -> np.ndarray:
            start, stop, _ = part.indices(rows * count)
            firsts = range(start // count // step * step, -(-stop // count), step)
            pieces = [block(f)[:, max(start - f * count, 0) : stop - f * count] for f in firsts]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)

        return self._replace(shape=(draws, rows * count, width), read=read)

    def take(self, rows: np.ndarray) -> Self:
        """Those of some sorted rows."""
        draws, _, width = self.shape
        step = max(CHUNK_VALUES // (draws * width), 1)

        def read(part: slice) -> np.ndarray:
            runs = np.split(rows[part], np.flatnonzero(np.diff(rows[part] // step)) + 1)
            pieces = [self.read(slice(run[0], run[-1] + 1))[:, run - run[0]] for run in runs]
            return np.concatenate(pieces, axis=1)

        return self.computed((draws, len(rows), width), read)


def in_chunks(function: Callable[[slice, int], Any], rows: int, most: int, axis: int = 0) -> Any:
    """Join the pytrees that `function(slice of rows, padded size)` gives along their row axis.

    Sizes are 8, 32, 128, ..., and none is above `most` unless that is below 8. A size above
    `MAX_PADDED` is used only where the rows fill it four times, since padding costs as rows do.
    """
    size = 8
    while size < rows and 4 * size <= min(most, max(MAX_PADDED, rows // 4)):
        size *= 4
    joined: list[np.ndarray] = []
    for start in range(0, rows, size):
        part = slice(start, min(start + size, rows))
        leaves, structure = jax.tree.flatten(function(part, size))
        if not joined:
            joined = [
                np.empty((*a.shape[:axis], rows, *a.shape[axis + 1 :]), a.dtype) for a in leaves
            ]
        for array, leaf in zip(joined, leaves, strict=True):
            array.swapaxes(0, axis)[part] = np.asarray(leaf).swapaxes(0, axis)[: part.stop - start]
    return jax.tree.unflatten(structure, joined)


def compiled_for_host(function: Callable, is_brief: bool = False) -> Callable:
    """`jax.jit`, for calls within `float64_on_cpu`."""
    options = COMPILER_OPTIONS | (FOR_BRIEF_WORK if is_brief else {})
    return jax.jit(function, compiler_options=options if float64_device().platform == "cpu" else {})


def _chunk(part: Part, rows: slice, size: int) -> Part:
    """The part for these rows, padded to `size`, with its outputs read."""

    def cut(array: np.ndarray | None) -> Any:
        return None if array is None else padded(array[rows], size)

    return part._replace(
        outputs=padded(part.outputs.read(rows), size, axis=1).astype(float),
        temperature=np.full(len(part.y_scaler.shift), part.temperature, float),
        offset=cut(part.offset),
        included=None if part.included is None else cut(part.included.T).T,
        errors=cut(part.errors),
    )


@functools.cache
def _compiled(make_mixture: Callable, method: str, is_brief: bool) -> Callable:
    def call(parts: list[Part], settings: tuple, *by_row: jax.Array, **shared: Any) -> Any:
        return getattr(make_mixture(parts, *settings), method)(*by_row, **shared)

    return compiled_for_host(call, is_brief)


def _check_finite(outputs: np.ndarray, first_row: int = 0) -> np.ndarray:
    if not (is_finite := np.isfinite(outputs)).all():
        draw, row, *_ = np.unravel_index(is_finite.argmin(), outputs.shape)
        raise FitError(f"The prediction of member {draw} for row {first_row + row} is not finite.")
    return outputs

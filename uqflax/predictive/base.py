"""What predictions of numbers and of classes share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from uqflax.data.arrays import as_floats
from uqflax.errors import InputError, NotAssessableError
from uqflax.predictive.chunks import Outputs, in_chunks, padded

CHUNK_VALUES = 1 << 20
# XLA's own loops are three times as fast here as those of YNNPACK, which it would hand sums to.
COMPILER_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_prefer_vector_width": 512}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Predictive:
    """For each row, an equal-weight mixture of the distributions that the draws predict.

    Results are float64 NumPy arrays with a leading axis of rows.
    """

    outputs: Outputs
    temperature: Any = 1.0  # above 1 is less certain
    included: np.ndarray | None = None  # (draws, rows) which draws count for which row; None is all
    index: pd.Index | None = None  # of the rows, which a pandas `y` must then share

    def __len__(self) -> int:
        return self.outputs.shape[1]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)}, draws={self.draws})"

    @property
    def draws(self) -> int:
        """How many members, passes or posterior draws are mixed."""
        return self.outputs.shape[0]

    def tempered(self, temperature: Any) -> Self:
        """This prediction at another temperature, which replaces the present one."""
        temperature = self.by_target(temperature, "temperature")
        if not np.all(np.isfinite(temperature) & (temperature > 0)):
            raise InputError(f"A temperature must be positive and finite, not {temperature}.")
        return dataclasses.replace(self, temperature=temperature)

    def by_target(self, values: Any, what: str) -> Any:
        """One number, or one for each target, as float64."""
        return as_floats(values, what)[()]

    def uncalibrated(self) -> Self:
        """This prediction as the draws made it."""
        return self.tempered(1.0)

    def log_prob(self, y: Any) -> np.ndarray:
        """The mixture's log density, or log probability, of each value of `y`."""
        raise NotImplementedError

    def joint_log_prob(self, y: Any) -> np.ndarray:
        """(rows,) that of all of a row's targets together."""
        raise NotImplementedError

    def sample(self, key: jax.Array, count: int) -> np.ndarray:
        """(count, rows, ...) draws of y. Within a sample, all rows come from the same member."""
        raise NotImplementedError

    def mixture(self, outputs: Any, included: Any, chunk: Callable) -> Any:
        """The pytree whose methods do the arithmetic on one chunk; `chunk` cuts a row array."""
        raise NotImplementedError

    def evaluate(
        self, function: Callable, *by_row: np.ndarray, cost: int = 1, **shared: Any
    ) -> Any:
        """`function(mixture, *by_row, **shared)` over all rows, compiled, in float64.

        `cost` is how many times the size of the outputs the function needs as working space.
        """

        def one_chunk(rows: slice, size: int) -> Any:
            def chunk(array: Any) -> Any:
                return None if array is None else padded(array[rows], size)

            outputs = padded(self.outputs.read(rows), size, axis=1)
            included = None if self.included is None else chunk(self.included.T).T
            mixture = self.mixture(outputs.astype(float), included, chunk)
            return _compiled(function)(mixture, *map(chunk, by_row), **shared)

        draws, rows, width = self.outputs.shape
        # TPUs have no float64, and the results are wanted on the host anyway.
        with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return in_chunks(one_chunk, rows, CHUNK_VALUES // (draws * width * cost))

    def require_several_draws(self, what: str) -> None:
        if self.draws < 2:
            raise NotAssessableError(f"{what} is not assessable from one member. Fit two or more.")


@functools.lru_cache(maxsize=128)
def _compiled(function: Callable) -> Callable:
    return jax.jit(function, compiler_options=COMPILER_OPTIONS)

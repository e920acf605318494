"""The values that a likelihood's target can take."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self, TypeVar

import jax
import numpy as np

from uqflax.errors import InputError

# Rounding may put a bound this share inside a whole number that it should reach.
BOUND_ROUNDING = 1e-12

Array = TypeVar("Array", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True)
class Support:
    """The values that a target can take, in its own units. Counts are `Support(0, discrete=True)`.

    A discrete support holds the whole numbers from `low` to `high`. A continuous one holds the
    numbers between them, and a bound itself only if it is among the `atoms`: the values that have
    a probability of their own. At a whole number or an atom, `log_prob` is a mass.
    """

    low: float = -math.inf
    high: float = math.inf
    discrete: bool = False
    atoms: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["atoms"] = tuple(sorted(set(self.atoms)))
        if not self.low < self.high:
            raise InputError(f"A support needs low below high, not {self.low} and {self.high}.")
        if self.discrete and any(bound % 1 for bound in self.bounds):
            raise InputError(f"A discrete support needs whole bounds, not {self.bounds}.")
        if not set(self.atoms) <= set(() if self.discrete else self.bounds):
            raise InputError(f"Atoms must be bounds of a continuous support, not {self.atoms}.")

    @classmethod
    def union(cls, supports: Sequence[Self]) -> Self:
        """That of a mixture, whose parts must agree on which values have a mass."""
        if len({(support.discrete, support.atoms) for support in supports}) > 1:
            kinds = "; ".join(dict.fromkeys(map(str, supports)))
            raise InputError(f"A mass and a density cannot be mixed. The parts take: {kinds}.")
        low, high = min(s.low for s in supports), max(s.high for s in supports)
        return cls(low, high, supports[0].discrete, supports[0].atoms)

    def __str__(self) -> str:
        """In words, such as "whole numbers of 0 or more"."""
        low, high = self.low, self.high
        has_low, has_high = (self.discrete or bound in self.atoms for bound in (low, high))
        lower = f"of {low:.15g} or more" if has_low else f"above {low:.15g}"
        upper = f"up to {high:.15g}" if has_high else f"below {high:.15g}"
        limits = [words for words, bound in ((lower, low), (upper, high)) if math.isfinite(bound)]
        return f"{'whole ' if self.discrete else ''}numbers {' and '.join(limits)}".strip()

    @property
    def bounds(self) -> tuple[float, ...]:
        """Those that are finite."""
        return tuple(bound for bound in (self.low, self.high) if math.isfinite(bound))

    @property
    def is_real_line(self) -> bool:
        """Whether every number is possible, so that shifts and stretches change nothing."""
        return not (self.discrete or self.bounds)

    @property
    def has_mass(self) -> bool:
        """Whether any one value has a probability of its own."""
        return self.discrete or bool(self.atoms)

    def has_mass_at(self, y: Array) -> Array:
        """Where `y` is a whole number of a discrete support, or an atom."""
        if self.discrete:
            return (y % 1 == 0) & (y >= self.low) & (y <= self.high)
        is_low, is_high = (bound in self.atoms for bound in (self.low, self.high))
        return (y == self.low) & is_low | (y == self.high) & is_high

    def contains(self, y: Array) -> Array:
        """Where `y` is a possible value."""
        if self.discrete:
            return self.has_mass_at(y)
        return (y > self.low) & (y < self.high) | self.has_mass_at(y)

    def tighten(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The narrowest intervals that hold the same possible values, so that coverage is kept.

        An interval that holds none becomes the nearest one. NaN stays NaN.
        """
        if self.discrete:
            first = np.ceil(lower - BOUND_ROUNDING * np.maximum(np.abs(lower), 1))
            last = np.floor(upper + BOUND_ROUNDING * np.maximum(np.abs(upper), 1))
            is_between = first > last
            nearest = np.rint((lower[is_between] + upper[is_between]) / 2)
            first[is_between] = last[is_between] = nearest
            lower, upper = first + 0.0, last + 0.0  # which turns -0 into 0
        if not self.bounds:
            return lower, upper
        return lower.clip(self.low, self.high), upper.clip(self.low, self.high)

"""The values that a likelihood's target can take."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np

from uqflax.errors import InputError

# Rounding may put a bound this share inside a whole number that it should reach.
BOUND_ROUNDING = 1e-12

NAMED = {"none": ":", "counts": "0::whole"}  # for `Support.declared`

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
    def declared(cls, given: Any) -> Self:
        """From a support, None, or text: "0:", "0:1", "1:5:whole", "counts" or "none".

        A target may take the value of a bound that is declared, so each is an atom.
        """
        if isinstance(given, Support):
            low, high, discrete = given.low, given.high, given.discrete
        else:
            text = str(given).strip().lower()
            *ends, last = NAMED.get(text, text).split(":")
            discrete = len(ends) == 2 and last == "whole"
            try:
                first, second = ends if discrete else [*ends, last]
                low, high = float(first or "-inf"), float(second or "inf")
            except ValueError:
                raise InputError(
                    f"Cannot read the support {given!r}. Write LOW:HIGH, as in mass=0: or "
                    "share=0:1; LOW:HIGH:whole; counts; or none."
                ) from None
        bounds = cls(low, high, discrete).bounds
        return cls(low, high, discrete, () if discrete else bounds)

    @property
    def text(self) -> str:
        """What `declared` reads."""
        ends = (repr(float(end) + 0.0).removesuffix(".0") for end in (self.low, self.high))
        text = ":".join("" if "inf" in end else end for end in ends) + ":whole" * self.discrete
        return {spelled: name for name, spelled in NAMED.items()}.get(text, text)

    @classmethod
    def union(cls, supports: Sequence[Any]) -> Any:
        """That of a mixture, whose parts must agree on which values have a mass."""
        if targets := max(len(s.each) if isinstance(s, Supports) else 0 for s in supports):
            by_target = zip(*(support.by_target(targets) for support in supports), strict=True)
            return Supports.of([cls.union(each) for each in by_target])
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

    def by_target(self, targets: int) -> tuple["Support", ...]:
        """Itself for each target."""
        return (self,) * targets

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


@dataclasses.dataclass(frozen=True)
class Supports:
    """Those of several targets that differ. It stands in for a `Support`, with a (targets,) array
    for each number, and takes arrays with a last axis of targets."""

    each: tuple[Support, ...]
    is_real_line = False

    @classmethod
    def of(cls, each: Sequence[Support]) -> "Support | Supports":
        """One `Support` if they are all alike."""
        return each[0] if len(set(each)) == 1 else cls(tuple(each))

    def __str__(self) -> str:
        return f"{'; '.join(map(str, self.each))} (target by target)"

    def by_target(self, targets: int) -> tuple[Support, ...]:
        return self.each

    @property
    def low(self) -> np.ndarray:
        return np.array([support.low for support in self.each], float)

    @property
    def high(self) -> np.ndarray:
        return np.array([support.high for support in self.each], float)

    @property
    def discrete(self) -> np.ndarray:
        return np.array([support.discrete for support in self.each])

    @property
    def bounds(self) -> tuple[np.ndarray, ...]:
        """Infinite where a target has none."""
        return self.low, self.high

    @property
    def atoms(self) -> tuple[np.ndarray, ...]:
        """The lower ones and the upper ones, with NaN where a target has none."""
        ends = [[b if b in s.atoms else np.nan for b in (s.low, s.high)] for s in self.each]
        return tuple(np.transpose(ends))

    @property
    def has_mass(self) -> bool:
        return any(support.has_mass for support in self.each)

    def has_mass_at(self, y: Array) -> Array:
        is_whole = (y % 1 == 0) & (y >= self.low) & (y <= self.high)
        return is_whole & self.discrete | (y == self.atoms[0]) | (y == self.atoms[1])

    def contains(self, y: Array) -> Array:
        return (y > self.low) & (y < self.high) & ~self.discrete | self.has_mass_at(y)

    def tighten(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = [s.tighten(lower[..., t], upper[..., t]) for t, s in enumerate(self.each)]
        lower, upper = np.stack(ends, axis=-1)
        return lower, upper

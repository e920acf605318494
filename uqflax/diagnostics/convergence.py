"""One status for many R-hats, effective sample sizes or k-hats, allowing for their number."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from uqflax.data.axes import CHAINS, labelled
from uqflax.diagnostics.chains import ess_bulk, ess_tail, rhat, stuck_chains
from uqflax.diagnostics.loo import Loo

Status = Literal["pass", "fail", "not assessable"]

FALSE_ALARMS = 0.01  # of R-hat, over all quantities together
# The usual aim is 400, but the least of many noisy estimates falls far short of their true value.
MIN_ESS = 100
AMPLE_DRAWS = 800  # With fewer, even independent draws can seem to fall short of that.
MIN_CHAIN_LENGTH = 20
MAX_DIVERGENCES = 0.01  # for each step
MAX_HIGH_K = 0.01  # k-hat is noisy, so this share of points may lie from its threshold to 1


@dataclasses.dataclass(frozen=True, eq=False)
class Convergence:
    """Whether draws can be believed. Arrays are (quantities,), or None if not assessed."""

    status: Status
    summary: str
    rhat: Any = None
    ess_bulk: Any = None
    ess_tail: Any = None
    rhat_limit: Any = None
    stuck: Any = None  # (chains,) bool

    def __str__(self) -> str:
        return f"{self.status}: {self.summary}"


def check_chains(draws: ArrayLike, divergences: int = 0, steps: int | None = None) -> Convergence:
    """The status of (chains, draws, ...). A quantity that is one constant throughout is ignored.

    `divergences` are those of all chains, in `steps` each; by default a step is a draw.
    """
    draws = labelled(draws, "draws", CHAINS).values
    is_still = stuck_chains(draws)
    chains, length = np.shape(draws)[:2]
    x, is_still = np.reshape(draws, (chains, length, -1)), is_still.reshape(chains, -1)
    if not np.isfinite(x).all():
        return Convergence("fail", "Some draws are not finite: do not use the draws.")
    if why := too_short(chains, length):
        return Convergence("not assessable", why)
    # A rare indicator can rest in a healthy chain; a quantity that moves freely elsewhere cannot.
    moves_freely = (x[:, 1:] != x[:, :-1]).mean(axis=1).max(axis=0) > 0.1
    stuck = is_still.all(axis=1) | is_still[:, moves_freely].any(axis=1)
    varies = x.min(axis=(0, 1)) < x.max(axis=(0, 1))
    rhats, bulk, tail = rhat(x), ess_bulk(x), ess_tail(x)
    limit = rhat_limit(chains, length, max(varies.sum(), 1))

    def status() -> tuple[Status, str]:
        if stuck.any():
            return "fail", f"{stuck.sum()} of {chains} chains never moved: do not use the draws."
        if divergences > MAX_DIVERGENCES * chains * (steps or length):
            return "fail", f"{divergences:,} steps diverged, so the draws may be biased."
        if (rhats > limit).any():
            return "fail", (
                f"The chains disagree on {(rhats > limit).sum():,} of {varies.sum():,} quantities "
                f"(R-hat up to {np.nanmax(rhats):.3f}, limit {limit:.3f}), "
                "so they are not yet the posterior."
            )
        if np.isnan(rhats[varies]).any():
            return "not assessable", "A quantity takes too few different values for R-hat."
        if (least := np.nanmin([bulk, tail])) < MIN_ESS:
            short: Status = "fail" if chains * length >= AMPLE_DRAWS else "not assessable"
            return short, f"The draws are worth only {least:.0f} independent ones: draw more."
        if chains < 2:
            return "not assessable", "One chain cannot show what it has missed: run several."
        return "pass", (
            f"{chains} chains of {length:,} draws agree (R-hat up to {np.nanmax(rhats):.3f}), "
            f"and are worth {least:,.0f} independent draws or more."
        )

    return Convergence(*status(), rhats, bulk, tail, limit, stuck)


def too_short(chains: int, length: int) -> str | None:
    """Why chains of this length cannot be assessed, if that is so."""
    needed = max(MIN_CHAIN_LENGTH, chains)
    return f"Each chain has {length} draws, and needs {needed}." if length < needed else None


def check_loo(result: Loo) -> Convergence:
    """Whether a PSIS-LOO estimate can be believed."""
    high, points = result.pareto_k[result.influential], len(result.pareto_k)
    found = f"k-hat is above {result.k_threshold:.2f} at {high.size:,} of {points:,} points"
    if high.size > MAX_HIGH_K * points or (high > 1).any():
        return Convergence("fail", f"Pareto {found}: refit without each of them, or use K-fold.")
    return Convergence("pass", f"Pareto {found}.")


def rhat_limit(chains: int, length: int, quantities: int) -> float:
    """What the largest of these R-hats seldom exceeds in converged chains; at least 1.01.

    Split R-hat is a function of the F statistic between half chains. A chain counts as 100
    independent draws if it has so many, or as a quarter of its length if that is more.
    """
    half, halves = max(min(length, 100), length / 4) / 2, 2 * chains
    share = FALSE_ALARMS / (2 * quantities)  # Each has a bulk and a folded R-hat.
    f = special.fdtri(halves - 1, halves * (half - 1), 1 - share)
    return max(1.01, math.sqrt(1 + (f - 1) / half))

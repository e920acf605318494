"""Simulators of curves. Each maps (..., inputs) in the unit cube to (..., points), in NumPy or JAX.

The defaults for curves were chosen on those in `TUNING`, and never on the others.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np


def spectrum(x: Any, t: Any, xp: ModuleType) -> Any:
    """A power law with damped peaks, as of the microwave background."""
    size, tilt, spacing, depth, damping, phase = x
    peaks = 1 + (0.2 + 0.3 * depth) * xp.cos((22 + 5 * spacing) * t + phase)
    return (1 + size) * (0.2 + t) ** (tilt - 0.5) * peaks * xp.exp(-((t / (0.7 + damping)) ** 2))


def lines(x: Any, t: Any, xp: ModuleType) -> Any:
    """A sloping continuum, less a line that moves and one that stays."""
    level, slope, place, width, depth, other = x
    moving = (0.2 + 0.4 * depth) * xp.exp(
        -(((t - 0.3 - 0.15 * place) / (0.03 + 0.03 * width)) ** 2)
    )
    fixed = (0.1 + 0.3 * other) / (1 + ((t - 0.75) / 0.02) ** 2)
    return (1 + level + (slope - 0.5) * t) * (1 - moving - fixed)


def light_curve(x: Any, t: Any, xp: ModuleType) -> Any:
    """A supernova's rise and fall (Bazin et al. 2009), over a constant host."""
    size, start, rise, fall, host = x
    since = t - 0.15 - 0.15 * start
    burst = xp.exp(-since / (0.15 + 0.25 * fall)) / (1 + xp.exp(-since / (0.02 + 0.03 * rise)))
    return (2 + 4 * size) * burst + 0.5 + 0.5 * host


def ringdown(x: Any, t: Any, xp: ModuleType) -> Any:
    """A damped oscillator that settles on a drifting level."""
    size, frequency, decay, phase, level, drift = x
    swing = xp.exp(-(1 + 3 * decay) * t) * xp.sin((14 + 8 * frequency) * t + 1.5 * phase)
    return (0.5 + size) * swing + 2 * level + (drift - 0.5) * t**2


def plume(x: Any, t: Any, xp: ModuleType) -> Any:
    """A field on a grid that is 20 cells wide: a spill that has drifted and spread."""
    mass, east, north, spread = x
    row, column = xp.divmod(xp.arange(len(t)), 20)
    squares = (column / 19 - 0.3 - 0.4 * east) ** 2 + (row / row[-1] - 0.3 - 0.4 * north) ** 2
    width = 0.05 + 0.1 * spread
    return 1 + 0.1 * (1 + mass) * xp.exp(-squares / width) / width


def afterglow(x: Any, t: Any, xp: ModuleType) -> Any:
    """A decay over decades, which ends far below any fixed error."""
    size, rate, bend = x
    return (1 + size) * xp.exp(-(3 + 6 * rate) * t - 2 * bend * t**2)


class Simulator(NamedTuple):
    function: Callable
    inputs: int

    def __call__(self, x: Any, points: int = 500, xp: ModuleType = np) -> Any:
        return self.function(xp.moveaxis(x, -1, 0)[..., None], xp.linspace(0, 1, points), xp)


SIMULATORS = {
    "spectrum": Simulator(spectrum, 6),
    "lines": Simulator(lines, 6),
    "light_curve": Simulator(light_curve, 5),
    "ringdown": Simulator(ringdown, 6),
    "afterglow": Simulator(afterglow, 3),
    "plume": Simulator(plume, 4),
}
TUNING = "spectrum", "lines"

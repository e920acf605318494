"""Predictions on another scale, as a fitted model would make them."""

import numpy as np

from uqflax.data.scaling import Scaler
from uqflax.predictive import from_outputs


def scaled(p, shift=0.0, scale=1.0, logged=None):
    """The draws of `p` as those of `(y - shift) / scale`, after any logs."""
    logged = None if logged is None else np.full(p.targets, logged)
    scaler = Scaler(np.full(p.targets, shift), np.full(p.targets, scale), logged=logged)
    return from_outputs(p.parts[0].likelihood, p.outputs, scaler, is_flat=p.is_flat)

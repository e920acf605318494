"""Logging to Weights & Biases, which can neither stop nor slow a fit."""

from uqflax.tracking.listener import Tracking, WandB

__all__ = ["Tracking", "WandB"]

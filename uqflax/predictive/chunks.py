# SHIM FILE
# ruff: noqa
# mypy: ignore-errors
from uqflax.predictive.distribution import HELD_VALUES, Outputs, in_chunks, padded
import uqflax.predictive.classes

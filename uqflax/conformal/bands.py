# SHIM FILE
# ruff: noqa
from uqflax.conformal.intervals import Band, Bounds

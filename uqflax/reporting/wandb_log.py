# SHIM FILE
# ruff: noqa
from uqflax.tracking import Tracking, WandB

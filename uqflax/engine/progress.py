# SHIM FILE
# ruff: noqa
from uqflax.engine.callbacks import progress_bar

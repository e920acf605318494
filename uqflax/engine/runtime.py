# SHIM FILE
# ruff: noqa
from uqflax.engine.loop import Runtime

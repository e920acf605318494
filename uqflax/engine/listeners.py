# SHIM FILE
# ruff: noqa
from uqflax.engine.callbacks import Block, Listener, LocalLog

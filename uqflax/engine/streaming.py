# SHIM FILE
# ruff: noqa
from uqflax.engine.feed import data_for, is_streamed, StreamedData

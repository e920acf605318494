# SHIM FILE
# ruff: noqa
from uqflax.tables.reader import arrays_in

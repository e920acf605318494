# SHIM FILE
# ruff: noqa
from uqflax.tables.reader import Reading

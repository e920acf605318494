# SHIM FILE
# ruff: noqa
from uqflax.tables.notation import MISSING_LABELS, NUMBER

# SHIM FILE
# ruff: noqa
from uqflax.tables.kinds import counts_rows, holds_numbers, why_left_out

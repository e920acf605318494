# SHIM FILE
# ruff: noqa
from uqflax.tables.reader import Reading, as_table, read_table
from uqflax.tables.table import Table, as_row, join

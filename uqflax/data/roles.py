# SHIM FILE
# ruff: noqa
from uqflax.tables.roles import ASKED, DROPPED, Columns

# SHIM FILE
# ruff: noqa
from uqflax.tables.roles import find_sentinels

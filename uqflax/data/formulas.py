# SHIM FILE
# ruff: noqa
from uqflax.tables.notation import escaped, unescaped

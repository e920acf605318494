# SHIM FILE
# ruff: noqa
from uqflax.tables.table import encode_labels, encode_numbers

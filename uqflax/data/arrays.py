# SHIM FILE
# ruff: noqa
from uqflax.tables.containers import as_array, as_floats, as_pandas, column_names, names_columns, require_same_rows, row_labels
from uqflax.tables.containers import decode_bytes as decoded

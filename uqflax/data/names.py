# SHIM FILE
# ruff: noqa
from uqflax.tables.names import few, find_columns, fold, listing, match, suggest, tidy, words_of

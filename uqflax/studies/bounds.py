# SHIM FILE
# ruff: noqa
from uqflax.studies.suggest import candidates_within, parse_bounds

# SHIM FILE
# ruff: noqa
from uqflax.model.evaluate import COVERAGE
from uqflax.studies.compare import Repeats

# SHIM FILE
# ruff: noqa
from uqflax.studies.kfold import Folding

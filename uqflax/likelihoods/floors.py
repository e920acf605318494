# SHIM FILE
# ruff: noqa
from uqflax.likelihoods.likelihood import Floored

# SHIM FILE
# ruff: noqa
from uqflax.likelihoods.gaussian import NormalFamily, Normals

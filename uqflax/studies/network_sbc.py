# SHIM FILE
# ruff: noqa
from uqflax.studies.sbc import LIKELIHOOD, METHOD, NETWORK, ROWS, design, sbc

# SHIM FILE
# ruff: noqa
from uqflax.studies.sbc import Replicates, Sbc, sbc_custom

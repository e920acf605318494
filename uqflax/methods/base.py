# SHIM FILE
# ruff: noqa
from uqflax.methods.method import CPU_ROW_PASSES, Method, map_draws
from uqflax.engine.task import Draws
from uqflax.networks.architecture import Weights

weights_in = Weights.from_arrays

"""The methods, and all that one of your own needs. See docs/extending.md."""

from uqflax.engine.feed import DeviceData, scan_batches
from uqflax.engine.loop import LoopResult, Program, Runtime, run
from uqflax.engine.mesh import Cost
from uqflax.engine.placement import Placement
from uqflax.engine.sgd import SGD, TrainState, accumulate, train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.methods.bootstrap import Bootstrap
from uqflax.methods.dropout import Dropout
from uqflax.methods.ensemble import Ensemble
from uqflax.methods.laplace import Laplace
from uqflax.methods.last_layer import with_features
from uqflax.methods.mcmc import MCMC
from uqflax.methods.method import Method, fit_tasks, map_draws
from uqflax.methods.prior import check_draws, draw_weights, place_draws, posterior_loss
from uqflax.methods.sghmc import SGHMC
from uqflax.methods.sngp import SNGP
from uqflax.methods.swag import SWAG
from uqflax.methods.variational import Variational
from uqflax.networks import Weights

__all__ = [
    "METHODS",
    "SGD",
    "Batch",
    "Cost",
    "DeviceData",
    "Draws",
    "LoopResult",
    "Method",
    "Placement",
    "Program",
    "Recipe",
    "Replica",
    "Runtime",
    "Task",
    "TrainState",
    "Weights",
    "accumulate",
    "check_draws",
    "draw_weights",
    "fit_tasks",
    "map_draws",
    "place_draws",
    "posterior_loss",
    "run",
    "scan_batches",
    "train",
    "with_features",
]
METHODS: dict[str, type[Method]] = {
    "ensemble": Ensemble,
    "bootstrap": Bootstrap,
    "dropout": Dropout,
    "mcmc": MCMC,
    "laplace": Laplace,
    "variational": Variational,
    "swag": SWAG,
    "sghmc": SGHMC,
    "sngp": SNGP,
}

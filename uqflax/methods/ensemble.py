"""Deep ensembles (Lakshminarayanan et al. 2017), with randomised priors (Osband et al. 2018)."""

from collections.abc import Sequence
from typing import ClassVar

import jax

from uqflax.engine.descent import train
from uqflax.engine.runtime import Runtime
from uqflax.engine.tasks import DeviceData, Recipe, Task
from uqflax.methods.base import MAX_REPLICAS, Draws, Method
from uqflax.networks.architecture import Arrays, Mode, Weights
from uqflax.options import option

PRIOR = "prior:"  # marks the prior network's weights within a member's state


class Ensemble(Method):
    """Members that differ in their first weights, batch order and early-stopping rows."""

    members: int = option(
        8,
        "Networks in the ensemble; 1 for dropout, unless given.",
        at_least=1,
        at_most=MAX_REPLICAS,
    )
    prior_function: float | None = option(
        None,
        "Add to each member a fixed random network times this, such as 3, "
        "so that error bars grow away from the data.",
        above=0,
    )
    resample: ClassVar[bool] = False

    @property
    def draw_axes(self) -> dict[str, int]:
        return {"members": self.members}

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime | None) -> list[Draws]:
        trained = train(data, tasks, self.members, runtime, self.resample)
        return [Draws(weights._asdict(), history, failure) for weights, history, failure in trained]

    def init(self, recipe: Recipe, key: jax.Array, start: Weights | None) -> Weights:
        weights = super().init(recipe, key, start)
        if self.prior_function is None:
            return weights
        prior = recipe.architecture.init(jax.random.fold_in(key, 2**31))
        fixed = {PRIOR + path: array for path, array in (prior.params | prior.state).items()}
        return weights._replace(state=weights.state | fixed)

    def apply(
        self, recipe: Recipe, weights: Weights, x: jax.Array, key: jax.Array, mode: Mode
    ) -> tuple[jax.Array, Arrays]:
        outputs, state = super().apply(recipe, weights, x, key, mode)
        if self.prior_function is None:
            return outputs, state
        fixed = {p.removeprefix(PRIOR): a for p, a in state.items() if p.startswith(PRIOR)}
        prior, _ = super().apply(recipe, Weights(fixed, fixed), x, key, "predict")
        means = recipe.likelihood.locations(recipe.targets)
        return outputs.at[:, :means].add(self.prior_function * prior[:, :means]), state

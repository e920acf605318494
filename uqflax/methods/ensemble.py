"""Deep ensembles (Lakshminarayanan et al. 2017), with randomised priors (Osband et al. 2018)."""

import jax

from uqflax.data.inputs import Inputs
from uqflax.engine.task import Recipe
from uqflax.methods.method import MAX_REPLICAS, Method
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
    shards = True

    @property
    def draw_axes(self) -> dict[str, int]:
        return {"members": self.members}

    @property
    def _is_its_network(self) -> bool:
        return self.prior_function is None and type(self).apply is Ensemble.apply

    def init(self, recipe: Recipe, key: jax.Array, start: Weights | None) -> Weights:
        weights = super().init(recipe, key, start)
        if self.prior_function is None:
            return weights
        prior = recipe.architecture.init(jax.random.fold_in(key, 2**31))
        fixed = {PRIOR + path: array for path, array in (prior.params | prior.state).items()}
        return weights._replace(state=weights.state | fixed)

    def apply(
        self, recipe: Recipe, weights: Weights, x: Inputs, key: jax.Array, mode: Mode
    ) -> tuple[jax.Array, Arrays]:
        outputs, state = super().apply(recipe, weights, x, key, mode)
        if self.prior_function is None:
            return outputs, state
        fixed = {p.removeprefix(PRIOR): a for p, a in state.items() if p.startswith(PRIOR)}
        prior, _ = super().apply(recipe, Weights(fixed, fixed), x, key, "predict")
        means = recipe.likelihood.locations(recipe.targets)
        return outputs.at[..., :means].add(self.prior_function * prior[..., :means]), state

"""Monte Carlo dropout (Gal and Ghahramani 2016), for one network or an ensemble of them."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.engine.feed import DeviceData
from uqflax.engine.loop import Runtime
from uqflax.engine.task import Draws, Recipe, Task
from uqflax.errors import InputError
from uqflax.factories import Factory
from uqflax.methods.ensemble import Ensemble
from uqflax.methods.method import MAX_REPLICAS, map_draws
from uqflax.networks import Network
from uqflax.networks.architecture import Weights
from uqflax.networks.trunk import AfterTrunk, Pass, hoist_shared
from uqflax.options import option

DEFAULT_RATE = 0.05
AS_BUILT = "as_built"  # among the arrays if some layers drop out, and others were built not to


class Dropout(Ensemble):
    """Dropout stays on at prediction.

    Each pass has one set of masks for all rows, so it is a function of the input, and a row's
    prediction does not depend on the rows beside it.
    """

    members: int = option(1, "Networks in the ensemble.", at_least=1, at_most=MAX_REPLICAS)
    passes: int = option(100, "Dropout masks for each member.", at_least=1, at_most=MAX_REPLICAS)

    @property
    def draw_axes(self) -> dict[str, int]:
        return {"members": self.members, "passes": self.passes}

    def with_passes(self, passes: int) -> Self:
        return self.replace(passes=passes)

    def network_for(self, network: Network | Factory) -> Network | Factory:
        if isinstance(network, Network) and network.dropout is None:
            return network.replace(dropout=DEFAULT_RATE)
        return network

    def feature_passes(self, recipe: Recipe) -> tuple[Pass, ...]:
        # Otherwise `fit` turns dropout on in the trunk too.
        return super().feature_passes(recipe) if recipe.architecture.profile.is_random else ()

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        built = tasks[0].recipe.architecture
        # If no layer was built with its dropout on, then choosing this method turns it on in all.
        used = built if built.profile.is_random else built.with_all_dropout()
        if not used.profile.is_random:
            raise InputError(
                "MC dropout needs a network with a dropout layer whose rate is above 0. "
                "Add one, or use the ensemble method."
            )
        tasks = [dataclasses.replace(t, recipe=t.recipe.replace(architecture=used)) for t in tasks]
        fitted = super().fit(data, tasks, runtime)
        if used is built and built.with_all_dropout() is not built:
            for draws in fitted:
                draws.arrays[AS_BUILT] = np.ones(self.members, bool)
        return fitted

    def outputs(self, recipe: Recipe, arrays: dict, x: Inputs, key: jax.Array) -> jax.Array:
        if AS_BUILT not in arrays:
            recipe = recipe.replace(architecture=recipe.architecture.with_all_dropout())
        recipe, x = self._after_trunk(recipe, x)

        def one_row(weights: Weights, masks: jax.Array, row: Inputs) -> jax.Array:
            return self.apply(recipe, weights, take_rows(row, None), masks, "dropout")[0][0]

        def one_member(member: tuple[Weights, jax.Array]) -> jax.Array:
            weights, index = member

            def one_pass(number: jax.Array) -> jax.Array:
                masks = jax.random.fold_in(jax.random.fold_in(key, index), number)
                return jax.vmap(one_row, (None, None, 0))(weights, masks, x)

            return map_draws(one_pass, jnp.arange(self.passes), recipe, num_rows(x))

        members = Weights.from_arrays(arrays), jnp.arange(self.members)
        of_member = hoist_shared(one_member, members) if recipe.architecture.frozen else one_member
        passes = jax.lax.map(of_member, members)
        return passes.reshape(-1, *passes.shape[2:])

    def _after_trunk(self, recipe: Recipe, x: Inputs) -> tuple[Recipe, Inputs]:
        """A costly frozen trunk takes the batch whole, as only the masks need single rows."""
        whole, rows = recipe.architecture, num_rows(x)
        if whole.frozen and rows > 2 and type(self).apply is Ensemble.apply:
            passes: list[Pass] = [("dropout", None)]
            passes += [] if self.prior_function is None else [("predict", None)]
            rest = AfterTrunk.cut(whole, passes, recipe.dropout, rows)
            draws = self.members * self.passes
            if rest and draws * rest.profile.activations < whole.profile.activations:
                return recipe.replace(architecture=rest), rest.features(x, recipe.dropout)
        return recipe, x

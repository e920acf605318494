"""Monte Carlo dropout (Gal and Ghahramani 2016), for one network or an ensemble of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.runtime import Runtime
from uqflax.engine.tasks import DeviceData, Recipe, Task
from uqflax.errors import InputError
from uqflax.methods.base import MAX_REPLICAS, Draws, map_draws, weights_in
from uqflax.methods.ensemble import Ensemble
from uqflax.networks.base import Network
from uqflax.options import option

DEFAULT_RATE = 0.05
AS_BUILT = "as_built"  # among the arrays if some layers drop out, and others were built not to


class Dropout(Ensemble):
    """Dropout stays on at prediction. Each pass has one set of masks for all rows, so it is a
    function of the input, and a row's prediction does not depend on the rows beside it."""

    members: int = option(1, "Networks in the ensemble.", at_least=1, at_most=MAX_REPLICAS)
    passes: int = option(100, "Dropout masks for each member.", at_least=1, at_most=MAX_REPLICAS)

    @property
    def draw_axes(self) -> dict[str, int]:
        return {"members": self.members, "passes": self.passes}

    def with_passes(self, passes: int) -> Self:
        return self.replace(passes=passes)

    def network_for(self, network: Any) -> Any:
        is_open = isinstance(network, Network) and network.dropout is None
        return network.replace(dropout=DEFAULT_RATE) if is_open else network

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime | None) -> list[Draws]:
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

    def outputs(self, recipe: Recipe, arrays: dict, x: jax.Array, key: jax.Array) -> jax.Array:
        if AS_BUILT not in arrays:
            recipe = recipe.replace(architecture=recipe.architecture.with_all_dropout())

        def one_member(member: tuple) -> jax.Array:
            weights, index = member

            def one_pass(number: jax.Array) -> jax.Array:
                masks = jax.random.fold_in(jax.random.fold_in(key, index), number)
                one_row = lambda row: self.apply(recipe, weights, row[None], masks, "dropout")[0][0]  # noqa: E731
                return jax.vmap(one_row)(x)

            return map_draws(one_pass, jnp.arange(self.passes), recipe, len(x))

        passes = jax.lax.map(one_member, (weights_in(arrays), jnp.arange(self.members)))
        return passes.reshape(-1, *passes.shape[2:])

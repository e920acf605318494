"""A member that is more than its network, as an NNX module."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from uqflax.data.inputs import Inputs
from uqflax.engine.task import Recipe
from uqflax.networks.architecture import Weights


class Member(nnx.Module):
    """It gives the outputs of `Method.apply`, and has the attributes of its `network`."""

    def __init__(self, network: nnx.Module, recipe: Recipe, weights: Weights, key: jax.Array):
        architecture = recipe.architecture

        def call(network: nnx.Module, x: Inputs) -> jax.Array:
            now = architecture.weights_of(network)
            whole = Weights(weights.params | now.params, weights.state | now.state)
            outputs, _ = recipe.method.apply(recipe, jax.device_put(whole), x, key, "predict")
            return outputs[..., : architecture.outputs]

        self.network = network
        self._call: Callable = call

    def __call__(self, x: Inputs) -> jax.Array:
        return self._call(self.network, x)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "network" not in vars(self):  # NNX probes for its own.
            raise AttributeError(name)
        return getattr(self.network, name)

"""Any NNX module as two pure functions, `init` and `apply`, on plain dicts of arrays."""

import dataclasses
import functools
import inspect
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from uqflax.errors import InputError, NotAssessableError
from uqflax.factories import Factory
from uqflax.networks.base import Network
from uqflax.networks.dropout import set_rate

Arrays = dict[str, Any]
# "train" turns on dropout and updates batch statistics; "dropout" turns on dropout alone.
Mode = Literal["train", "predict", "dropout"]
TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}
SHARED = "likelihood"  # the name of the likelihood's own parameters among the network's


class Weights(NamedTuple):
    """Arrays by their path in the module, such as "hidden.0.kernel"."""

    params: Arrays  # what gradients change
    state: Arrays  # all else, such as batch statistics

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {path: list(array.shape) for path, array in (self.params | self.state).items()}


class Profile(NamedTuple):
    """What one pass over one row involves."""

    weights: int
    activations: int  # values computed
    convolves: bool
    is_random: bool  # with dropout on


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network with its sizes. Equal architectures share compiled programs."""

    network: Network | Factory
    input_shape: tuple[int, ...]  # of one row
    outputs: int
    shared: int = 0  # learned values that follow the outputs and are the same for every row
    # The module's graph, then the shapes of its parameters, random streams and other state. It is
    # part of equality, since one factory may build different modules at different times.
    template: tuple = dataclasses.field(init=False, repr=False, hash=False)

    def __post_init__(self) -> None:
        # A `Network` is fixed by its options, so the tasks of a batch need trace it only once.
        trace = _template_once if isinstance(self.network, Network) else _template
        object.__setattr__(self, "template", trace(self.network, self.input_shape, self.outputs))

    def build(self, key: jax.Array) -> nnx.Module:
        """A freshly initialised module."""
        return _build(self.network, self.input_shape, self.outputs, key)

    def init(self, key: jax.Array) -> Weights:
        return self.weights_of(self.build(key))

    def weights_of(self, module: nnx.Module) -> Weights:
        """The weights of a module that has this architecture. Shared values start at 0."""
        _, params, _, state = _split(module)
        shared = {SHARED: jnp.zeros(self.shared, jnp.float32)} if self.shared else {}
        return Weights(_by_path(params) | shared, _by_path(state))

    def module(self, weights: Weights, key: jax.Array, dropout: Any = None) -> nnx.Module:
        """The module with these weights. `key` seeds any random streams that it stores."""
        graph, params, streams, state = self.template
        fresh = {
            path: jax.random.fold_in(key, i) if _is_key(like) else jnp.zeros(like.shape, like.dtype)
            for i, (path, like) in enumerate(streams[1].items())
        }
        parts = _fill(params, weights.params), _fill(streams, fresh), _fill(state, weights.state)
        module = nnx.merge(graph, *parts, copy=True)
        if dropout is not None:
            set_rate(module, dropout)
        return module

    def modules(self, stacked: Weights, key: jax.Array, dropout: Any = None) -> list[nnx.Module]:
        """One module for each of some (members, ...) weights, ready to predict."""
        if stacked.shapes.keys() != self.shapes.keys():
            raise NotAssessableError(
                "These members are more than their networks, as with a prior function. "
                "Use as_function."
            )
        leaves, structure = jax.tree.flatten(stacked)
        each = [jax.tree.unflatten(structure, member) for member in zip(*leaves, strict=True)]
        modules = [self.module(jax.device_put(weights), key, dropout) for weights in each]
        for module in modules:
            module.eval()
        return modules

    def apply(
        self,
        weights: Weights,
        x: jax.Array,
        key: jax.Array,
        mode: Mode,
        dtype: Any = None,
        dropout: Any = None,
    ) -> tuple[jax.Array, Arrays]:
        """(rows, *input_shape) -> (rows, outputs + shared), and the updated state.

        With a `dtype`, the network computes in it. What goes in and comes out stays float32.
        `dropout`, which may be traced, replaces the rate of a built-in network.
        """
        stored_key, call_key = jax.random.split(key)
        x, params = optax.tree.cast((x, weights.params), dtype)
        module = self.module(weights._replace(params=params), stored_key, dropout)
        _set_mode(module, mode)
        flags = {name: on == (mode != "predict") for name, on in TRAINING_FLAGS.items()}
        offered = flags | {"rngs": nnx.Rngs(call_key)}
        wanted = inspect.signature(module).parameters
        outputs = module(x, **{name: offered[name] for name in offered if name in wanted})
        if (shape := getattr(outputs, "shape", None)) != (len(x), self.outputs):
            raise InputError(
                f"The network must return shape (rows, {self.outputs}) for this likelihood, "
                f"but gave {shape or type(outputs).__name__} for {len(x)} row(s)."
            )
        outputs = outputs.astype(jnp.float32)
        if self.shared:
            shared = jnp.broadcast_to(weights.params[SHARED], (len(x), self.shared))
            outputs = jnp.concatenate([outputs, shared], axis=-1)
        updated = _by_path(_split(module)[3])
        state = {p: jnp.asarray(updated.get(p, old), old.dtype) for p, old in weights.state.items()}
        return outputs, state

    @property
    def shapes(self) -> dict[str, list[int]]:
        _, (_, params), _, (_, state) = self.template
        shared = {SHARED: np.zeros(self.shared)} if self.shared else {}
        return Weights(params | shared, state).shapes

    def check(self, found: dict[str, list[int]], source: str) -> None:
        """Refuse the shapes of some weights unless they are exactly this architecture's."""
        wanted = self.shapes
        for path in sorted(found.keys() | wanted.keys()):
            if found.get(path) != wanted.get(path):
                raise InputError(
                    f"The weight {path} is {found.get(path, 'absent')} in {source}, but "
                    f"{wanted.get(path, 'absent')} in the network. Give the network that made it."
                )

    @property
    def width(self) -> int:
        """Of what `apply` returns."""
        return self.outputs + self.shared

    @property
    def profile(self) -> Profile:
        return _profile(self)


def _build(network: Any, input_shape: tuple[int, ...], outputs: int, key: jax.Array) -> nnx.Module:
    inputs = input_shape if len(input_shape) > 1 else input_shape[0]
    rngs = nnx.Rngs(key)
    if isinstance(network, Network):
        return network.build(inputs, outputs, rngs)
    if isinstance(network.function, nnx.Module):
        raise InputError("Give the module's class as the network, and its weights as start=.")
    # Insisting on `rngs` also keeps a saved config from calling functions of other kinds.
    if "rngs" in network.parameters:
        for sizes in ((inputs, outputs), ()):
            if network.accepts(*sizes, rngs=rngs):
                return network(*sizes, rngs=rngs)
    raise InputError(
        f"The network {network.text()} must take (inputs, outputs, rngs), or just (rngs), "
        "besides the arguments given. Wrap it in a function that does."
    )


def _template(network: Any, input_shape: tuple[int, ...], outputs: int) -> tuple:
    graph, *parts = jax.eval_shape(
        lambda: _split(_build(network, input_shape, outputs, jax.random.key(0)))
    )
    return graph, *((jax.tree.structure(part), _by_path(part)) for part in parts)


_template_once = functools.lru_cache(maxsize=256)(_template)


def _split(module: nnx.Module) -> tuple:
    if not isinstance(module, nnx.Module):
        raise InputError(f"A network must be a flax.nnx.Module, not {type(module).__name__}.")
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _by_path(tree: Any) -> Arrays:
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    leaves = jax.tree.leaves_with_path(tree)
    return {name(path).removesuffix(".value"): leaf for path, leaf in leaves}


def _fill(template: tuple, arrays: Arrays) -> Any:
    structure, shapes = template
    return jax.tree.unflatten(structure, [arrays[path] for path in shapes])


def _is_key(like: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(like.dtype, jax.dtypes.prng_key)


def _set_mode(module: nnx.Module, mode: Mode) -> None:
    module.eval() if mode == "predict" else module.train()
    if mode == "dropout":
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.BatchNorm):
                layer.__class__ = _with_stored_statistics(type(layer))


@functools.cache
def _with_stored_statistics(kind: Any) -> type[nnx.BatchNorm]:
    """A BatchNorm that ignores its caller, whose one `train` flag may also switch dropout."""

    class Stored(kind):
        def __call__(self, x: jax.Array, use_running_average: Any = None, **rest: Any) -> jax.Array:
            return super().__call__(x, use_running_average=True, **rest)

    return Stored


@functools.lru_cache(maxsize=256)
def _profile(architecture: Architecture) -> Profile:
    weights = jax.eval_shape(lambda: architecture.init(jax.random.key(0)))
    rows = jax.ShapeDtypeStruct((2, *architecture.input_shape), jnp.float32)
    program = jax.make_jaxpr(lambda w, x: architecture.apply(w, x, jax.random.key(0), "dropout"))
    jaxpr = program(weights, rows)
    computed = sum(math.prod(out.aval.shape) for step in jaxpr.eqns for out in step.outvars)
    return Profile(
        weights=sum(leaf.size for leaf in jax.tree.leaves(weights)),
        activations=computed // 2,
        convolves="conv_general_dilated" in (text := str(jaxpr)),
        is_random="random_bits" in text,
    )

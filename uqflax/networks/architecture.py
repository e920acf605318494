"""Any NNX module as two pure functions, `init` and `apply`, on plain dicts of arrays."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from uqflax.errors import InputError, NotAssessableError
from uqflax.factories import Factory
from uqflax.networks import modes
from uqflax.networks.base import Network
from uqflax.networks.dropout import set_rate
from uqflax.networks.modes import Mode
from uqflax.networks.survey import (
    Survey,
    is_within,
    only_multiplies,
    survey,
    total_loss,
    values_computed,
)
from uqflax.networks.template import Arrays, Template, arrays_of, by_path, held, tracers_as_arrays

SHARED = "likelihood"  # the name of the likelihood's own parameters among the network's
OWN_LOSS = "network:loss"  # in the state after a training pass, if the module has sown losses
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Weights(NamedTuple):
    """Arrays by their path in the module, such as "hidden.0.kernel"."""

    params: Arrays  # what gradients change
    state: Arrays  # all else, such as batch statistics, constants and frozen parameters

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
    all_dropout: bool = False  # also that of the layers built with `deterministic=True`
    same_constants: bool = False  # for every key
    # It is part of equality, since one factory may build different modules at different times.
    template: Template = dataclasses.field(init=False, repr=False, hash=False)
    survey: Survey = dataclasses.field(init=False, repr=False, compare=False)
    # Whether the module needs the values of its constants while it is built.
    is_eager: bool = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        try:
            self._trace(is_eager=False)
        except (*NEEDS_VALUES, jax.errors.UnexpectedTracerError):
            try:  # As for `float(jnp.sqrt(width))`, or a lambda that holds such an array.
                self._trace(is_eager=True)
            except jax.errors.UnexpectedTracerError as error:
                raise InputError(
                    "The network keeps a random array outside its attributes, as in a lambda, so "
                    "members cannot each have their own. Make it an attribute of a module."
                ) from error

    def _trace(self, is_eager: bool) -> None:
        # A built-in network is fixed by its options, so a batch of tasks need trace it only once.
        trace = _template_once if self.is_built_in else _template
        template = trace(self.network, self.input_shape, self.outputs, is_eager)
        vars(self).update(template=template, is_eager=is_eager)
        vars(self).update(survey=Survey() if self.is_built_in else _survey(self))

    @property
    def is_built_in(self) -> bool:
        network = self.network
        return isinstance(network, Network) and network.build.__module__.startswith("uqflax.")

    @property
    def needs_x64(self) -> bool:
        """Whether the module has arrays that only JAX's 64-bit mode can hold."""
        wide = "float64", "complex128", "int64", "uint64"
        return any(str(like.dtype) in wide for like in self.template.likes.values())

    def with_all_dropout(self) -> Self:
        """Itself, unless some layers were built with their dropout off."""
        if self.is_built_in:
            return self
        module = nnx.eval_shape(lambda: self.build(jax.random.key(0)))
        is_same = not modes.layers_with(module, "deterministic")
        return self if is_same else dataclasses.replace(self, all_dropout=True)

    def build(self, key: jax.Array) -> nnx.Module:
        """A freshly initialised module."""
        return _build(self.network, self.input_shape, self.outputs, self.is_eager, key)

    def init(self, key: jax.Array) -> Weights:
        weights = self.weights_of(self.build(key))
        if self.same_constants:
            return weights._replace(state=self.weights_of(self.build(jax.random.key(0))).state)
        return weights

    def weights_of(self, module: nnx.Module) -> Weights:
        """The weights of a module that has this architecture. Shared values start at 0."""
        likes, trained = self.template.likes, self.template.params.likes.keys() - self.survey.frozen
        sown = *self.survey.recorded, *by_path(nnx.state(module, nnx.Intermediate))
        params: Arrays = {}
        state: Arrays = {}
        for path, array in arrays_of(module).items():
            if path in likes:
                (params if path in trained else state)[path] = held(array, likes[path])
            elif not any(is_within(path, name) for name in sown):
                state[path] = jnp.asarray(array)  # for `check` to name
        shared = {SHARED: jnp.zeros(self.shared, jnp.float32)} if self.shared else {}
        return Weights(params | shared, state)

    def modules(self, stacked: Weights, key: jax.Array, dropout: Any = None) -> list[nnx.Module]:
        """One module for each of some (members, ...) weights, ready to predict."""
        arrays = stacked.params | stacked.state
        if arrays.keys() != self.shapes.keys():
            raise NotAssessableError(
                "These members are more than their networks, as with a prior function. "
                "Use as_function."
            )
        modules = []
        for number, values in enumerate(zip(*arrays.values(), strict=True)):
            own = self.template.declared(jax.device_put(dict(zip(arrays, values, strict=True))))
            modules.append(self._module(own, jax.random.fold_in(key, number), "predict", dropout))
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

        With a `dtype`, the network computes in it as far as it can. What goes in and comes out
        stays float32. `dropout`, which may be traced, replaces the rate of a built-in network.
        """
        x_dtype, dtype = _casts(self, dtype) if dtype and not self.is_built_in else (dtype, dtype)
        x = x.astype(x_dtype) if x_dtype else x
        given = self.template.declared(weights.params | weights.state, dtype)
        outputs, module = self._call(given, x, key, mode, dtype, dropout)
        outputs = outputs.astype(jnp.float32)
        if self.shared:
            shared = jnp.broadcast_to(weights.params[SHARED], (len(x), self.shared))
            outputs = jnp.concatenate([outputs, shared], axis=-1)
        state = dict(weights.state)
        for path, after in arrays_of(module).items():
            if path in state and after is not given[path]:
                like, old = self.template.likes[path], state[path]
                state[path] = jnp.asarray(held(after, like), old.dtype)
                if given[path].dtype != like.dtype:  # Being rounded for this pass is no update.
                    state[path] = jnp.where(after == given[path], old, state[path])
        if mode == "train" and self.survey.losses:
            state[OWN_LOSS] = total_loss(module, self.survey.losses)
        return outputs, state

    def _module(self, arrays: Arrays, key: jax.Array, mode: Mode, dropout: Any) -> nnx.Module:
        module = self.template.module(arrays, key)
        if dropout is not None:
            set_rate(module, dropout)
        modes.set_mode(module, mode, self.all_dropout)
        return module

    def _call(
        self,
        arrays: Arrays,
        x: jax.Array,
        key: jax.Array,
        mode: Mode,
        dtype: Any = None,
        dropout: Any = None,
    ) -> tuple[jax.Array, nnx.Module]:
        stored_key, call_key = jax.random.split(key)
        module = self._module(arrays, stored_key, mode, dropout)
        if dtype == jnp.float32:
            modes.widen(module)
        outputs = modes.call(module, x, call_key, mode)
        if (shape := getattr(outputs, "shape", None)) != (len(x), self.outputs):
            raise InputError(
                f"The network must return shape (rows, {self.outputs}) for this likelihood, "
                f"but gave {shape or type(outputs).__name__} for {len(x)} row(s)."
            )
        if jnp.iscomplexobj(outputs):
            raise InputError("The network's outputs are complex. Return real parts or magnitudes.")
        return outputs, module

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of `Weights`, which hold complex values and keys with one more axis."""
        shapes = {
            path: list(like.shape if _is_real(like) else jax.eval_shape(held, like, like).shape)
            for path, like in self.template.likes.items()
        }
        return shapes | ({SHARED: [self.shared]} if self.shared else {})

    def check(self, found: dict[str, list[int]], source: str) -> None:
        """Refuse the shapes of some weights unless they are exactly this architecture's."""
        wanted, declared = self.shapes, Weights(self.template.likes, {}).shapes
        for path in sorted(found.keys() | wanted.keys()):
            if found.get(path) not in (wanted.get(path), declared.get(path, "")):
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


def _build(
    network: Any, input_shape: tuple[int, ...], outputs: int, is_eager: bool, key: jax.Array
) -> nnx.Module:
    inputs = input_shape if len(input_shape) > 1 else input_shape[0]
    rngs = nnx.Rngs(key)
    evaluation = jax.ensure_compile_time_eval if is_eager else contextlib.nullcontext
    with tracers_as_arrays(), evaluation():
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


def _template(network: Any, input_shape: tuple[int, ...], outputs: int, is_eager: bool) -> Template:
    try:
        return Template.of(
            lambda: _build(network, input_shape, outputs, is_eager, jax.random.key(0))
        )
    except NEEDS_VALUES as error:
        if not is_eager:
            raise
        raise InputError(
            "The network reads random values as Python or NumPy numbers while it is built, but "
            "members are built together, under jax.jit. Compute them with jax.numpy."
        ) from error


_template_once = functools.lru_cache(maxsize=256)(_template)


def _is_real(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, jnp.floating)


def _two_rows(architecture: Architecture, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, *architecture.input_shape), dtype)


@functools.lru_cache(maxsize=256)
def _survey(architecture: Architecture) -> Survey:
    def forward(arrays: Arrays, x: jax.Array) -> tuple:
        return architecture._call(arrays, x, jax.random.key(0), "train")

    return survey(forward, architecture.template, _two_rows(architecture))


@functools.lru_cache(maxsize=256)
def _casts(architecture: Architecture, dtype: Any) -> tuple[Any, Any]:
    """The dtypes of the input and of the parameters, where None keeps their own.

    An input is rounded only if it is just multiplied by weights, so token ids stay distinct.
    """
    template = architecture.template
    mode: Mode = "predict" if dtype == jnp.float32 else "train"

    def forward(x: jax.Array, arrays: Arrays) -> jax.Array:
        given = template.declared(arrays, dtype)
        return architecture._call(given, x, jax.random.key(0), mode, dtype)[0]

    for x_dtype in dict.fromkeys((dtype, jnp.float32)):
        # An FFT, or a scan whose carry changes its dtype, refuses some precisions.
        with contextlib.suppress(TypeError, ValueError):
            jaxpr = jax.make_jaxpr(forward)(_two_rows(architecture, x_dtype), template.likes).jaxpr
            if x_dtype == jnp.float32 or only_multiplies(jaxpr, jaxpr.invars[:1]):
                return x_dtype, dtype
    return None, None


@functools.lru_cache(maxsize=256)
def _profile(architecture: Architecture) -> Profile:
    shared = {SHARED: jax.ShapeDtypeStruct((architecture.shared,), jnp.float32)}
    weights = Weights(architecture.template.likes | shared, {})
    program = jax.make_jaxpr(lambda w, x: architecture.apply(w, x, jax.random.key(0), "dropout"))
    jaxpr = program(weights, _two_rows(architecture))
    return Profile(
        weights=sum(map(math.prod, architecture.shapes.values())),
        activations=values_computed(jaxpr, nested=not architecture.is_built_in) // 2,
        convolves="conv_general_dilated" in (text := str(jaxpr)),
        is_random="random_bits" in text,
    )

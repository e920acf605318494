"""Any NNX module as two pure functions, `init` and `apply`, on plain dicts of arrays."""

import contextlib
import copy
import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from uqflax.data.devices import host_device
from uqflax.data.inputs import Inputs, num_rows
from uqflax.errors import InputError, NotAssessableError
from uqflax.factories import Factory
from uqflax.networks.analysis import (
    Analysis,
    analyse,
    cast_leaves,
    count_activations,
    is_within,
    mean_metrics,
    primitives,
    roundable_inputs,
    total_loss,
)
from uqflax.networks.frozen import frozen_layers, lineage, set_to_inference, unmatched
from uqflax.networks.network import Network, set_dropout_rate
from uqflax.networks.template import (
    Arrays,
    Mode,
    Template,
    arrays_of,
    by_path,
    call_module,
    compute_in_float32,
    layers_with,
    set_mode,
    stored_shape,
    to_host,
    to_storage,
    tracers_as_arrays,
    use_stored_statistics,
)

SHARED = "likelihood"  # the name of the likelihood's own parameters among the network's
AUXILIARY_LOSS = "network:loss"  # in the state after a training pass, if the module has sown losses
METRICS = "network:metrics"  # likewise, a dict of the metrics that it has sown
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
FlatSpec = tuple[tuple[jax.ShapeDtypeStruct, ...], Any]  # leaves and structure, which have a hash


class Weights(NamedTuple):
    """A network's arrays, in two dicts whose keys are paths such as "hidden.0.kernel".

    Those of several members are stacked on a leading axis. A method may add keys of its own to
    either dict, and the network ignores them.
    """

    params: Arrays  # what gradients change
    state: Arrays  # all else, such as batch statistics and constants, but none that members share

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> Self:
        """The weights among a method's `Draws.arrays`."""
        return cls(arrays["params"], arrays.get("state", {}))

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {path: list(array.shape) for path, array in (self.params | self.state).items()}


class Profile(NamedTuple):
    """What one pass over one row involves."""

    weights: int  # of a member's own
    activations: int  # values computed
    convolves: bool
    is_random: bool  # with dropout on


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network with its sizes, as the pure functions `init` and `apply`.

    It is a pytree whose leaves are the frozen weights, so those enter compiled code as arguments.
    Equal architectures share compiled programs, whatever their frozen weights are.
    """

    network: Network | Factory
    input_spec: Inputs = dataclasses.field(compare=False)  # `jax.ShapeDtypeStruct`s of one row
    outputs: int
    shared: int = 0  # learned values that follow the outputs and are the same for every row
    all_dropout: bool = False  # also that of the layers built with `deterministic=True`
    same_constants: bool = False  # for every key
    positions: tuple[int, ...] | None = ()  # the axes between rows and outputs; None takes any
    trainable: tuple[str, ...] = ()  # patterns of the paths that members own; () is all
    # The weights that members share. `as_built` or `with_frozen` attaches them.
    frozen: Arrays = dataclasses.field(default_factory=dict, repr=False, compare=False)
    # It is part of equality, since one factory may build different modules at different times.
    template: Template = dataclasses.field(init=False, repr=False, hash=False)
    analysis: Analysis = dataclasses.field(init=False, repr=False, compare=False)
    # Whether the module needs the values of its constants while it is built.
    is_eager: bool = dataclasses.field(init=False, repr=False, compare=False)
    _flat_spec: FlatSpec = dataclasses.field(init=False, repr=False)
    _frozen_paths: frozenset[str] = dataclasses.field(init=False, repr=False, compare=False)
    _frozen_layers: frozenset[str] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        leaves, structure = jax.tree.flatten(self.input_spec)
        dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves]
        narrowed = tuple(map(jax.ShapeDtypeStruct, [leaf.shape for leaf in leaves], dtypes))
        vars(self).update(_flat_spec=(narrowed, structure))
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

    def tree_flatten(self) -> tuple[tuple[Arrays], Self]:
        return (self.frozen,), self._bare

    @classmethod
    def tree_unflatten(cls, bare: Self, children: tuple[Arrays]) -> Self:
        return bare.with_frozen(*children)

    def with_frozen(self, arrays: Arrays) -> Self:
        """Itself with these frozen weights, which may be on devices or traced."""
        return self._changed(frozen=arrays) if arrays or self.frozen else self

    def as_built(self, given: Arrays | None = None) -> Self:
        """Itself with frozen weights on the host: those given, and else the factory's.

        The factory gets one key for all fits, so that a batch of tasks shares them too.
        """
        frozen = dict(given or {})
        if missing := self._frozen_paths - frozen.keys():
            with jax.default_device(host_device()):  # An accelerator may be too small.
                built, specs = arrays_of(self.build(jax.random.key(0))), self.template.specs
                frozen |= {path: to_host(built[path], specs[path]) for path in missing}
        return self.with_frozen(dict(sorted(frozen.items())))

    def init(self, key: jax.Array) -> Weights:
        """A member's own weights, freshly initialised."""
        weights = self.weights_of(self.build(key))
        if self.same_constants:
            return weights._replace(state=self.weights_of(self.build(jax.random.key(0))).state)
        return weights

    def apply(
        self,
        weights: Weights,
        x: Inputs,
        key: jax.Array,
        mode: Mode,
        dtype: DTypeLike | None = None,
        dropout: float | jax.Array | None = None,
    ) -> tuple[jax.Array, Arrays]:
        """A batch of inputs -> (rows, *positions, width) in float32, and the updated state.

        With a `dtype`, the network computes in it as far as it can. `dropout`, which may be
        traced, replaces the rate of a built-in network.
        """
        if dtype:
            rounded, dtype = _precision(self._bare, jnp.dtype(dtype))
            x = cast_leaves(x, rounded, dtype)
        given = self.template.from_storage(self.frozen | weights.params | weights.state, dtype)
        outputs, module = self._call(given, x, key, mode, dtype, dropout)
        outputs = outputs.astype(jnp.float32)
        if self.shared:
            shared = jnp.broadcast_to(weights.params[SHARED], (*outputs.shape[:-1], self.shared))
            outputs = jnp.concatenate([outputs, shared], axis=-1)
        state = dict(weights.state)
        for path, after in arrays_of(module).items():
            if path in state and after is not given[path]:
                spec, old = self.template.specs[path], state[path]
                state[path] = jnp.asarray(to_storage(after, spec), old.dtype)
                if given[path].dtype != spec.dtype:  # Being rounded for this pass is no update.
                    state[path] = jnp.where(after == given[path], old, state[path])
        if mode == "train" and self.analysis.losses:
            state[AUXILIARY_LOSS] = total_loss(module, self.analysis.losses)
        if mode == "train" and self.analysis.metrics:
            state[METRICS] = mean_metrics(module, self.analysis.metrics)
        return outputs, state

    def build(self, key: jax.Array) -> nnx.Module:
        """A freshly initialised module."""
        return _build(self.network, self._flat_spec, self.outputs, self.is_eager, key)

    def weights_of(self, module: nnx.Module) -> Weights:
        """A member's own weights in a module that has this architecture."""
        specs = self.template.specs
        sown = *self.analysis.recorded, *by_path(nnx.state(module, nnx.Intermediate))
        return self.weights_from(
            {
                path: array
                for path, array in arrays_of(module).items()
                if path in specs or not any(is_within(path, name) for name in sown)
            }
        )

    def weights_from(self, arrays: Arrays) -> Weights:
        """A member's own among some of a module's arrays. The likelihood's values start at 0."""
        specs = self.template.specs
        trained = self.template.params.specs.keys() - self.analysis.frozen
        params: Arrays = {}
        state: Arrays = {}
        for path, array in arrays.items():
            if path not in specs:
                state[path] = jnp.asarray(array)  # for `check_shapes` to name
            elif path not in self._frozen_paths:
                (params if path in trained else state)[path] = to_storage(array, specs[path])
        shared = {SHARED: jnp.zeros(self.shared, jnp.float32)} if self.shared else {}
        return Weights(params | shared, state)

    def modules(
        self, stacked: Weights, key: jax.Array, dropout: float | jax.Array | None = None
    ) -> list[nnx.Module]:
        """One module for each of some (members, ...) weights, ready to predict."""
        arrays = stacked.params | stacked.state
        if arrays.keys() != self.shapes.keys():
            raise NotAssessableError(
                "These members are more than their networks, as with a prior function. "
                "Use as_function."
            )
        modules, frozen = [], jax.device_put(self.frozen)
        for number, values in enumerate(zip(*arrays.values(), strict=True)):
            stored = frozen | jax.device_put(dict(zip(arrays, values, strict=True)))
            member, member_key = self.template.from_storage(stored), jax.random.fold_in(key, number)
            modules.append(self._module(member, member_key, "predict", dropout))
        return modules

    def batch_spec(self, rows: int) -> Inputs:
        """The shapes and dtypes of a batch of inputs."""
        leaves, structure = self._flat_spec
        return jax.tree.unflatten(structure, [a.update(shape=(rows, *a.shape)) for a in leaves])

    def cast_inputs(self, x: Inputs) -> Inputs:
        """Raw host arrays in the network's dtypes. Their reader has checked that they fit."""
        return jax.tree.map(lambda a, spec: np.asarray(a, spec.dtype), x, self.batch_spec(1))

    def with_all_dropout(self) -> Self:
        """Itself, unless some layers were built with their dropout off."""
        if self.is_built_in:
            return self
        module = nnx.eval_shape(lambda: self.build(jax.random.key(0)))
        set_to_inference(module, self._frozen_layers)
        is_same = not layers_with(module, "deterministic")
        return self if is_same else dataclasses.replace(self, all_dropout=True)

    def check_shapes(self, found: dict[str, list[int]], source: str) -> None:
        """Refuse the shapes of some weights unless they are exactly this architecture's."""
        self._check(found, self.shapes, source)

    def check_frozen(self, frozen: Arrays, source: str) -> None:
        """Likewise, for the frozen weights."""
        wanted = {path: stored_shape(spec) for path, spec in self.frozen_specs.items()}
        self._check(Weights(frozen, {}).shapes, wanted, source)

    def is_whole(self, weights: Weights) -> bool:
        """Whether these are all of a member's own weights, which a start need not be."""
        return self.shapes.keys() <= weights.params.keys() | weights.state.keys()

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of a member's own `Weights`, which hold complex values and keys with one more axis."""
        specs = self.template.specs.items()
        shapes = {path: stored_shape(a) for path, a in specs if path not in self._frozen_paths}
        return shapes | ({SHARED: [self.shared]} if self.shared else {})

    @property
    def frozen_specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Of the weights that members share, as the module declares them."""
        return {path: a for path, a in self.template.specs.items() if path in self._frozen_paths}

    @property
    def partitioning(self) -> dict[str, tuple]:
        """By path, the names from `nnx.with_partitioning`, one for each axis of a stored array."""
        specs, named = self.template.specs, {}
        for path, variable in self.template.variables.items():
            if path in specs and (names := getattr(variable, "out_sharding", None)):
                # Layers that were stacked under `vmap` have a leading axis that has no name.
                stacked = (None,) * (specs[path].ndim - len(names))
                parts = (None,) * (len(stored_shape(specs[path])) - specs[path].ndim)
                named[path] = *stacked, *names, *parts
        return named

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Of what the module returns for one row."""

        def call(arrays: Arrays, x: Inputs) -> jax.Array:
            return self._call(arrays, x, jax.random.key(0), "predict")[0]

        return jax.eval_shape(call, self.template.specs, self.batch_spec(2)).shape[1:]

    @property
    def width(self) -> int:
        """Of what `apply` returns."""
        return self.outputs + self.shared

    @property
    def profile(self) -> Profile:
        return _profile(self._bare)

    @property
    def is_built_in(self) -> bool:
        network = self.network
        return isinstance(network, Network) and network.build.__module__.startswith("uqflax.")

    @property
    def needs_x64(self) -> bool:
        """Whether the module has arrays that only JAX's 64-bit mode can hold."""
        wide = "float64", "complex128", "int64", "uint64"
        return any(str(spec.dtype) in wide for spec in self.template.specs.values())

    @property
    def _bare(self) -> Self:
        """For caches, which must not keep the frozen weights alive."""
        return self.with_frozen({})

    def _changed(self, **fields: Any) -> Self:
        """`dataclasses.replace`, for fields that need no new trace."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def _check(self, found: dict[str, list], wanted: dict[str, list], source: str) -> None:
        declared = Weights(self.template.specs, {}).shapes
        for path in sorted(found.keys() | wanted.keys()):
            if found.get(path) not in (wanted.get(path), declared.get(path, "")):
                raise InputError(
                    f"The weight {path} is {found.get(path, 'absent')} in {source}, but "
                    f"{wanted.get(path, 'absent')} in the network. Give the network that made it."
                )

    def _trace(self, is_eager: bool) -> None:
        # A built-in network is fixed by its options, so a batch of tasks need trace it only once.
        trace = _cached_template if self.is_built_in else _template
        template = trace(self.network, self._flat_spec, self.outputs, is_eager)
        vars(self).update(template=template, is_eager=is_eager)
        vars(self).update(_frozen_paths=frozenset(), _frozen_layers=frozenset())
        if self.trainable:
            vars(self).update(_frozen_paths=(paths := unmatched(template, self.trainable)))
            vars(self).update(_frozen_layers=frozen_layers(template, paths))
            vars(self).update(_frozen_paths=paths - _updated(self._bare))
        is_plain = self.is_built_in and not self.trainable
        vars(self).update(analysis=Analysis() if is_plain else _analyse(self._bare))

    def _module(
        self, arrays: Arrays, key: jax.Array, mode: Mode, dropout: float | jax.Array | None
    ) -> nnx.Module:
        module = self.template.module(arrays, key)
        if dropout is not None:
            set_dropout_rate(module, dropout)
        if mode != "predict":
            use_stored_statistics(set_to_inference(module, self._frozen_layers))
        set_mode(module, mode, self.all_dropout)
        return module

    def _call(
        self,
        arrays: Arrays,
        x: Inputs,
        key: jax.Array,
        mode: Mode,
        dtype: DTypeLike | None = None,
        dropout: float | jax.Array | None = None,
    ) -> tuple[jax.Array, nnx.Module]:
        stored_key, call_key = jax.random.split(key)
        module = self._module(arrays, stored_key, mode, dropout)
        if dtype == jnp.float32:
            compute_in_float32(module)
        outputs = call_module(module, x, call_key, mode)
        shape, wanted = getattr(outputs, "shape", None), (*(self.positions or ()), self.outputs)
        if shape is None or (self.positions is not None and shape != (num_rows(x), *wanted)):
            raise InputError(
                f"The network must return shape (rows, {', '.join(map(str, wanted))}) for this "
                f"likelihood, but gave {shape or type(outputs).__name__} for {num_rows(x)} row(s)."
            )
        if jnp.iscomplexobj(outputs):
            raise InputError("The network's outputs are complex. Return real parts or magnitudes.")
        return outputs, module


def _build(
    network: Network | Factory, flat_spec: FlatSpec, outputs: int, is_eager: bool, key: jax.Array
) -> nnx.Module:
    leaves, structure = flat_spec
    inputs = jax.tree.unflatten(structure, [leaf.shape for leaf in leaves])
    if isinstance(inputs, tuple) and len(inputs) == 1:  # A table's factory gets a column count.
        (inputs,) = inputs
    rngs = nnx.Rngs(key)
    evaluation = jax.ensure_compile_time_eval if is_eager else contextlib.nullcontext
    # The engine shards the weights, and there may be no mesh yet.
    with tracers_as_arrays(), evaluation(), nnx.use_eager_sharding(False):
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


def _template(
    network: Network | Factory, flat_spec: FlatSpec, outputs: int, is_eager: bool
) -> Template:
    try:
        return Template.trace(
            lambda: _build(network, flat_spec, outputs, is_eager, jax.random.key(0))
        )
    except NEEDS_VALUES as error:
        if not is_eager:
            raise
        raise InputError(
            "The network reads random values as Python or NumPy numbers while it is built, but "
            "members are built together, under jax.jit. Compute them with jax.numpy."
        ) from error


_cached_template = functools.lru_cache(maxsize=256)(_template)


@functools.lru_cache(maxsize=256)
def _analyse(architecture: Architecture) -> Analysis:
    def forward(arrays: Arrays, x: Inputs) -> tuple:
        return architecture._call(arrays, x, jax.random.key(0), "train")

    x = architecture.batch_spec(2)
    return analyse(forward, architecture.template, x, architecture._frozen_paths)


@functools.lru_cache(maxsize=256)
def _updated(architecture: Architecture) -> frozenset[str]:
    """The state that a training pass changes outside the frozen layers. Members own it."""
    template, updated = architecture.template, set[str]()

    def record(arrays: Arrays, x: Inputs) -> None:
        after = arrays_of(architecture._call(arrays, x, jax.random.key(0), "train")[1])
        updated.update(path for path in template.state.specs if after.get(path) is not arrays[path])

    jax.eval_shape(record, template.specs, architecture.batch_spec(2))
    return frozenset(p for p in updated if architecture._frozen_layers.isdisjoint(lineage(p)))


@functools.lru_cache(maxsize=256)
def _precision(
    architecture: Architecture, dtype: np.dtype
) -> tuple[frozenset[int], DTypeLike | None]:
    """Which input leaves to round to `dtype`, and the parameters' dtype, or None for their own."""
    template, is_widening = architecture.template, dtype == jnp.float32
    if architecture.is_built_in:
        return frozenset(() if is_widening else [0]), dtype
    mode: Mode = "predict" if is_widening else "train"

    def forward(x: Inputs, arrays: Arrays) -> jax.Array:
        given = template.from_storage(arrays, dtype)
        return architecture._call(given, x, jax.random.key(0), mode, dtype)[0]

    rounded = roundable_inputs(forward, architecture.batch_spec(2), template.specs, dtype)
    return (frozenset(), None) if rounded is None else (rounded, dtype)


@functools.lru_cache(maxsize=256)
def _profile(architecture: Architecture) -> Profile:
    shared = {SHARED: jax.ShapeDtypeStruct((architecture.shared,), jnp.float32)}
    weights = Weights(architecture.template.specs | shared, {})
    program = jax.make_jaxpr(lambda w, x: architecture.apply(w, x, jax.random.key(0), "dropout"))
    jaxpr = program(weights, architecture.batch_spec(2))
    used = primitives(jaxpr.jaxpr)
    return Profile(
        weights=sum(map(math.prod, architecture.shapes.values())),
        activations=count_activations(jaxpr, nested=not architecture.is_built_in) // 2,
        convolves="conv_general_dilated" in used,
        is_random="random_bits" in used,
    )

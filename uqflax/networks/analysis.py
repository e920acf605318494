"""What a module does with its arrays and its inputs, found by reading its jaxpr."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import DTypeLike

from uqflax.data.inputs import Inputs
from uqflax.networks.template import Arrays, Template, arrays_of

PENALTY = re.compile(r"penal|regulari|\baux\b|(\b|_)(kl|kld|reg|l1|l2)(\b|_)")
REARRANGEMENTS = (
    "reshape",
    "transpose",
    "slice",
    "squeeze",
    "broadcast_in_dim",
    "concatenate",
    "pad",
)
PRODUCTS = ("dot_general", "conv_general_dilated")


class Analysis(NamedTuple):
    """What one training pass shows. The defaults hold for the built-in networks."""

    frozen: frozenset[str] = frozenset()  # parameters that no gradient reaches
    has_constants: bool = False  # arrays of a member's own besides the trained ones
    state_is_fixed: bool = False  # whatever the rows and the trained weights are
    has_custom_vjp: bool = False
    recorded: tuple[str, ...] = ()  # attributes that a call may add or lengthen, as `sow` does
    losses: tuple[str, ...] = ()  # attributes to add to the training loss
    metrics: tuple[str, ...] = ()  # attributes to log
    refusals: tuple[str, ...] = ()  # why the module cannot be trained


def analyse(
    forward: Callable, template: Template, x: Inputs, shared: frozenset[str] = frozenset()
) -> Analysis:
    """`forward(arrays, x)` gives the outputs, and the module as the call has left it.

    The arrays at the `shared` paths are frozen whatever the module does.
    """
    params = {
        path: spec
        for path, spec in template.params.specs.items()
        if jnp.issubdtype(spec.dtype, jnp.inexact) and path not in shared
    }
    kinds: dict[str, str] = {}

    def with_tangents(arrays: Arrays, tangents: Arrays, x: Inputs) -> dict:
        def run(chosen: Arrays) -> tuple:
            outputs, module = forward(arrays | chosen, x)
            attributes = _attributes(module)
            kinds.update({name: type(value).__name__ for name, value in attributes.items()})
            return {"": [outputs]} | {n: _floats(v) for n, v in attributes.items()}, arrays_of(
                module
            )

        values, derivatives, after = jax.jvp(
            run, ({p: arrays[p] for p in params},), (tangents,), has_aux=True
        )
        return {"value": values, "derivative": derivatives, "after": after}

    traced, shapes = jax.make_jaxpr(with_tangents, return_shape=True)(template.specs, params, x)

    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise jax.errors.UnexpectedTracerError("The module's structure holds an array.")

    def sources(group: str, names: Iterable[str]) -> tuple[set[str], set[str], bool]:
        """The arrays and the tangents that these results depend on, and whether they do on x."""
        chosen = {(group, name) for name in names}
        wanted = [(at[0].key, at[1].key) in chosen for at, _ in jax.tree.leaves_with_path(shapes)]
        inputs = jax.tree.structure((template.specs, params, x))
        *used, uses_x = jax.tree.unflatten(inputs, dce_jaxpr(traced.jaxpr, wanted)[1])
        arrays, tangents = ({path for path in flags if flags[path]} for flags in used)
        return arrays, tangents, any(jax.tree.leaves(uses_x))

    rows, losses, metrics, refusals = jax.tree.leaves(x)[0].shape[0], [], [], []
    for name, kind in kinds.items():
        label = f"{name.rpartition('.')[2]} {kind}".lower()
        if "metric" in label:
            metrics += [name] if shapes["value"][name] else []
            continue
        is_scalar = {value.size for value in shapes["value"][name]} == {1}
        is_by_row = {value.shape for value in shapes["value"][name]} == {(rows,)}
        is_loss, is_penalty = "loss" in label, is_by_row and PENALTY.search(label)
        if not (is_loss or is_penalty or is_scalar) or not sources("derivative", [name])[1]:
            continue
        if not is_loss:
            refusals.append(
                f"{name} looks like a loss. To train on it, put 'loss' in its name, "
                "or to log it, 'metric'"
            )
        elif not is_scalar:
            refusals.append(f"{name} is not one number. To train on it, take its sum or its mean")
        elif any(is_within(path, name) for path in sources("value", [name])[0]):
            refusals.append(f"{name} adds up over calls. To train on it, overwrite it in each")
        else:
            losses.append(name)
    trained = sources("derivative", ["", *losses])[1]
    state = template.specs.keys() - trained - shared
    arrays, _, uses_x = sources("after", state)
    return Analysis(
        frozen=frozenset(template.params.specs.keys() - trained),
        has_constants=bool(state),
        state_is_fixed=not (uses_x or arrays & trained),
        has_custom_vjp="custom_lin" in primitives(traced.jaxpr),
        recorded=tuple(kinds),
        losses=tuple(losses),
        metrics=tuple(metrics),
        refusals=tuple(refusals),
    )


def _attributes(module: nnx.Module) -> dict[str, Any]:
    """By path, the arrays and variables in which a call can leave a loss."""
    return {
        ".".join(map(str, (*path, name))): value
        for path, layer in nnx.iter_modules(module)
        for name, value in vars(layer).items()
        if isinstance(value, jax.Array | nnx.Variable) and not isinstance(value, nnx.Param)
    }


def total_loss(module: nnx.Module, names: Iterable[str]) -> jax.Array:
    """The sum of the losses that a call has left in these attributes."""
    attributes = _attributes(module)
    return jnp.stack(
        [a.sum(dtype=jnp.float32) for n in names for a in _floats(attributes[n])]
    ).sum()


def mean_metrics(module: nnx.Module, names: Iterable[str]) -> Arrays:
    """The mean of what a call has left in each of these attributes."""
    attributes = _attributes(module)
    flat = {name: [array.ravel() for array in _floats(attributes[name])] for name in names}
    return {name: jnp.concatenate(arrays).mean(dtype=jnp.float32) for name, arrays in flat.items()}


def is_within(path: str, name: str) -> bool:
    return f"{path}.".startswith(f"{name}.")


def roundable_inputs(
    forward: Callable, x: Inputs, specs: Arrays, dtype: DTypeLike
) -> frozenset[int] | None:
    """The indices of the leaves that `forward(x, arrays)` can take in `dtype`; None if it fails.

    A leaf is rounded only if it is a float that is just multiplied by weights, so that token ids
    stay distinct even as floats.
    """

    def trace(rounded: frozenset[int]) -> Jaxpr | None:
        inputs = jax.eval_shape(lambda x: cast_leaves(x, rounded, dtype), x)
        try:
            return jax.make_jaxpr(forward)(inputs, specs).jaxpr
        except (AssertionError, TypeError, ValueError):
            return None  # An FFT, a scan's carry or the module's own check refuses the dtype.

    leaves = enumerate(jax.tree.leaves(x))
    floats = frozenset(i for i, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating))
    if floats and dtype != jnp.float32 and (jaxpr := trace(floats)):
        rounded = frozenset(i for i in floats if _only_multiplies(jaxpr, [jaxpr.invars[i]]))
        if rounded == floats or (rounded and trace(rounded)):
            return rounded
    return frozenset() if trace(frozenset()) else None


def cast_leaves(x: Inputs, chosen: frozenset[int], dtype: DTypeLike | None) -> Inputs:
    """The inputs, with the leaves at these indices cast."""
    leaves, structure = jax.tree.flatten(x)
    cast = [leaf.astype(dtype) if i in chosen else leaf for i, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, cast)


def primitives(jaxpr: Jaxpr) -> set[str]:
    """The names of all that a program uses, at any depth."""
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return names.union(*map(primitives, subjaxprs(jaxpr)))


def _only_multiplies(jaxpr: Jaxpr, inputs: Iterable[Var]) -> bool:
    """Whether these inputs go nowhere but into matrix products, which would round them anyway."""
    raw = set(inputs)
    for equation in jaxpr.eqns:
        if raw.isdisjoint(var for var in equation.invars if isinstance(var, Var)):
            continue
        name = equation.primitive.name
        is_cast = jnp.issubdtype(equation.params.get("new_dtype", bool), jnp.floating)
        if name in REARRANGEMENTS or is_cast:
            raw.update(equation.outvars)
        elif name not in PRODUCTS:
            return False
    return True


def count_activations(jaxpr: Jaxpr | ClosedJaxpr, nested: bool) -> int:
    """The values that a program computes; with `nested`, also inside `scan`, `jit` and `remat`."""
    total = 0
    for equation in jaxpr.eqns:
        count = sum(math.prod(getattr(out.aval, "shape", ())) for out in equation.outvars)
        if nested and (inner := equation.params.get("jaxpr")):
            per_call = count_activations(getattr(inner, "jaxpr", inner), nested)
            count = max(count, equation.params.get("length", 1) * per_call)
        total += count
    return total


def _floats(tree: Any) -> list[jax.Array]:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]

"""The generalised Gauss-Newton matrix of a task's rows (Schraudolph 2002), for any likelihood."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Var

from uqflax.data.inputs import Inputs, take_rows
from uqflax.engine.feed import DeviceData
from uqflax.engine.hosts import fetch
from uqflax.engine.task import Recipe
from uqflax.likelihoods.likelihood import FISHER_SAMPLES, is_unmasked
from uqflax.methods.prior import (
    count,
    param_shapes,
    predict,
    ravel_draws,
    row_chunks,
    unravel_draws,
)
from uqflax.methods.vector import ravel
from uqflax.networks.architecture import SHARED, Arrays, Weights
from uqflax.networks.trunk import AfterTrunk

# A row's positions take this many sets of gradients, and not one set each, which is quadratic.
POSITION_GROUPS = 16
ELEMENTWISE = ("add", "sub", "mul", "div", "concatenate")  # These join a layer, and start none.
Form = Literal["full", "diagonal", "dense diagonal", "parts"]


class FittedNetwork(NamedTuple):
    """One network, and the rows that it was fitted to."""

    recipe: Recipe
    weights: Weights
    data: DeviceData
    task: Any  # its index in the batch
    rows: Any  # how many the task has


def last_layer(recipe: Recipe) -> tuple[str, ...]:
    """The paths of the last matrix on each route to the outputs, and of the vectors after it.

    They are found by following the computation, so names and the order of layers do not matter.
    """
    if isinstance(recipe.architecture, AfterTrunk):
        recipe = recipe.replace(architecture=recipe.architecture.whole)
    weights = jax.eval_shape(lambda: recipe.architecture.init(jax.random.key(0)))
    row = recipe.architecture.batch_spec(1)

    def call(weights: Weights, row: Inputs, frozen: Arrays) -> jax.Array:
        return predict(recipe.with_frozen(frozen), weights, row)

    with jax.disable_jit():  # or a module's own `jit` would hide its layers
        jaxpr = jax.make_jaxpr(call)(weights, row, recipe.architecture.frozen).jaxpr
    # For each value: the latest weights that went into it, and whether the input did.
    latest = {var: {path} for var, path in zip(jaxpr.invars, sorted(weights.params), strict=False)}
    from_input = set(jaxpr.invars[len(jax.tree.leaves(weights)) :][: len(jax.tree.leaves(row))])
    for equation in jaxpr.eqns:
        operands = [var for var in equation.invars if isinstance(var, Var)]
        carried = {path for var in operands if var in from_input for path in latest.get(var, ())}
        new = {path for var in operands if var not in from_input for path in latest.get(var, ())}
        has_matrix = any(weights.params[path].ndim > 1 for path in new)
        name = equation.primitive.name
        starts_layer = new and name not in ELEMENTWISE and (has_matrix or name == "dot_general")
        latest.update(dict.fromkeys(equation.outvars, new if starts_layer else new | carried))
        if from_input.intersection(operands):
            from_input.update(equation.outvars)
    return tuple(sorted(latest[jaxpr.outvars[0]] - {SHARED}))


def all_layers(recipe: Recipe) -> tuple[str, ...]:
    """The paths of the network's weights, without the likelihood's own."""
    return tuple(sorted(param_shapes(recipe).keys() - {SHARED}))


def gauss_newton(
    network: FittedNetwork, paths: tuple[str, ...], diagonal: bool, limit: int | None = None
) -> np.ndarray:
    """The sum over rows of JᵀFJ in float64: (weights, weights), or its (weights,) diagonal.

    J is the Jacobian of a row's outputs by the weights at `paths`, and F the likelihood's Fisher
    information about the outputs. A chunk of rows computes at most `limit` values. Past
    `POSITION_GROUPS` positions in a row, the sum is an unbiased estimate.
    """
    architecture = network.recipe.architecture
    groups = min(math.prod(architecture.positions or ()), POSITION_GROUPS)
    for axis in () if diagonal or architecture.positions else (0, -1):
        if (total := _by_output(network, paths, axis, limit)) is not None:
            return total
    size = count({path: network.weights.params[path] for path in paths})
    total = np.zeros(size if diagonal else (size, size))
    jacobian_size = size if diagonal else size * architecture.outputs * groups
    chunks = list(_chunks(network, jacobian_size, limit))
    form = _diagonal_form(network, paths, chunks[0]) if diagonal else "full"
    for positions in chunks:
        part = fetch(_chunk_factors(network, positions, paths, form))
        # Products in float32 would bury the weakest directions under the strongest's rounding.
        part = ravel_draws(part, 0).reshape(-1, size)
        total += part[0] if diagonal else part.T @ part
    return total


def _diagonal_form(network: FittedNetwork, paths: tuple[str, ...], positions: np.ndarray) -> Form:
    """The short cut if these may be the weights of one dense layer, and it holds on these rows."""
    architecture, params = network.recipe.architecture, network.weights.params
    if architecture.positions or not all(architecture.outputs in params[p].shape for p in paths):
        return "diagonal"
    exact, short = (
        ravel_draws(fetch(_chunk_factors(network, positions, paths, form)), 0)
        for form in ("diagonal", "dense diagonal")
    )
    return "dense diagonal" if np.abs(short - exact).max() < 1e-4 * exact.max() else "diagonal"


def _by_output(
    network: FittedNetwork, paths: tuple[str, ...], axis: int, limit: int | None = None
) -> np.ndarray | None:
    """The full matrix if each weight moves only the output of its index on this axis; else None.

    That holds for a dense last layer. A row then needs one gradient, and not one for each output.
    """
    chosen = {path: network.weights.params[path] for path in paths}
    width, size = network.recipe.architecture.outputs, count(chosen)
    if not all(array.ndim and array.shape[axis] == width for array in chosen.values()):
        return None
    places = unravel_draws(np.arange(size), chosen).values()
    order = np.hstack([np.moveaxis(array, axis, 0).reshape(width, -1) for array in places])
    total = np.zeros((*order.shape, size))
    for positions in _chunks(network, size, limit):
        part = fetch(_chunk_factors(network, positions, paths, "parts"))
        slopes, probed, roots = (np.asarray(array, np.float64) for array in part)
        slopes = slopes.take(order, axis=1)  # (rows, outputs, weights of one output)
        if not np.allclose(probed[:, order], slopes * _probe(width)[:, None], 1e-5, 1e-30):
            return None
        for output, information in enumerate((roots @ roots.mT).swapaxes(0, 1)):
            weighted = slopes * information[..., None]
            total[output] += slopes[:, output].T @ weighted.reshape(-1, size)
    back = order.argsort(axis=None)
    return total.reshape(size, size)[np.ix_(back, back)]


def _chunks(network: FittedNetwork, jacobian_size: int, limit: int | None) -> Iterator[np.ndarray]:
    """The positions of the task's rows, in chunks of one size that fit in memory."""
    architecture = network.recipe.architecture
    samples = FISHER_SAMPLES * architecture.width * math.prod(architecture.positions or ())
    values = architecture.profile.activations + jacobian_size + samples
    chunks = row_chunks(network.data.rows.shape[1], values, limit)
    return (positions for positions in chunks if positions[0] < network.rows)


def _probe(width: int) -> np.ndarray:
    """A direction that tells the outputs apart."""
    return np.random.default_rng(0).uniform(1, 2, width).astype(np.float32)


@functools.partial(jax.jit, static_argnames=("paths", "form"))
def _chunk_factors(
    network: FittedNetwork, positions: jax.Array, paths: tuple[str, ...], form: Form
) -> Any:
    """Factors of JᵀFJ for the rows at these positions.

    In the form "full", (outputs, rows, weights) roots. In "diagonal", the sums of their squares
    by path; "dense diagonal" gives those from one gradient a row, if each weight moves only one
    output. In "parts", Jᵀ1 and Jᵀ`_probe`, each (rows, weights), and roots of F.
    """
    recipe, weights, data, task, rows = network
    chosen, width = {path: weights.params[path] for path in paths}, recipe.architecture.outputs
    batch = data.take(task, jnp.minimum(positions, rows - 1))
    centre = optax.tree.cast(chosen, jnp.float32)
    zeros = optax.tree.zeros_like(centre)

    def along(values: Arrays, row: Inputs, direction: jax.Array) -> jax.Array:
        moved = weights._replace(params=weights.params | values)
        return jnp.vdot(predict(recipe, moved, take_rows(row, None))[0, ..., :width], direction)

    def gradients(directions: jax.Array) -> Any:
        roots = jax.vmap(jax.grad(along), (None, 0, 0))(centre, batch.x, directions)
        roots = jax.vmap(optax.tree.where, (0, 0, None))(positions < rows, roots, zeros)
        if "diagonal" in form:  # A flat vector could not be split as the weights are.
            return jax.tree.map(lambda array: (array**2).sum(axis=0), roots)
        return jax.vmap(lambda of_row: ravel(of_row)[0])(roots)

    def for_each(function: Callable, stacked: jax.Array) -> Any:
        if form != "diagonal":
            return jax.lax.map(function, stacked)
        return jax.lax.scan(lambda s, a: (optax.tree.add(s, function(a)), None), zeros, stacked)[0]

    def fisher(outputs: jax.Array, errors: jax.Array | None, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(0), position)
        if outputs.ndim == 1:
            return recipe.likelihood.fisher(outputs, recipe.targets, errors, key)
        each = outputs.reshape(-1, outputs.shape[-1]), jax.random.split(key, outputs[..., 0].size)
        return jax.vmap(lambda o, k: recipe.likelihood.fisher(o, recipe.targets, None, k))(*each)

    with jax.default_matmul_precision("highest"):
        information = jax.vmap(fisher)(predict(recipe, weights, batch.x), batch.errors, positions)
        if form == "dense diagonal":
            return gradients(jnp.maximum(information.diagonal(0, 1, 2)[:, :width], 0) ** 0.5)
        spectrum, vectors = jnp.linalg.eigh(information[..., :width, :width])
        directions = vectors * jnp.sqrt(jnp.maximum(spectrum, 0))[..., None, :]
        if recipe.architecture.positions:
            of_group, numbers = _by_group(directions, is_unmasked(batch.y), positions)
            return for_each(lambda number: gradients(of_group(number)), numbers)
        if form == "parts":
            probes = jnp.stack([jnp.ones(width, jnp.float32), _probe(width)])[:, None]
            return *jax.lax.map(gradients, probes.repeat(len(positions), 1)), directions
        return for_each(gradients, jnp.moveaxis(directions, -1, 0))


def _by_group(
    directions: jax.Array, counts: jax.Array, rows: jax.Array
) -> tuple[Callable, jax.Array]:
    """The direction for each output and group of positions, as a function and the numbers it takes.

    Only the positions that a (rows, ...) mask `counts` are in a group.
    `directions` are (rows, positions, outputs, outputs). Those of a group are added with random
    signs, so that the products of two positions' gradients cancel on average.
    """
    _, size, width, _ = directions.shape
    groups, counts = min(size, POSITION_GROUPS), counts.reshape(len(rows), size)
    group_of = jnp.where(counts, counts.cumsum(axis=1) % groups, -1)

    def of(number: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(1), number)
        signs = jax.vmap(lambda row: jax.random.rademacher(jax.random.fold_in(key, row), (size,)))
        signed = signs(rows)[..., None] * directions[..., number % width]
        return jnp.where((group_of == number // width)[..., None], signed, 0)

    return of, jnp.arange(groups * width)

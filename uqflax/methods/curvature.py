"""The generalised Gauss-Newton matrix of a task's rows (Schraudolph 2002), for any likelihood."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from uqflax.data.inputs import Inputs, take_rows
from uqflax.engine.feed import DeviceData
from uqflax.engine.task import Batch, Recipe
from uqflax.likelihoods import Categorical
from uqflax.likelihoods.normal import Normals
from uqflax.methods.prior import (
    count,
    param_shapes,
    predict,
    ravel,
    row_chunks,
    unravel_draws,
)
from uqflax.networks.architecture import SHARED, Weights

FISHER_SAMPLES = 64  # for each row, where the Fisher information has no closed form
ELEMENTWISE = ("add", "sub", "mul", "div", "concatenate")  # These join a layer, and start none.


def last_layer(recipe: Recipe) -> tuple[str, ...]:
    """The paths of the last matrix on each route to the outputs, and of the vectors after it.

    They are found by following the computation, so names and the order of layers do not matter.
    """
    weights = jax.eval_shape(lambda: recipe.architecture.init(jax.random.key(0)))
    row = recipe.architecture.batch_spec(1)
    with jax.disable_jit():  # or a module's own `jit` would hide its layers
        jaxpr = jax.make_jaxpr(functools.partial(predict, recipe))(weights, row).jaxpr
    # For each value: the latest weights that went into it, and whether the input did.
    latest = {var: {path} for var, path in zip(jaxpr.invars, sorted(weights.params), strict=False)}
    from_input = set(jaxpr.invars[len(jax.tree.leaves(weights)) :])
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
    recipe: Recipe,
    weights: Weights,
    data: DeviceData,
    task: int,
    rows: int,
    paths: tuple[str, ...],
    diagonal: bool,
) -> np.ndarray:
    """The sum over rows of JᵀFJ in float64: (weights, weights), or its (weights,) diagonal.

    J is the Jacobian of a row's outputs by the weights at `paths`, and F the likelihood's Fisher
    information about the outputs.
    """
    architecture, size = recipe.architecture, count({p: weights.params[p] for p in paths})
    fitted = recipe, weights, data, task, rows
    for axis in () if diagonal else (0, -1):
        if (total := _by_output(fitted, paths, axis)) is not None:
            return total
    jacobian = size if diagonal else size * architecture.outputs
    values = architecture.profile.activations + jacobian + FISHER_SAMPLES * architecture.width
    total = np.zeros(size if diagonal else (size, size))
    for positions in row_chunks(data.rows.shape[1], values):
        if positions[0] < rows:
            part = _chunk_factors(*fitted, positions, paths, "diagonal" if diagonal else "full")
            # Products in float32 would bury the weakest directions under the strongest's rounding.
            part = np.asarray(part, np.float64).reshape(-1, size)
            total += part.sum(axis=0) if diagonal else part.T @ part
    return total


def _by_output(fitted: tuple, paths: tuple[str, ...], axis: int) -> np.ndarray | None:
    """The full matrix if each weight moves only the output of its index on this axis; else None.

    That holds for a dense last layer. A row then needs one gradient, and not one for each output.
    """
    recipe, weights, data, _, rows = fitted
    architecture, chosen = recipe.architecture, {path: weights.params[path] for path in paths}
    width, size = architecture.outputs, count(chosen)
    if not all(array.ndim and array.shape[axis] == width for array in chosen.values()):
        return None
    places = unravel_draws(np.arange(size), chosen).values()
    order = np.hstack([np.moveaxis(array, axis, 0).reshape(width, -1) for array in places])
    values = architecture.profile.activations + size + FISHER_SAMPLES * architecture.width
    total = np.zeros((*order.shape, size))
    for positions in row_chunks(data.rows.shape[1], values):
        if positions[0] < rows:
            part = _chunk_factors(*fitted, positions, paths, "parts")
            slopes, probed, roots = (np.asarray(array, np.float64) for array in part)
            slopes = slopes.take(order, axis=1)  # (rows, outputs, weights of one output)
            if not np.allclose(probed[:, order], slopes * _probe(width)[:, None], 1e-5, 1e-30):
                return None
            for output, information in enumerate((roots @ roots.mT).swapaxes(0, 1)):
                weighted = slopes * information[..., None]
                total[output] += slopes[:, output].T @ weighted.reshape(-1, size)
    back = order.argsort(axis=None)
    return total.reshape(size, size)[np.ix_(back, back)]


def _probe(width: int) -> np.ndarray:
    """A direction that tells the outputs apart."""
    return np.random.default_rng(0).uniform(1, 2, width).astype(np.float32)


@functools.partial(jax.jit, static_argnames=("paths", "form"))
def _chunk_factors(
    recipe: Recipe,
    weights: Weights,
    data: DeviceData,
    task: Any,
    rows: Any,
    positions: jax.Array,
    paths: tuple[str, ...],
    form: str,
) -> Any:
    """Factors of JᵀFJ for the rows at these positions.

    In the form "full", (outputs, rows, weights) roots. In "diagonal", (outputs, weights) sums of
    their squares. In "parts", Jᵀ1 and Jᵀ`_probe`, each (rows, weights), and roots of F.
    """
    chosen, width = {path: weights.params[path] for path in paths}, recipe.architecture.outputs
    batch = data.take(task, jnp.minimum(positions, rows - 1))
    centre, unravel = ravel(chosen)

    def along(values: jax.Array, row: Inputs, direction: jax.Array) -> jax.Array:
        moved = weights._replace(params=weights.params | unravel(values))
        return predict(recipe, moved, take_rows(row, None))[0, :width] @ direction

    def gradients(directions: jax.Array) -> jax.Array:
        roots = jax.vmap(jax.grad(along), (None, 0, 0))(centre, batch.x, directions)
        roots = jnp.where(positions[:, None] < rows, roots, 0)
        return (roots**2).sum(axis=0) if form == "diagonal" else roots

    with jax.default_matmul_precision("highest"):
        keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(0)))(positions)
        outputs = predict(recipe, weights, batch.x)
        information = jax.vmap(functools.partial(fisher, recipe))(outputs, batch, keys)
        spectrum, vectors = jnp.linalg.eigh(information[:, :width, :width])
        directions = vectors * jnp.sqrt(jnp.maximum(spectrum, 0))[:, None, :]
        if form == "parts":
            probes = jnp.stack([jnp.ones(width, jnp.float32), _probe(width)])[:, None]
            return *jax.lax.map(gradients, probes.repeat(len(positions), 1)), directions
        return jax.lax.map(gradients, jnp.moveaxis(directions, -1, 0))


def fisher(recipe: Recipe, outputs: jax.Array, row: Batch, key: jax.Array) -> jax.Array:
    """(width,) outputs of one row -> (width, width). Exact for classes and for one normal."""
    likelihood, p = recipe.likelihood, recipe.distribution(outputs, row.errors)

    def nll(outputs: jax.Array, y: jax.Array) -> jax.Array:
        return -likelihood.joint_log_prob(recipe.distribution(outputs, row.errors), y)

    if type(likelihood).parameters is Categorical.parameters:  # The Hessian ignores y.
        return jax.hessian(nll)(outputs, row.y)
    if isinstance(likelihood, Categorical):
        scores = jax.jacfwd(recipe.distribution)(outputs)  # (classes, width)
        return scores.T @ (jnp.exp(p)[:, None] * scores)
    if isinstance(p, Normals) and len(p.mean) == 1:
        # The Hessian is quadratic in y, so points with the right mean and covariance are enough.
        root = jnp.diag(p.scale[0]) if p.factor is None else p.factor[0]
        points = p.mean + recipe.targets**0.5 * jnp.concatenate([root.T, -root.T])
        return jax.hessian(lambda o: jax.vmap(nll, (None, 0))(o, points).mean())(outputs)
    ys = jax.vmap(likelihood.sample, (None, 0))(p, jax.random.split(key, FISHER_SAMPLES))
    scores = jax.vmap(jax.grad(nll), (None, 0))(outputs, ys)
    return scores.T @ scores / FISHER_SAMPLES

"""The Laplace approximation (MacKay 1992), with linearised predictions (Immer et al. 2021)."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uqflax.data.inputs import Inputs, num_rows
from uqflax.engine.feed import DeviceData
from uqflax.engine.hosts import fetch
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import place
from uqflax.engine.placement import Placement
from uqflax.engine.sgd import train
from uqflax.engine.task import Batch, Draws, Recipe, Replica, Task
from uqflax.engine.training import Training
from uqflax.errors import InputError, NotAssessableError
from uqflax.likelihoods.likelihood import is_unmasked
from uqflax.methods import curvature, prior
from uqflax.methods.method import Method, map_draws
from uqflax.methods.prior import DRAWS_HELP, MAX_DRAWS, PRIOR_HELP
from uqflax.networks.architecture import SHARED, Arrays, Weights
from uqflax.options import option

NOISE_GAP = 3.0  # the ratio of noise sd to residual RMS, either way, that earns a note
LOG_PRECISIONS = -30.0, 30.0  # the range searched for the prior's
SHARED_RANGE = -29.0, 25.0  # asinh of a shared value; the Gaussian's noise sd is then up to 1e11
HALVINGS = 31


class Laplace(Method):
    """A normal distribution about one network's weights. A whole `start` needs no training."""

    curvature: str = option(
        "last_layer",
        "For laplace: the last layer's full matrix or its diagonal, or a diagonal for all layers.",
        choices=("last_layer", "last_layer_diagonal", "diagonal"),
    )
    draws: int = option(1000, DRAWS_HELP, at_least=1, at_most=MAX_DRAWS)
    prior_scale: float | None = option(None, PRIOR_HELP, above=0)
    temperature: float | None = option(
        None,
        "For laplace: multiply the covariance by this, such as 0.01 for many classes.",
        above=0,
        omit_default=True,
    )
    streams = False
    kind = "approximation"

    def draw_prior(self, recipe: Recipe, key: jax.Array) -> Weights:
        if self.prior_scale is None:
            raise NotAssessableError("Laplace fits its prior to the data. Give it a prior_scale.")
        if self.temperature is not None:
            raise NotAssessableError("With a temperature, Laplace is not its prior's posterior.")
        return prior.draw_weights(recipe, key, self.prior_scale)

    def loss(
        self, replica: Replica, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        loss = super().loss if self.prior_scale is None else prior.posterior_loss
        return loss(replica, weights, batch, key)

    def training_for(self, training: Training) -> Training:
        return training if self.prior_scale is None else prior.without_decay(training)

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        recipe, pairs = tasks[0].recipe, math.ceil(self.draws / 2)
        placement = prior.place_draws(recipe, len(tasks) * pairs, runtime, self._shapes(recipe))
        if _is_given(tasks[0]):
            trained = list(map(_as_given, tasks))
        else:
            trained = train(data, tasks, 1, runtime)
        data, fitted = jax.device_put(data), []
        for index, (task, network) in enumerate(zip(tasks, trained, strict=True)):
            runtime.report_progress("Curvature", index, len(tasks))
            fitted.append(_draws(data, index, task, network, placement))
        return fitted

    def outputs(self, recipe: Recipe, arrays: dict, x: Inputs, key: jax.Array) -> jax.Array:
        """Each draw is followed, half of the draws later, by its mirror image about the network."""
        weights, offsets = prior.first(Weights.from_arrays(arrays)), arrays["offsets"]

        def at(chosen: Arrays) -> jax.Array:
            return prior.predict(recipe, weights._replace(params=weights.params | chosen), x)

        chosen = {path: jnp.asarray(weights.params[path]) for path in offsets}
        if recipe.architecture.analysis.has_custom_vjp:  # It has no forward mode, so transpose.
            centre, backward = jax.vjp(at, chosen)
            transposed = jax.vjp(lambda direction: backward(direction)[0], centre)[1]
            linear = lambda offset: transposed(offset)[0]  # noqa: E731
        else:
            centre, linear = jax.linearize(at, chosen)
        changes = map_draws(linear, optax.tree.cast_like(offsets, chosen), recipe, num_rows(x))
        return centre + jnp.concatenate([changes, -changes])

    def _shapes(self, recipe: Recipe) -> dict[str, tuple[int, ...]]:
        """Those of the weights that get a distribution, if its curvature fits in memory."""
        is_last = self.curvature != "diagonal"
        paths = curvature.last_layer(recipe) if is_last else curvature.all_layers(recipe)
        shapes = prior.param_shapes(recipe)
        size = sum(shapes[path].size for path in paths)
        if not size:
            raise InputError("Laplace found no nnx.Param that sets the network's outputs. Add one.")
        if self.curvature == "last_layer":
            prior.check_size(
                8 * size**2,
                f"The full curvature of the last layer's {size:,} weights",
                "Set curvature to last_layer_diagonal, or narrow the last hidden layer.",
            )
        return {path: shapes[path].shape for path in paths}


class Curvature(NamedTuple):
    """A Gauss-Newton matrix by its eigenvalues, in float64. With a prior, it is a precision."""

    values: np.ndarray  # (weights,)
    vectors: np.ndarray | None  # (weights, weights), or None for a diagonal matrix

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        values, vectors = (matrix, None) if matrix.ndim == 1 else np.linalg.eigh(matrix)
        return cls(np.maximum(values, 0), vectors)

    def sds(self, prior_scale: float) -> np.ndarray:
        """Of the posterior, along each eigenvector."""
        return (self.values + prior_scale**-2) ** -0.5

    def log_occam_factor(self, centre: np.ndarray, prior_scale: float) -> float:
        """The log evidence, less the log-likelihood at the centre."""
        at_peak = prior.log_normal(np.zeros_like(centre), self.sds(prior_scale), np)
        return prior.log_normal(centre, prior_scale, np) - at_peak

    def best_prior_scale(self, centre: np.ndarray) -> float:
        """The evidence peaks where precision × |centre|² is the number of determined weights."""
        from scipy import optimize  # It is slow to import, and no other method needs it.

        def excess(log_precision: float) -> float:
            precision = math.exp(log_precision)
            return precision * (centre @ centre) - (self.values / (self.values + precision)).sum()

        low, high = LOG_PRECISIONS
        if excess(low) >= 0:
            return math.exp(-low / 2)
        return math.exp(-(high if excess(high) <= 0 else optimize.brentq(excess, low, high)) / 2)


def _is_given(task: Task) -> bool:
    return task.start is not None and task.recipe.architecture.is_whole(task.start)


def _as_given(task: Task) -> Draws:
    assert task.start
    if (count := len(jax.tree.leaves(task.start)[0])) > 1:
        raise InputError(f"Laplace takes one network as its start, not {count}. Choose one.")
    return Draws(task.start._asdict(), {"member": np.empty(0, int), "step": np.empty(0, int)})


def _draws(data: DeviceData, index: int, task: Task, trained: Draws, placement: Placement) -> Draws:
    if trained.failure:
        return Draws({}, trained.history, trained.failure)
    method, rows, architecture = task.recipe.method, len(task.rows), task.recipe.architecture
    paths, hardware = tuple(placement.shapes), placement.hardware
    weights, limit = prior.first(trained.weights), hardware.chunk_values(prior.CHUNK_VALUES)
    frozen, placed = place((architecture.frozen, weights), hardware, architecture.partitioning)
    recipe = jax.tree.map(np.float32, task.recipe.with_frozen({})).with_frozen(frozen)
    fit = fetch(_measure_fit(recipe, placed, data, index, rows, _is_given(task), limit))
    weights, placed = (w._replace(params=w.params | fit.shared) for w in (weights, placed))
    network = curvature.FittedNetwork(recipe, placed, data, index, rows)
    matrix = curvature.gauss_newton(network, paths, method.curvature != "last_layer", limit)
    if not (np.isfinite(matrix).all() and np.isfinite(fit.log_likelihood)):
        failure = "The network's outputs or their gradients are not finite on the training rows."
        return Draws({}, trained.history, f"{failure} Check its weights and its inputs.")

    chosen = {path: weights.params[path] for path in paths}
    centre, spectrum = prior.ravel_draws(chosen, 0), Curvature.from_matrix(matrix)
    prior_scale = method.prior_scale or spectrum.best_prior_scale(centre)
    sds = spectrum.sds(prior_scale) * (method.temperature or 1) ** 0.5

    def chunks(generator: np.random.Generator) -> Iterator[tuple]:
        for pairs in placement.chunks(math.ceil(method.draws / 2)):
            along = sds * generator.standard_normal((pairs, len(sds)))
            offsets = along if spectrum.vectors is None else along @ spectrum.vectors.T
            yield (
                prior.unravel_draws(offsets.astype(np.float32), chosen),
                prior.log_normal(along, sds, np),
                [prior.log_normal(centre + sign * offsets, prior_scale, np) for sign in (1, -1)],
            )

    offsets, log_q, log_priors = placement.concatenate(chunks(prior.generator(task)))
    arrays = placement.put(jax.tree.map(lambda array: array[None], weights)._asdict())
    arrays |= {"offsets": offsets, "log_q": np.tile(log_q, 2), "log_prior": np.hstack(log_priors)}
    evidence = float(fit.log_likelihood) + spectrum.log_occam_factor(centre, prior_scale)
    report = {"weights": list(paths), "prior_scale": prior_scale, "log_evidence": float(evidence)}
    report |= {name: values.tolist() for name, values in fit.noise.items()}
    return Draws(arrays, trained.history, report=report, notes=_notes(task, fit.noise))


class TrainingFit(NamedTuple):
    """How one network fits its task's rows."""

    shared: Arrays  # the likelihood's own values, if they were fitted here
    log_likelihood: Any
    noise: dict[str, Any]  # (targets,) "noise_sd" and "residual_rms"; empty for classification


@functools.partial(jax.jit, static_argnames=("fits_shared", "limit"))
def _measure_fit(
    recipe: Recipe,
    weights: Weights,
    data: DeviceData,
    task: Any,
    rows: Any,
    fits_shared: bool,
    limit: int,
) -> TrainingFit:
    """With `fits_shared`, first fit the likelihood's own values, which a user's network lacks."""
    architecture, likelihood = recipe.architecture, recipe.likelihood
    chunks = prior.row_chunks(data.rows.shape[1], architecture.profile.activations, limit)
    is_real, positions = chunks.ravel() < rows, jnp.minimum(chunks, rows - 1)
    batch = data.take(task, positions.ravel())  # Its x is never used, and so never computed.
    with jax.default_matmul_precision("highest"):
        outputs = jax.lax.map(
            lambda part: prior.predict(recipe, weights, data.take(task, part).x), positions
        )
        outputs = outputs.reshape(-1, *outputs.shape[2:])
        fitted = {}
        if fits_shared and architecture.shared:
            fitted[SHARED] = _best_shared(recipe, outputs, batch, is_real)
            outputs = outputs.at[..., architecture.outputs :].set(fitted[SHARED])
        total = recipe.log_likelihood(outputs, batch).sum(where=is_real)
        squares = likelihood.squared_noise(recipe.distribution(outputs, batch.errors), batch.y)
    counts = (is_unmasked(batch.y).T & is_real).T.reshape(-1, 1)
    noise = {n: a.reshape(len(counts), -1).mean(0, where=counts) ** 0.5 for n, a in squares.items()}
    return TrainingFit(fitted, total, noise)


def _best_shared(recipe: Recipe, outputs: jax.Array, batch: Batch, is_real: jax.Array) -> jax.Array:
    """(shared,) by bisection on the log-likelihood's slope. Each belongs to one target alone."""
    architecture = recipe.architecture

    def log_likelihood(shared: jax.Array) -> jax.Array:
        changed = outputs.at[..., architecture.outputs :].set(shared)
        return recipe.log_likelihood(changed, batch).sum(where=is_real)

    def halve(_: jax.Array, bounds: tuple) -> tuple:
        low, high = bounds
        middle = (low + high) / 2
        slope = jax.grad(log_likelihood)(jnp.sinh(middle))
        # Far out, a likelihood overflows or is flat, and the peak lies back towards 0.
        rises = jnp.where(jnp.isfinite(slope) & (slope != 0), slope > 0, middle < 0)
        return jnp.where(rises, middle, low), jnp.where(rises, high, middle)

    bounds = tuple(jnp.full(architecture.shared, bound, jnp.float32) for bound in SHARED_RANGE)
    return jnp.sinh(jax.lax.fori_loop(0, HALVINGS, halve, bounds)[0])


def _notes(task: Task, noise: dict[str, np.ndarray]) -> tuple[str, ...]:
    notes = []
    scaler = task.y_scaler if task.x_scaler is None else task.x_scaler
    if _is_given(task) and scaler is not None and np.any(scaler.scale != 1):
        fed = "" if task.x_scaler is None else "was fed standardised inputs, and "
        notes.append(
            f"The given network {fed}had its outputs taken as standardised targets. "
            "If it was not trained so, set Scaling(standardise=False)."
        )
    for sd, rms in zip(noise.get("noise_sd", ()), noise.get("residual_rms", ()), strict=True):
        if not rms / NOISE_GAP <= sd <= rms * NOISE_GAP:
            effect = "hides the epistemic spread" if sd > rms else "makes error bars too narrow"
            notes.append(
                f"The noise sd is {sd:.3g} but the training residuals have an RMS of {rms:.3g}, "
                f"on the network's scale. That {effect}. Check the noise level and the fit."
            )
    return tuple(notes)

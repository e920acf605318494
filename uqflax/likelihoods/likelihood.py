"""What a likelihood must provide, and all that follows from it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.devices import float64_on_cpu
from uqflax.data.scaling import Scaler
from uqflax.data.targets import observed
from uqflax.errors import InputError
from uqflax.likelihoods.support import Support
from uqflax.options import Options, traced

MIN_SCALE = 1e-4  # in units of the target's sd
FISHER_SAMPLES = 64  # for each row, where the Fisher information has no closed form
FEW_VALUES, LEAST_REPEATS = 12, 5  # as of a rating or a small count
# Scaled outputs grow exponentially beyond this size. A softplus then acts as a log link does, and
# a rate in the thousands is not one short step from 0.
LINEAR_OUTPUTS = 10.0

Parameters = Any  # the pytree that `Likelihood.parameters` makes


class Likelihood(Options):
    """A distribution over scaled targets, given a network's outputs.

    A subclass defines `outputs`, `parameters`, `log_prob`, `cdf`, `mean`, `variance` and `sample`
    in JAX, and sets `support` unless every number is possible. Their arrays have any leading axes,
    and a last axis of targets.
    """

    support: ClassVar[Support] = Support()
    is_classification: ClassVar[bool] = False
    # From the network's outputs to those that `parameters` takes; see `for_training`.
    output_scaler: Scaler | None = traced(default=None, repr=False)

    def outputs(self, targets: int) -> int:
        """How many values the network gives for each row. Those that set the mean come first."""
        raise NotImplementedError

    def parameters(self, outputs: jax.Array, targets: int) -> Parameters:
        """(..., outputs + shared) -> the pytree `p` that the other methods take."""
        raise NotImplementedError

    def log_prob(self, p: Parameters, y: jax.Array) -> jax.Array:
        """(..., targets) log density of each target on its own, or its log mass if it has one."""
        raise NotImplementedError

    def cdf(self, p: Parameters, y: jax.Array) -> jax.Array:
        """(..., targets) the probability of a value at or below `y`."""
        raise NotImplementedError

    def mean(self, p: Parameters) -> jax.Array:
        """(..., targets)"""
        raise NotImplementedError

    def variance(self, p: Parameters) -> jax.Array:
        """(..., targets)"""
        raise NotImplementedError

    def sample(self, p: Parameters, key: jax.Array) -> jax.Array:
        """(..., targets) one independent draw for each leading index."""
        raise NotImplementedError

    # A subclass may override these.

    def shared(self, targets: int) -> int:
        """How many learned values follow the outputs and are the same for every row."""
        return 0

    def locations(self, targets: int) -> int:
        """How many of the outputs set the mean."""
        return targets

    def adapted(self, y: np.ndarray, scale: np.ndarray) -> Self:
        """This likelihood for (rows, targets) training targets that were divided by `scale`."""
        return self

    def joint_log_prob(self, p: Parameters, y: jax.Array) -> jax.Array:
        """(...) log density of all targets together; they are independent unless overridden."""
        return self.log_prob(p, y).sum(axis=-1)

    def covariance(self, p: Parameters) -> jax.Array:
        """(..., targets, targets)"""
        return diagonal(self.variance(p))

    def loss(self, p: Parameters, y: jax.Array) -> jax.Array:
        """The scalar that training lowers on a batch of (rows, targets)."""
        check_shape(self.mean(p), y)
        return -self.joint_log_prob(p, y).mean()

    def stopping_loss(self, p: Parameters, y: jax.Array) -> jax.Array | None:
        """(rows,) what early stopping lowers on validation rows. None leaves that to the NLL."""
        return None

    def with_temperature(self, p: Parameters, temperature: jax.Array) -> Parameters:
        """The parameters at (targets,) temperatures, where 1 changes nothing and more is wider.

        Without this, a temperature stretches predictions about their mean. That would move any
        support but the real line, so a likelihood with another then has no temperature.
        """
        return p

    def with_errors(self, p: Parameters, errors: jax.Array) -> Parameters:
        """The parameters after adding Gaussian measurement errors of known sd."""
        raise InputError(
            f"{type(self).__name__} cannot add known measurement errors. "
            "Use the gaussian, mixture or full_covariance likelihood."
        )

    def with_floor(self, p: Parameters, least: jax.Array) -> Parameters:
        """The parameters with no scale below (targets,) `least`."""
        raise InputError(f"{type(self).__name__} has no scale to put a floor under.")

    def exp_moments(self, p: Parameters, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and covariance of `exp(rate * y)`, or of `y` itself where the rate is 0."""
        raise InputError(
            f"With {type(self).__name__}, a log target has no known finite mean or variance in its "
            "own units. Use the gaussian, mixture or full_covariance likelihood."
        )

    def fisher(
        self, outputs: jax.Array, targets: int, errors: jax.Array | None, key: jax.Array
    ) -> jax.Array:
        """(width,) outputs of one row -> their (width, width) Fisher information, by sampling."""

        def log_prob(outputs: jax.Array, y: jax.Array) -> jax.Array:
            return self.joint_log_prob(self.distribution(outputs, targets, errors), y)

        p, keys = self.distribution(outputs, targets, errors), jax.random.split(key, FISHER_SAMPLES)
        ys = jax.vmap(self.sample, (None, 0))(p, keys).astype(outputs.dtype)
        scores = jax.vmap(jax.grad(log_prob), (None, 0))(outputs, ys)
        return scores.T @ scores / FISHER_SAMPLES

    # The rest of the package calls these.

    def exp_variances(self, p: Parameters, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`exp_moments`, with only the diagonal of the covariance."""
        means, covariance = self.exp_moments(p, rate)
        return means, jnp.diagonal(covariance, 0, -2, -1)

    def outside_support(self, y: np.ndarray) -> np.ndarray:
        """(rows, targets) True for the values that cannot occur. A missing one is not marked."""
        with np.errstate(invalid="ignore"):
            return ~(self.support.contains(y) | np.isnan(y))

    def check_options(self, targets: int, is_logged: bool, has_errors: bool) -> None:
        """Refuse log targets and known errors before training, if it could not report them."""
        if is_logged and not self.support.is_real_line:
            name = type(self).__name__
            raise InputError(f"{name} models {self.support} as they are. Drop log_targets.")
        if has_errors:
            require_real_line(self, "Known errors")

        def use(outputs: jax.Array) -> object:
            p = self.distribution(outputs, targets, outputs[:targets] if has_errors else None)
            return self.exp_moments(p, outputs[:1]) if is_logged else p

        if is_logged or has_errors:
            width = self.outputs(targets) + self.shared(targets)
            jax.eval_shape(use, jax.ShapeDtypeStruct((width,), np.float32))

    def target_scaler(self, y: np.ndarray, logged: np.ndarray | None, standardise: bool) -> Scaler:
        """The scaler for (rows, targets) training targets, of which some may be `logged` first.

        It leaves the support as it is: the real line is standardised, a half-line from 0 is
        divided by the mean size, and any other support is not scaled.
        """
        y = observed(y)
        support, scaler = self.support, Scaler.identity(y.shape[1])._replace(logged=logged)
        if not support.is_real_line:
            self.check_options(y.shape[1], logged is not None, has_errors=False)
        if not standardise or support.discrete or any(support.bounds):
            return scaler
        if support.bounds:
            return scaler._replace(scale=np.abs(y).mean(axis=0))
        return Scaler.fit(scaler.apply(y), np.arange(len(y)))._replace(logged=logged)

    def for_training(
        self, y: np.ndarray, y_scaler: Scaler, standardise: bool = True, has_errors: bool = False
    ) -> Self:
        """This likelihood, checked and adapted to (rows, targets) targets that `y_scaler` scaled.

        Where the support keeps the targets from being standardised, the outputs are scaled
        instead, so that a network whose outputs are near 0 starts near the data.
        """
        y = observed(y)
        likelihood, targets = self.adapted(y, y_scaler.scale), y.shape[1]
        likelihood = likelihood.replace(output_scaler=None)
        likelihood.check_options(targets, y_scaler.logged is not None, has_errors)
        if not type(self).__module__.startswith(__package__):  # Those are tested against SciPy.
            _check_support(likelihood, y)
        if standardise and not self.support.is_real_line:
            return likelihood.replace(output_scaler=_output_scaler(likelihood, y))
        return likelihood

    def restored(self, leaves: Sequence[float], targets: int) -> Self | None:
        """This likelihood with the saved leaves of a fitted one, or None if they do not fit."""
        row = (0.0,) * targets
        layouts = [self, self.replace(floors=row)] if isinstance(self, Floored) else [self]
        if not (self.support.is_real_line or self.is_classification):
            layouts += [layout.replace(output_scaler=Scaler(row, row)) for layout in layouts]
        for layout in layouts:
            if len(jax.tree.leaves(layout)) == len(leaves):
                return jax.tree.unflatten(jax.tree.structure(layout), map(float, leaves))
        return None

    def distribution(
        self, outputs: jax.Array, targets: int, errors: jax.Array | None = None
    ) -> Parameters:
        """The parameters for a network's outputs, and for observations with these known errors."""
        if self.output_scaler is not None:
            shift, scale = (jnp.array(values, outputs.dtype) for values in self.output_scaler[:2])
            locations, rest = jnp.split(outputs, [targets], axis=-1)
            outputs = jnp.concatenate([_expanded(shift + scale * locations), rest], axis=-1)
        p = self.parameters(outputs, targets)
        return p if errors is None else self.with_errors(p, errors)

    def log_likelihood(
        self, outputs: jax.Array, targets: int, y: jax.Array, errors: jax.Array | None = None
    ) -> jax.Array:
        """(rows,) that of each row, which is a sum over any positions that are not masked."""
        if y.ndim == 2:
            return self.joint_log_prob(self.distribution(outputs, targets, errors), y)
        return _sum_unmasked(lambda o, y: self.log_likelihood(o, targets, y)[0], outputs, y)

    def mean_loss(
        self, outputs: jax.Array, targets: int, y: jax.Array, errors: jax.Array | None = None
    ) -> jax.Array:
        """`loss` from a batch's outputs. With positions, the mean of each unmasked one's own."""
        if y.ndim == 2:
            return self.loss(self.distribution(outputs, targets, errors), y)
        by_row = _sum_unmasked(lambda o, y: self.mean_loss(o, targets, y), outputs, y)
        return by_row.sum() / jnp.maximum(count_unmasked(y).sum(), 1)

    def for_prediction(self, outputs: jax.Array, targets: int) -> jax.Array:
        """A network's outputs in the form that a `Predictive` holds."""
        return outputs

    def summaries(self, p: Parameters) -> dict[str, jax.Array]:
        """What the parameters say of y, by name. Unlike weights, these have no symmetries."""
        return {"mean": self.mean(p), "sd": jnp.sqrt(self.variance(p))}

    def squared_noise(self, p: Parameters, y: jax.Array) -> dict[str, jax.Array]:
        """(rows, targets) the squares of the predicted noise and of the residuals, by name."""
        return {"noise_sd": self.variance(p), "residual_rms": (y - self.mean(p)) ** 2}

    @property
    def subject(self) -> str:
        """What a message about its support calls it."""
        return type(self).__name__

    @property
    def is_stretched(self) -> bool:
        """Whether a temperature stretches the predictions, rather than changing the parameters."""
        return self.support.is_real_line and not self._tempers_parameters

    @property
    def has_temperature(self) -> bool:
        """Whether a temperature can recalibrate the predictions."""
        return self.support.is_real_line or self._tempers_parameters

    @property
    def _tempers_parameters(self) -> bool:
        return type(self).with_temperature is not Likelihood.with_temperature


class Floored(Likelihood):
    """A likelihood whose scales vary with the input."""

    floors: tuple[float, ...] = traced(default=(0.0,))  # each target's, from `adapted`

    def adapted(self, y: np.ndarray, scale: np.ndarray) -> Self:
        return self.replace(floors=tuple(self.floor_for(column) for column in y.T))

    def floor_for(self, values: np.ndarray) -> float:
        """Among many values, as on a fine grid, the noise may truly be below their spacing."""
        distinct = np.unique(values)
        is_coarse = len(distinct) <= min(FEW_VALUES, len(values) / LEAST_REPEATS)
        return half_spacing(distinct) if is_coarse else 0.0

    def scale_from(self, raw: jax.Array) -> jax.Array:
        """(..., targets)"""
        return positive(raw) + jnp.array(self.floors, raw.dtype)


def half_spacing(distinct: np.ndarray) -> float:
    """Of sorted values. At this sd, density × spacing stays below 1, as a probability must."""
    return float(np.median(np.diff(distinct))) / 2 if len(distinct) > 1 else 0.0


def positive(raw: jax.Array) -> jax.Array:
    """A scale from a raw output. It and its inverse stay finite, with finite gradients."""
    return jax.nn.softplus(raw) + MIN_SCALE


def diagonal(values: jax.Array) -> jax.Array:
    """(..., n) -> (..., n, n)"""
    return values[..., None] * jnp.eye(values.shape[-1], dtype=values.dtype)


def outer(values: jax.Array) -> jax.Array:
    """(..., n) -> (..., n, n)"""
    return values[..., :, None] * values[..., None, :]


def check_shape(mean: jax.Array, y: jax.Array) -> None:
    """Losses refuse (n,) against (n, 1), which would broadcast to a wrong number."""
    if mean.shape != y.shape:
        raise InputError(f"Targets have shape {y.shape}, but predictions have {mean.shape}.")


def is_unmasked(y: jax.Array) -> jax.Array:
    """(rows, *positions, targets) -> (rows, *positions). A masked position holds NaN."""
    return ~jnp.isnan(y).any(axis=-1)


def count_unmasked(y: jax.Array) -> jax.Array:
    """(rows,) how many positions of each row count; 1 where rows have none."""
    return is_unmasked(y).reshape(len(y), -1).sum(axis=-1)


def _sum_unmasked(function: Callable, outputs: jax.Array, y: jax.Array) -> jax.Array:
    """(rows,) sums of a scalar function of one position's (1, width) outputs and (1, targets) y."""
    check_shape(outputs[..., 0], y[..., 0])
    outputs, y = (array.reshape(len(y), -1, 1, array.shape[-1]) for array in (outputs, y))
    counts = is_unmasked(y)[..., None]
    # Selecting the outputs too keeps whatever a masked position computes out of the gradient.
    values = jax.vmap(jax.vmap(function))(jnp.where(counts, outputs, 0), jnp.where(counts, y, 0))
    return jnp.where(counts[..., 0, 0], values, 0).sum(axis=-1)


def require_real_line(likelihood: Likelihood, what: str) -> None:
    if not likelihood.support.is_real_line:
        raise InputError(
            f"{what} would take {likelihood.subject} outside its support, {likelihood.support}. "
            "Leave them out, or use the gaussian likelihood with no support."
        )


def _check_support(likelihood: Likelihood, y: np.ndarray) -> None:
    """Refuse a likelihood whose `log_prob` and `cdf` contradict its support, at outputs of 0.

    A mass that passed for a density would give plausible and wrong scores, PITs and intervals.
    """
    name, support = type(likelihood).__name__, likelihood.support
    try:
        with float64_on_cpu():
            quartiles = np.quantile(y, [0, 0.25, 0.5, 0.75], axis=0, method="nearest")
            found = jax.device_get(_compare_with_cdf(likelihood, quartiles.astype(float)))
    except NotImplementedError:  # It can still be trained, as for simulation-based calibration.
        return
    is_mass, mass_gap, density_gap, is_possible = found
    if support.discrete and not (mass_gap < 1e-3).all():
        raise InputError(
            f"{name} is declared to take {support}, but exp(log_prob(k)) is not "
            "cdf(k) - cdf(k - 1). Make log_prob a mass, and cdf(k) the probability of k or less."
        )
    if not support.discrete and (is_mass | (density_gap > 0.05) | ~is_possible).any():
        raise InputError(
            f"{name} is taken to be a density over {support}, but its log_prob is not the density "
            "of its cdf at all of them. Declare its support in the class: for counts, "
            "`support = uqflax.Support(0, discrete=True)`, and for positive numbers, "
            "`support = uqflax.Support(0)`."
        )


@jax.jit
def _compare_with_cdf(likelihood: Likelihood, y: jax.Array) -> tuple[jax.Array, ...]:
    """(targets,) whether `log_prob` is a mass on whole numbers, the probability that it misses as a
    mass and as a density, and whether the least training target and the quartiles are possible."""
    support, targets = likelihood.support, y.shape[1]

    def at(rows: int) -> Parameters:
        width = likelihood.outputs(targets) + likelihood.shared(targets)
        return likelihood.parameters(jnp.zeros((rows, width)), targets)

    def log_prob(values: jax.Array) -> jax.Array:
        return likelihood.log_prob(at(len(values)), values)

    def cdf(values: jax.Array) -> jax.Array:
        return likelihood.cdf(at(len(values)), values)

    mean, sd = likelihood.mean(at(1)), jnp.sqrt(likelihood.variance(at(1)))
    counts = jnp.floor(mean + 1 + jnp.maximum(sd, 1) * jnp.linspace(0, 2, 5)[:, None])
    counts = counts.clip(support.low + 1, support.high)
    masses = jnp.exp(log_prob(counts))
    gaps = jnp.abs(cdf(counts) - cdf(counts - 1) - masses)
    # A density's gap is about 1 / sd of itself, however wide it is, unless it is flat.
    is_mass = gaps.sum(axis=0) < masses.sum(axis=0) * 1e-3 / jnp.maximum(sd[0], 1)
    is_mass &= jnp.ptp(masses, axis=0) > 0

    low, high = jnp.maximum(mean - 3 * sd, support.low), jnp.minimum(mean + 3 * sd, support.high)
    edges = low + (high - low) * jnp.linspace(1e-3, 1 - 1e-3, 1000)[:, None]
    by_density = jnp.exp(log_prob((edges[1:] + edges[:-1]) / 2)) * jnp.diff(edges, axis=0)
    missed = jnp.nansum(jnp.abs(jnp.diff(cdf(edges), axis=0) - by_density), axis=0) / 2
    is_possible = jnp.isfinite(log_prob(y[1:])).all(axis=0) & ~(cdf(y[:1])[0] < -1e-3)
    return is_mass, gaps.sum(axis=0), missed, is_possible


def _output_scaler(likelihood: Likelihood, y: np.ndarray) -> Scaler | None:
    """The scaler with which outputs of 0 give the targets' mean, and outputs of 1 an sd more.

    It is None unless each target's mean is set by one output, which can reach those values.
    """
    from scipy.optimize import elementwise  # slow to import

    mean, targets = y.mean(axis=0), y.shape[1]
    step = np.minimum(y.std(axis=0), (likelihood.support.high - mean) / 2)
    wanted, column = np.stack([mean, mean + step]), np.tile(np.arange(targets), (2, 1))
    if likelihood.locations(targets) != targets:
        return None

    def excess(outputs: np.ndarray, wanted: np.ndarray, column: np.ndarray) -> np.ndarray:
        pairs = zip(outputs.ravel(), column.ravel(), strict=True)
        means = [np.asarray(_mean_at(likelihood, output, targets))[t] for output, t in pairs]
        return np.reshape(means, outputs.shape) - wanted

    with float64_on_cpu():
        bracket = elementwise.bracket_root(excess, -0.1, 0.1, args=(wanted, column), maxiter=60)
        root = elementwise.find_root(excess, bracket.bracket, args=(wanted, column))
    if not root.success.all() or (root.x[0] == root.x[1]).any():
        return None
    # In float32, as training has them.
    shift, scale = np.array([root.x[0], root.x[1] - root.x[0]], np.float32).tolist()
    return Scaler(tuple(shift), tuple(scale))


@functools.partial(jax.jit, static_argnames="targets")
def _mean_at(likelihood: Likelihood, output: jax.Array, targets: int) -> jax.Array:
    """(targets,) where the scaled outputs that set the mean have this value, and the rest are 0."""
    outputs = jnp.zeros(likelihood.outputs(targets) + likelihood.shared(targets))
    outputs = outputs.at[:targets].set(_expanded(output))
    return likelihood.mean(likelihood.parameters(outputs, targets))


def _expanded(outputs: jax.Array) -> jax.Array:
    return LINEAR_OUTPUTS * jnp.sinh(outputs)

"""Simulation-based calibration (SBC): of our own methods, and of any fitter that JAX can trace."""

import dataclasses
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from uqflax.data.dataset import Dataset
from uqflax.data.inputs import first_matrix
from uqflax.data.preprocessing import fit_x_scaler
from uqflax.data.splits import NO_ROWS, Split
from uqflax.diagnostics import RankCheck, check_ranks, rank_truths, thin_to_ess
from uqflax.diagnostics.ranks import MIN_REPLICATES
from uqflax.engine.feed import fill_missing
from uqflax.engine.loop import Runtime
from uqflax.engine.mesh import AXIS, CPU_MAX_CHUNK, Cost, Hardware, Layout, on_cpu
from uqflax.engine.task import Recipe, Task
from uqflax.engine.training import Training
from uqflax.errors import FitError, InputError, NotAssessableError, UqflaxWarning
from uqflax.likelihoods import Gaussian
from uqflax.methods import fit_tasks
from uqflax.methods.method import CPU_ROW_PASSES
from uqflax.model.config import Config
from uqflax.networks import MLP
from uqflax.options import Options, option
from uqflax.tables.reader import Reading, as_table
from uqflax.tables.roles import Columns

Functions = Mapping[str, Callable[[Any, Any], Any]]  # each of a parameter and the data
LOG_LIKELIHOOD = "log-likelihood"
RANKED_ELEMENTS, COMBINATIONS = 3, 2
MIN_RANKED_DRAWS = 4  # Fewer can hardly show a wrong spread, and one cannot at all.
ACCELERATOR_CHUNK = 1024

# The defaults of `sbc`.
METHOD, NETWORK = "mcmc", MLP(width=8, depth=1)
# Under the prior, a learned sd is often next to nothing, which few real tables are like.
LIKELIHOOD = Gaussian(noise_sd=1.0)
ROWS, FEATURES = 20, 2  # of the inputs, where none are given
NO_RAW_INPUTS = "SBC draws new inputs, so it takes a table or one array of numbers, not a dict."
NEW_ROWS = 3
CHAIN_START_STEPS = 200  # Training only finds the chains somewhere to start.


class Replicates(Options):
    """The size of the study, and the risk that it takes."""

    replicates: int = option(500, "Data sets to simulate and fit.", at_least=2, at_most=100_000)
    alpha: float = option(0.05, "How often a right fit may fail.", above=0, below=1)
    seed: int = option(0, "Sets the simulations and the fits.", at_least=0, below=2**32)

    def keys(self, replicate: Any) -> jax.Array:
        """For the prior, the simulator and the fit. No task's stream reaches them."""
        study = jax.random.fold_in(jax.random.key(self.seed), np.uint32(2**32 - 2))
        return jax.random.split(jax.random.fold_in(study, replicate), 3)


@dataclasses.dataclass(frozen=True, eq=False)
class Sbc(RankCheck):
    """`diagnostics.RankCheck`, whose `draws` are those that thinning kept of `drawn`."""

    drawn: int

    @property
    def status(self) -> Literal["pass", "fail", "too little data"]:
        is_weak = super().status == "pass" and self.draws < MIN_RANKED_DRAWS
        return "too little data" if is_weak else super().status

    @property
    def summary(self) -> str:
        """The verdict in one sentence."""
        faults = {name: shape for name, shape in self.shapes.items() if shape != "uniform"}
        if faults:
            worst = min(faults, key=self.p_values.__getitem__)
            return (
                f"The draws are not the posterior's in {len(faults)} of {len(self.shapes)} "
                f"quantities; most clearly, those of {worst} are {faults[worst]}."
            )
        if self.status == "pass":
            but = f", in the {len(self.ranks):,} fits that worked" if self.failed_fits else ""
            return f"No quantity tells the draws from the posterior's{but}."
        return f"A pass takes {MIN_REPLICATES} fits, of {MIN_RANKED_DRAWS} independent draws each."

    def to_json(self) -> dict[str, Any]:
        """All but the arrays."""
        counts = "draws", "drawn", "failed_fits", "alpha", "shapes", "p_values"
        verdict = {"status": self.status, "summary": self.summary, "ranked": len(self.ranks)}
        return verdict | {name: getattr(self, name) for name in counts}


def sbc(
    x: Any = None,
    y: Any = None,
    *,
    rows: int | None = None,
    method: Any = METHOD,
    network: Any = NETWORK,
    likelihood: Any = None,
    training: Training | None = None,
    task: str | None = None,
    quantities: Functions | None = None,
    progress: bool = True,
    **study: Any,
) -> Sbc:
    """Test whether a method draws from the posterior, on targets simulated from its own prior.

    Args:
        x, y: As for `fit`, but y gives only the number of targets or classes. Each may be left out.
        rows: How many inputs to make, or to take at random from `x`.
        method, network, likelihood, training, task, progress: As for `fit`, except that the
            network is small and the noise is known unless you choose otherwise.
        quantities: More to rank, by name: `(outputs, y) ->` a number, in JAX. The network's raw
            outputs are (rows, width), with the means first; y is (rows, targets).
        study: `replicates`, `alpha` and `seed`.
    """
    settings = Replicates(**study)
    data = x if isinstance(x, Dataset) else design(x, y, rows, Columns(task=task), Reading())
    if data.schema.is_raw:
        raise InputError(NO_RAW_INPUTS)
    data.schema.refuse_positions("SBC")
    if data.errors is not None:
        raise InputError("SBC simulates no measurement errors. Leave them out.")
    rng = np.random.default_rng(settings.seed)
    chosen = rng.permutation(len(data))[:rows]
    likelihood = likelihood or (None if data.schema.classes else LIKELIHOOD)
    training = training or Training()
    config = Config(method=method, network=network, likelihood=likelihood, training=training)
    recipe = _fixed_recipe(config, data, chosen)
    scaler = fit_x_scaler(data, chosen)
    assert scaler is not None
    new = rng.normal(size=(NEW_ROWS, *data.x.shape[1:])).astype(np.float32)
    inputs = fill_missing(jnp.concatenate([scaler.to_float32(data.x[chosen]), new]))
    simulation = Simulation(recipe, inputs, settings, quantities or {})

    truths, ys = _map_replicates(simulation.simulate, np.arange(settings.replicates))
    tasks = [Task(recipe, chosen, scaler, y, None, settings.seed, i) for i, y in enumerate(ys)]
    unsharded = Hardware(model_axis=1)  # Each replicate's draws are measured on one device.
    fitted = fit_tasks(data.x, tasks, Runtime(unsharded, progress=progress))
    works = np.flatnonzero([not draws.failure for draws in fitted])
    if not len(works):
        raise FitError(f"All {len(fitted):,} fits failed. The first: {fitted[0].failure}")
    arrays = jax.tree.map(lambda *each: np.stack(each), *(fitted[i].arrays for i in works))
    stacked = works, truths[works], ys[works], arrays
    profile = recipe.architecture.profile
    chunk = Cost(4 * CPU_ROW_PASSES * profile.activations, convolves=profile.convolves).best_chunk
    measured = _map_replicates(simulation.measure, stacked, chunk)
    return _rank(measured, settings, recipe.method.kind == "chains", len(fitted) - len(works))


def sbc_custom(
    prior: Callable[[jax.Array], Any],
    simulate: Callable[[jax.Array, Any], Any],
    fit: Callable[[jax.Array, Any], Any],
    *,
    log_likelihood: Callable[[Any, Any], Any] | None = None,
    quantities: Functions | None = None,
    identified: Callable[[Any], Any] = lambda theta: theta,
    thin: bool = True,
    chunk: int | None = None,
    **study: Any,
) -> Sbc:
    """Test whether `fit` draws from the posterior. Each function handles one replicate.

    Args:
        prior: `key -> theta`, any pytree of arrays.
        simulate: `(key, theta) -> data`.
        fit: `(key, data) ->` theta with leading axes (draws,) or (chains, draws). NaN is a failure.
        log_likelihood: `(theta, data) ->` a number, or the terms of its sum.
        quantities: More to rank, by name: `(theta, data) ->` a number.
        identified: `theta ->` what to rank in its place, such as a network's predictions.
        thin: Whether to thin to the ESS. Independent draws need not be.
        chunk: The most replicates that a device fits at once.
        study: `replicates`, `alpha` and `seed`.
    """
    settings, functions = Replicates(**study), dict(quantities or {})
    if log_likelihood:
        functions[LOG_LIKELIHOOD] = lambda theta, data: jnp.sum(log_likelihood(theta, data))
    if not functions:
        message = "With no log_likelihood, a fit that ignores the data will pass."
        warnings.warn(message, UqflaxWarning, stacklevel=2)

    def one(replicate: jax.Array) -> tuple:
        prior_key, data_key, fit_key = settings.keys(replicate)
        truth = prior(prior_key)
        data = simulate(data_key, truth)
        return _measure(truth, _as_chains(fit(fit_key, data), truth), data, identified, functions)

    return _rank(_map_replicates(one, np.arange(settings.replicates), chunk), settings, thin)


def design(x: Any, y: Any, rows: int | None, columns: Columns, reading: Reading) -> Dataset:
    """The inputs to simulate at. Where no target is given, there is one, or two classes."""
    if rows is not None and rows < 2:
        raise InputError(f"rows must be at least 2, not {rows}.")
    if first_matrix(x) is not None:
        raise InputError(NO_RAW_INPUTS)
    if x is None:
        x = np.random.default_rng(0).normal(size=(rows or ROWS, FEATURES))
    if y is None and not columns.target:
        x = x if getattr(x, "ndim", 0) > 2 else as_table(x, reading)
        y = {"simulated target": np.arange(len(x)) % 2}
    return Dataset.read(x, y, columns=columns, reading=reading)


def _fixed_recipe(config: Config, data: Dataset, rows: np.ndarray) -> Recipe:
    """One model for the simulator and every fit: it uses all rows, and has seen no y."""
    if config.is_stack:
        raise NotAssessableError("A Stack has no prior. Test each Bayesian candidate on its own.")
    steps = config.training.steps or (CHAIN_START_STEPS if config.method.kind == "chains" else None)
    training = config.training.replace(validation_fraction=0.0, steps=steps)
    config = config.replace(training=training).resolve(data, [Split(rows, NO_ROWS, NO_ROWS)])
    targets = len(data.schema.targets)
    likelihood = config.likelihood.adapted(np.zeros((1, targets)), np.ones(targets))
    recipe = config.replace(likelihood=likelihood).recipe(data.schema)
    recipe = recipe.replace(architecture=recipe.architecture.as_built())
    if recipe.architecture.analysis.has_constants:  # Random features are part of the model.
        return recipe.replace(
            architecture=dataclasses.replace(recipe.architecture, same_constants=True)
        )
    return recipe


@dataclasses.dataclass(frozen=True, eq=False)
class Simulation:
    """What happens to one replicate before its fit and after it.

    The network's outputs at the inputs stand for the parameter, since weights are not identified.
    """

    recipe: Recipe
    inputs: jax.Array  # standardised: the rows that are fitted, then `NEW_ROWS` that are not
    settings: Replicates
    quantities: Functions

    def simulate(self, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The true outputs, and y."""
        recipe, (prior_key, data_key, _) = self.recipe, self.settings.keys(replicate)
        weights = recipe.method.draw_prior(recipe, prior_key)
        outputs, _ = recipe.architecture.apply(weights, self.inputs, prior_key, "predict")
        return outputs, recipe.likelihood.sample(recipe.distribution(outputs[:-NEW_ROWS]), data_key)

    def measure(self, fit: tuple) -> tuple:
        recipe, (replicate, truth, y, arrays) = self.recipe, fit
        draws = recipe.method.outputs(recipe, arrays, self.inputs, self.settings.keys(replicate)[2])
        chains = len(arrays["log_density"]) if recipe.method.kind == "chains" else 1
        functions = {
            name: lambda outputs, y, f=f: f(outputs[:-NEW_ROWS], y)
            for name, f in {LOG_LIKELIHOOD: self._log_likelihood, **self.quantities}.items()
        }
        by_chain = draws.reshape(chains, -1, *truth.shape)
        return _measure(truth, by_chain, y, self._predictions, functions)

    def _log_likelihood(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return self.recipe.likelihood.joint_log_prob(self.recipe.distribution(outputs), y).sum()

    def _predictions(self, outputs: jax.Array) -> dict[str, jax.Array]:
        named = self.recipe.likelihood.summaries(self.recipe.distribution(outputs))
        first = next(iter(named))
        fitted = {name: values[:-NEW_ROWS] for name, values in named.items()}
        return fitted | {f"{first} at new input": named[first][-NEW_ROWS:]}


def _map_replicates(function: Callable, stacked: Any, chunk: int | None = None) -> Any:
    """`vmap` over (replicates, ...) host arrays, a chunk at a time on every device."""
    if chunk is not None and chunk < 1:
        raise InputError(f"chunk must be at least 1, not {chunk}.")
    chunk = chunk or (CPU_MAX_CHUNK if on_cpu() else ACCELERATOR_CHUNK)
    layout, split = Layout.balanced(len(jax.tree.leaves(stacked)[0]), chunk), PartitionSpec(AXIS)
    mapped = jax.shard_map(
        jax.vmap(function), mesh=layout.mesh, in_specs=split, out_specs=split, check_vma=False
    )
    with jax.default_matmul_precision("highest"):
        return layout.gather(list(map(jax.jit(mapped), layout.scatter(stacked))))


def _measure(
    truth: Any, draws: Any, data: Any, identified: Callable, functions: Functions
) -> tuple:
    """Each quantity by name, for one replicate's truth and for its (chains, draws, ...) draws."""

    def quantities(theta: Any) -> OrderedDict:  # JAX would sort a plain dict.
        parts = identified(theta)
        values = _elements(parts)
        if (flat := ravel_pytree(parts)[0]).size > 1:
            weights = np.random.default_rng(0).normal(size=(COMBINATIONS, flat.size))
            values |= {f"random combination {i + 1}": w @ flat for i, w in enumerate(weights)}
        for name, function in functions.items():
            if name in values or jnp.size(value := function(theta, data)) != 1:
                raise InputError(f"The quantity {name!r} needs a new name, and to be one number.")
            values[name] = jnp.asarray(value, float).reshape(())
        return values

    return quantities(truth), jax.vmap(jax.vmap(quantities))(draws)


def _rank(measured: tuple, study: Replicates, thin: bool, lost: int = 0) -> Sbc:
    """Rank what `_measure` gave, stacked by replicate. `lost` more fits failed before that."""
    truths, draws = measured
    works = np.all([np.isfinite(v).all(axis=(1, 2)) for v in draws.values()], axis=0)
    if not works.any():
        raise FitError("Every fit gave draws that are not finite.")
    # A constant, such as a known noise level, has no ESS, and its ranks are all ties.
    names = [n for n in truths if (draws[n][works] != truths[n][works, None, None]).any()]
    if not names:
        raise InputError("Every draw equals its truth, so there is nothing to rank.")
    truth, drawn = (np.stack([each[name] for name in names], axis=-1) for each in (truths, draws))
    pooled = drawn.reshape(len(drawn), -1, len(names))
    kept = thin_to_ess(drawn) if thin else pooled
    ranks = np.where(works[:, None], rank_truths(truth, kept, study.seed), np.nan)
    check = check_ranks(ranks, kept.shape[1], names, study.alpha)
    check = dataclasses.replace(check, failed_fits=check.failed_fits + lost)
    return Sbc(**vars(check), drawn=pooled.shape[1])


def _elements(tree: Any) -> OrderedDict:
    """A few evenly spaced elements of each array, under names such as "slope[2]"."""
    elements = OrderedDict()
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "theta"
        flat = jnp.ravel(leaf)
        for i in np.linspace(0, flat.size - 1, min(flat.size, RANKED_ELEMENTS), dtype=int):
            elements[f"{name}[{i}]" if flat.size > 1 else name] = flat[i]
    return elements


def _as_chains(draws: Any, truth: Any) -> Any:
    def leaf(drawn: jax.Array, true: Any) -> jax.Array:
        leading = drawn.ndim - jnp.ndim(true)
        if leading not in (1, 2) or drawn.shape[leading:] != jnp.shape(true):
            raise InputError(
                f"fit gave shape {drawn.shape} for a parameter of shape {jnp.shape(true)}. "
                "Put (draws,) or (chains, draws) before that."
            )
        return drawn if leading == 2 else drawn[None]

    if len({jax.tree.structure(draws), jax.tree.structure(truth)}) > 1:
        raise InputError("fit must give the same pytree as prior, with draws on leading axes.")
    return jax.tree.map(leaf, draws, truth)

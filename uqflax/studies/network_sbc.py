"""Simulation-based calibration of our own methods. All replicates are one batch of tasks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.reading import Reading
from uqflax.data.roles import Columns
from uqflax.data.table import as_table
from uqflax.engine.layout import Cost
from uqflax.engine.tasks import Recipe, Task, fill_missing
from uqflax.engine.training import Training
from uqflax.errors import FitError, InputError
from uqflax.likelihoods import Categorical, Gaussian
from uqflax.methods.base import CPU_ROW_PASSES
from uqflax.model import Config
from uqflax.model.batches import fit_tasks
from uqflax.model.posterior import identified, identified_logits
from uqflax.model.preparation import recipe_for, scaler_for
from uqflax.networks import MLP
from uqflax.studies.replicates import (
    LOG_LIKELIHOOD,
    Functions,
    Replicates,
    Sbc,
    judge,
    map_replicates,
    measure,
)

METHOD, NETWORK = "mcmc", MLP(width=8, depth=1)
# Under the prior, a learned sd is often next to nothing, which few real tables are like.
LIKELIHOOD = Gaussian(noise_sd=1.0)
ROWS, FEATURES = 20, 2  # of the inputs, where none are given
NEW_ROWS = 3
CHAIN_START_STEPS = 200  # Training only finds the chains somewhere to start.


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
    if data.errors is not None:
        raise InputError("SBC simulates no measurement errors. Leave them out.")
    rng = np.random.default_rng(settings.seed)
    chosen = rng.permutation(len(data.x))[:rows]
    likelihood = likelihood or (None if data.schema.classes else LIKELIHOOD)
    training = training or Training()
    config = Config(method=method, network=network, likelihood=likelihood, training=training)
    recipe = _fixed_recipe(config, data, len(chosen))
    scaler = scaler_for(data, chosen)
    new = rng.normal(size=(NEW_ROWS, *data.x.shape[1:])).astype(np.float32)
    inputs = fill_missing(jnp.concatenate([scaler.to_float32(data.x[chosen]), new]))
    simulation = Simulation(recipe, inputs, settings, quantities or {})

    truths, ys = map_replicates(simulation.simulate, np.arange(settings.replicates))
    tasks = [Task(recipe, chosen, scaler, y, None, settings.seed, i) for i, y in enumerate(ys)]
    fitted = fit_tasks(data.x, tasks, progress)
    works = np.flatnonzero([not draws.failure for draws in fitted])
    if not len(works):
        raise FitError(f"All {len(fitted):,} fits failed. The first: {fitted[0].failure}")
    arrays = jax.tree.map(lambda *each: np.stack(each), *(fitted[i].arrays for i in works))
    stacked = works, truths[works], ys[works], arrays
    profile = recipe.architecture.profile
    chunk = Cost(4 * CPU_ROW_PASSES * profile.activations, convolves=profile.convolves).best_chunk
    measured = map_replicates(simulation.measure, stacked, chunk)
    return judge(measured, settings, recipe.method.kind == "chains", len(fitted) - len(works))


def design(x: Any, y: Any, rows: int | None, columns: Columns, reading: Reading) -> Dataset:
    """The inputs to simulate at. Where no target is given, there is one, or two classes."""
    if rows is not None and rows < 2:
        raise InputError(f"rows must be at least 2, not {rows}.")
    if x is None:
        x = np.random.default_rng(0).normal(size=(rows or ROWS, FEATURES))
    if y is None and not columns.target:
        x = x if getattr(x, "ndim", 0) > 2 else as_table(x, reading)
        y = {"simulated target": np.arange(len(x)) % 2}
    return Dataset.infer(x, y, columns, reading)


def _fixed_recipe(config: Config, data: Dataset, rows: int) -> Recipe:
    """One model for the simulator and every fit: it uses all rows, and has seen no y."""
    steps = config.training.steps or (CHAIN_START_STEPS if config.method.kind == "chains" else None)
    training = config.training.replace(validation_fraction=0.0, steps=steps)
    config = config.replace(training=training).for_data(data, rows)
    targets = len(data.schema.targets)
    likelihood = config.likelihood.adapted(np.zeros((1, targets)), np.ones(targets))
    recipe = recipe_for(config.replace(likelihood=likelihood), data.schema)
    if recipe.architecture.survey.has_constants:  # Random features are part of the model.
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
        return measure(truth, by_chain, y, self._predictions, functions)

    def _log_likelihood(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return self.recipe.likelihood.joint_log_prob(self.recipe.distribution(outputs), y).sum()

    def _predictions(self, outputs: jax.Array) -> dict[str, jax.Array]:
        likelihood, p = self.recipe.likelihood, self.recipe.distribution(outputs)
        has_classes = isinstance(likelihood, Categorical)
        named = identified_logits(p) if has_classes else identified(likelihood, p)
        first = next(iter(named))
        fitted = {name: values[:-NEW_ROWS] for name, values in named.items()}
        return fitted | {f"{first} at new input": named[first][-NEW_ROWS:]}

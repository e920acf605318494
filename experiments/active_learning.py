"""Does `suggest` save simulations? Against random and Sobol points, on one hard region.

python -m experiments.active_learning [--function=bump] [--first_seed=100] [--seeds=3]
"""

import numpy as np
from absl import app, flags
from scipy.stats import qmc

import uqflax as uq
from experiments.speed.timing import print_header, print_row
from uqflax.data.dataset import Dataset
from uqflax.data.splits import Split
from uqflax.engine.loop import Runtime
from uqflax.model.config import Config
from uqflax.model.fit import fit_batch


def exponential(u: np.ndarray) -> np.ndarray:
    """A peak and a trough in one corner of a plain: a exp(-a² - b²) on [-2, 6]²."""
    a, b = 8 * u.T - 2
    return a * np.exp(-(a**2) - b**2)


def bump(u: np.ndarray) -> np.ndarray:
    """A narrow hill on a slope. The constants of `suggest` were chosen on this one."""
    return 0.3 * u[:, 0] + np.exp(-((u - [0.7, 0.6]) ** 2).sum(axis=1) / 0.012)


FUNCTIONS = {"exponential": exponential, "bump": bump}
FUNCTION = flags.DEFINE_enum("function", "exponential", FUNCTIONS, "What to learn.")
SEEDS = flags.DEFINE_integer("seeds", 10, "How many runs to average.")
FIRST_SEED = flags.DEFINE_integer("first_seed", 0, "The seed of the first.")

START, BATCH, HALF, ALL = 40, 20, 100, 200
CANDIDATES = 1024
CONFIG = Config(
    network=uq.MLP(width=32, depth=2),
    training=uq.Training(
        steps=2000, batch_size=32, learning_rate=0.02, weight_decay=0.0, validation_fraction=0.0
    ),
)
TEST = qmc.Sobol(2, seed=2**31).random(2048)


def fit_each(designs: list[np.ndarray], seeds: list[int]) -> list[uq.Model]:
    """A model for each design, as one batch."""
    x, none = np.vstack(designs), np.arange(0)
    data = Dataset.read(x, FUNCTIONS[FUNCTION.value](x))
    each = np.split(np.arange(len(x)), np.cumsum([len(design) for design in designs])[:-1])
    splits = [Split(rows, none, none) for rows in each]
    config = CONFIG.resolve(data, splits)
    fits = [(config.replace(seed=seed), split) for seed, split in zip(seeds, splits, strict=True)]
    return fit_batch(data, fits, Runtime(progress=True))


def errors_of(models: list[uq.Model]) -> np.ndarray:
    truth = FUNCTIONS[FUNCTION.value](TEST)
    return np.array([np.sqrt(np.mean((m.predict(TEST).mean - truth) ** 2)) for m in models])


def suggested(starts: list[np.ndarray], seeds: list[int]) -> dict[int, np.ndarray]:
    """Each seed's error at each number of points."""
    designs, errors = list(starts), {}
    for size in range(START, HALF + 1, BATCH):
        models = fit_each(designs, seeds)
        errors[size] = errors_of(models)
        for i, model in enumerate(models if size < HALF else ()):
            candidates = np.random.default_rng([seeds[i], size]).random((CANDIDATES, 2))
            picks = uq.studies.suggest(model, candidates, BATCH)
            designs[i] = np.vstack([designs[i], candidates[picks]])
    return errors


def main(_: list[str]) -> None:
    uq.use_all_cores()
    seeds = list(range(FIRST_SEED.value, FIRST_SEED.value + SEEDS.value))
    random = [np.random.default_rng(seed).random((ALL, 2)) for seed in seeds]
    sobol = [qmc.Sobol(2, seed=seed).random(256) for seed in seeds]
    starts = [design[:START] for design in random]
    errors = {("suggest", size): each for size, each in suggested(starts, seeds).items()}
    for size in (HALF, ALL):
        for name, designs in {"random": random, "Sobol": sobol}.items():
            errors[name, size] = errors_of(fit_each([design[:size] for design in designs], seeds))
    print_header("Design", "Points", "RMSE ± standard error", "Median", f"Beats random at {ALL}")
    for (name, size), each in errors.items():
        mean = f"{each.mean():.4f} ± {each.std(ddof=1) / len(each) ** 0.5:.4f}"
        wins = f"{(each < errors['random', ALL]).sum()} of {len(seeds)} seeds"
        print_row([name, str(size), mean, f"{np.median(each):.4f}", wins])


if __name__ == "__main__":
    app.run(main)

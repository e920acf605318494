"""Small fits of every method, and how far one machine's may be from another's."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

import uqflax as uq
from uqflax.methods import METHODS

ROWS, OTHER_SEEDS = 256, 4
SIZES = {"members": 3, "passes": 20, "chains": 3, "draws": 60, "warmup": 400, "thin": 5}
CASES = [*METHODS, "resnet"]  # Accelerators have a convolution of their own.
# Rounding sends MCMC's chains apart, and can turn the axes along which Laplace and SNGP draw.
OTHER_DRAWS = {"mcmc", "laplace", "sngp"}

# Relative errors of 1e-6 in the weights move a log density by up to 5e-5, and TF32's by up to 1e-2.
MOST_NATS = 1e-3
# Errors of 1e-5 in the inputs give up to 0.001, or 0.8 with other draws. A new seed gives about 1.
MOST_OF_SEEDS, MOST_OF_SEEDS_WITH_OTHER_DRAWS = 0.1, 2.0


class Outcome(NamedTuple):
    """What a model says of the new rows. Each is (rows,)."""

    log_density: np.ndarray  # of the true target
    log_spread: np.ndarray  # of the draws


class Agreement(NamedTuple):
    nats: float  # the largest change in a log density, from the same weights
    of_seeds: float  # the change from training here, over the largest that another seed makes
    most_of_seeds: float

    @property
    def holds(self) -> bool:
        return self.nats <= MOST_NATS and self.of_seeds <= self.most_of_seeds  # NaN fails.


def reference(case: str, directory: Path) -> list[Outcome]:
    """The outcomes of seeds 0, 1, ... It saves the model of seed 0."""
    models = [fit(case, seed) for seed in range(1 + OTHER_SEEDS)]
    models[0].save(directory / case)
    return [outcome(case, model) for model in models]


def candidate(case: str, directory: Path) -> tuple[Outcome, Outcome]:
    """The outcomes of that model, and of seed 0 trained here."""
    return outcome(case, uq.load(directory / case)), outcome(case, fit(case, seed=0))


def agreement(case: str, by_seed: list[Outcome], loaded: Outcome, trained: Outcome) -> Agreement:
    first, *others = by_seed

    def distances(other: Outcome) -> np.ndarray:
        return np.sqrt(np.mean(np.square(np.subtract(other, first)), axis=1))

    return Agreement(
        nats=np.abs(loaded.log_density - first.log_density).max(),
        of_seeds=np.max(distances(trained) / np.max(list(map(distances, others)), axis=0)),
        most_of_seeds=MOST_OF_SEEDS_WITH_OTHER_DRAWS if case in OTHER_DRAWS else MOST_OF_SEEDS,
    )


def fit(case: str, seed: int) -> uq.Model:
    """It holds out no rows, since rounding could change which weights early stopping keeps."""
    training = uq.Training(batch_size=32, validation_fraction=0, precision="highest")
    if case == "resnet":
        method, network = uq.Ensemble(members=3), uq.ResNet()
        # Adam would turn the sign of a gradient that is all rounding into a whole step.
        changes = {"optimizer": "sgd(momentum=0.9)", "steps": 20, "crop": 1, "flip": True}
    else:
        method, network = METHODS[case](), uq.MLP(width=32, depth=2)
        method = method.replace(**{k: size for k, size in SIZES.items() if k in vars(method)})
        changes = {"steps": 400}
    return uq.fit(
        *rows(case, seed=0),
        method=method,
        network=network,
        training=training.replace(learning_rate=0.01, **changes),
        splits=uq.Splits(test_fraction=0, calibration_fraction=0, independent=True),
        seed=seed,
        progress=False,
    )


def outcome(case: str, model: uq.Model) -> Outcome:
    x, y = rows(case, seed=1)
    p = model.predict(x)
    spread = np.sqrt(p.mutual_information) if model.schema.classes else p.epistemic_std
    return Outcome(p.log_prob(y), np.log(spread))


def rows(case: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A noisy curve of three inputs, or 8 × 8 images whose class is their brightest colour."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (ROWS, 3))
    if case == "resnet":
        images = x[:, None, None] + rng.normal(size=(ROWS, 8, 8, 3))
        return images, np.array(["red", "green", "blue"])[x.argmax(axis=1)]
    return x, np.sin(math.pi * x[:, 0] / 2) + x[:, 1] * x[:, 2] + rng.normal(0, 0.1, ROWS)

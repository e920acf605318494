"""One WRN-28-10, four, MC dropout and SNGP on CIFAR-10, by the recipe of Uncertainty Baselines.

uqflax compare --config=configs/cifar10_study.py --workdir=runs/cifar10

NOT RUN IN FULL: only scaled down, on a CPU, so it has no measured time or score.
docs/cifar.md says how to prepare the data, and where the recipe still differs from theirs.
"""

import cifar10_wrn
import jax
import jax.numpy as jnp
import ml_collections
import optax

from uqflax.engine.augmentation import crop_and_flip
from uqflax.methods import Batch

IMAGES, BATCH_SIZE, EPOCHS, CORES = 50_000, 512, 200, 8
CORRUPTIONS = (
    "gaussian_noise shot_noise impulse_noise defocus_blur frosted_glass_blur motion_blur zoom_blur "
    "snow frost fog brightness contrast elastic pixelate jpeg_compression"
)


def get_config() -> ml_collections.ConfigDict:
    return study("cifar10", "cifar100", CORRUPTIONS, sngp_rate=0.1)


def study(data: str, other: str, corruptions: str, sngp_rate: float) -> ml_collections.ConfigDict:
    """`data` and `other` name the two CIFARs in TFDS."""
    config = cifar10_wrn.get_config()  # for the network's size and the optimiser
    del config.members, config.crop, config.flip
    config.data = f"tfds:{data}"
    config.test_data = f"tfds:{data}:test"
    config.shifted = {
        f"{name}_{severity}": f"tfds:{data}_corrupted/{name}_{severity}:test"
        for name in corruptions.split()
        for severity in range(1, 6)
    }
    config.ood = {other: f"tfds:{other}:test", "svhn": "tfds:svhn_cropped:test"}
    config.calibration_fraction = 0.0  # Every image trains, so the scores are raw.
    config.independent = True
    config.network = "resnet(blocks='baselines')"
    config.augment = "cifar10_study.shift_and_flip"
    config.accumulate = CORES  # Each of their cores has its own batch statistics.
    config.update(recipe(0.1, 2e-4, BATCH_SIZE, EPOCHS))
    dropout = recipe(0.05, 3e-4, BATCH_SIZE, EPOCHS)
    sngp = recipe(sngp_rate, 3e-4, BATCH_SIZE // 2, EPOCHS * 5 // 4)
    config.methods = {
        "single": {"method": "ensemble", "members": 1},
        "ensemble": {"method": "ensemble", "members": 4},
        "dropout": {"method": "dropout", "dropout": 0.1, "passes": 30, **dropout},
        # Their 1,024 random features are bare cosines, whose norm is √512.
        "sngp": {"method": "sngp(spectral_bound=6.0, prior_scale=22.6)", **sngp},
    }
    return config


def recipe(rate: float, l2: float, batch_size: int, epochs: int) -> dict:
    """From their flags: the learning rate for batches of 128, and the factor of Σ weights²."""
    epoch, peak = IMAGES // batch_size, rate * batch_size / 128
    return {
        "steps": epochs * epoch,
        "batch_size": batch_size,
        "schedule": f"cifar10_study.schedule(peak={peak}, epoch={epoch}, epochs={epochs})",
        "weight_decay": 2 * l2,
    }


def schedule(peak: float, epoch: int, epochs: int) -> optax.Schedule:
    """An `epoch` of steps to warm up, and a fall to a fifth after 30, 60 and 80% of the epochs."""
    drops = {epochs * percent // 100 * epoch: 0.2 for percent in (30, 60, 80)}
    level = optax.piecewise_constant_schedule(peak, drops)
    return lambda step: jnp.minimum(step / epoch, 1) * level(step)


def shift_and_flip(batch: Batch, key: jax.Array) -> Batch:
    """Shift each image by up to 2 pixels over a black ground, and mirror half of them."""
    rows, height, width, colours = batch.x.shape
    black = batch.x.min(axis=(0, 1, 2))  # The images are standardised, and some pixel was 0.
    ground = jnp.broadcast_to(black, (rows, height + 4, width + 4, colours))
    moved = crop_and_flip(ground.at[:, 2:-2, 2:-2].set(batch.x), key, crop=2, flip=True)
    return batch._replace(x=moved[:, 2:-2, 2:-2])

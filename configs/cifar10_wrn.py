"""Four WRN-28-10s on CIFAR-10, for GPUs or TPUs, scored on its test split.

uqflax fit --config=configs/cifar10_wrn.py --workdir=runs/cifar10_wrn

NOT RUN IN FULL: only for a few steps on a CPU, so it has no measured time or score.
The recipe is that of Zagoruyko and Komodakis (2016). docs/networks.md says where it differs from
theirs, and how to prepare the data.
"""

import ml_collections

BATCH_SIZE = 128
EPOCH = 45_000 // BATCH_SIZE  # in steps; the other 5,000 training images calibrate


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.data = "tfds:cifar10"
    config.test_data = "tfds:cifar10:test"
    config.members = 4
    config.network = "resnet"
    config.layers = 28
    config.widen = 10
    config.steps = 200 * EPOCH
    config.batch_size = BATCH_SIZE
    # Optax's sgd has no weight decay. LARS with its trust ratio turned off is SGD that has.
    config.optimizer = "lars(momentum=0.9, nesterov=True, trust_ratio_mask=False)"
    config.weight_decay = 5e-4
    drops = {epoch * EPOCH: 0.2 for epoch in (60, 120, 160)}
    config.schedule = f"piecewise_constant_schedule(init_value=0.1, boundaries_and_scales={drops})"
    config.clip_norm = None
    config.validation_fraction = 0.0  # Keep the last weights.
    config.crop = 4
    config.flip = True
    config.check_every = 100  # A stop waits for up to two such blocks.
    config.checkpoint_every = 600.0  # Each is about 1.8 GB.
    config.seed = 0
    return config

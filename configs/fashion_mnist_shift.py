"""Four methods on Fashion-MNIST: on its test split, under three shifts, and beside MNIST.

uqflax compare --config=configs/fashion_mnist_shift.py --workdir=runs/fashion_mnist_shift

Prepare the clothes once, with scripts/prepare_fashion_mnist.py. The digits may also be an NPZ file
of uint8 images, as in --ood=mnist=digits.npz. docs/results.md has the figures.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.data = "tfds:fashion_mnist"
    config.test_data = "tfds:fashion_mnist:test"
    config.shifted = "rotate,noise,blur"
    config.ood = "mnist=tfds:mnist:test"
    config.methods = {
        "one network": {"method": "ensemble", "members": 1},
        "dropout": {"method": "dropout", "passes": 30},
        "laplace": {"method": "laplace", "draws": 30},
        "ensemble": {"method": "ensemble", "members": 5},
    }
    config.seeds = 2

    # As in fashion_mnist.py, with a third of its steps, since 16 networks are trained.
    config.network = "cnn"
    config.dropout = 0.25
    config.steps = 4000
    config.batch_size = 64
    config.learning_rate = 3e-3
    config.weight_decay = 0.1
    config.patience = None
    config.crop = 1
    config.flip = True
    return config

"""Five small CNNs on Fashion-MNIST, scored on its test split.

uqflax fit --config=configs/fashion_mnist.py --workdir=runs/fashion_mnist

About 140 s on 2 cores. Test accuracy 92.3%, ECE 0.005.
Prepare the data once, with scripts/prepare_fashion_mnist.py.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.data = "tfds:fashion_mnist"
    config.test_data = "tfds:fashion_mnist:test"
    config.members = 5
    config.network = "cnn"
    config.dropout = 0.25
    config.steps = 12_000
    config.batch_size = 64
    config.learning_rate = 3e-3
    config.weight_decay = 0.1
    config.patience = None  # The best weights come only once the learning rate has decayed.
    config.crop = 1
    config.flip = True
    config.seed = 0
    return config

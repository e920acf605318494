"""The study of cifar10_study.py, on CIFAR-100.

uqflax compare --config=configs/cifar100_study.py --workdir=runs/cifar100

NOT RUN IN FULL: only scaled down, on a CPU, so it has no measured time or score.
TFDS has no CIFAR-100-C, so run scripts/prepare_cifar100_corrupted.py first. See docs/cifar.md.
"""

import cifar10_study
import ml_collections

# Uncertainty Baselines averages over these 17, which are not CIFAR-10's 15.
CORRUPTIONS = (
    "brightness contrast defocus_blur elastic_transform fog frost glass_blur gaussian_blur "
    "gaussian_noise impulse_noise jpeg_compression pixelate saturate shot_noise spatter "
    "speckle_noise zoom_blur"
)


def get_config() -> ml_collections.ConfigDict:
    return cifar10_study.study("cifar100", "cifar10", CORRUPTIONS, sngp_rate=0.08)

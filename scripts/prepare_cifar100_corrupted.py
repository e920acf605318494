"""Prepare CIFAR-100-C, which TFDS lacks, as tfds:cifar100_corrupted/fog_3:test and so on.

curl -L https://zenodo.org/records/3555552/files/CIFAR-100-C.tar | tar x
python -m scripts.prepare_cifar100_corrupted --files=CIFAR-100-C [--data_dir=~/tensorflow_datasets]
"""

from pathlib import Path

import numpy as np
from absl import app, flags

from scripts.prepare_fashion_mnist import write

LABELS, SEVERITIES = "labels.npy", 5
CLASSES = list(map(str, range(100)))  # TFDS's cifar10_corrupted has numbers for names too.


def prepare(files: Path, data_dir: str | None) -> None:
    """Each corruption's file holds the test images at one severity after another."""
    labels = np.split(np.load(files / LABELS), SEVERITIES)
    for file in sorted(set(files.glob("*.npy")) - {files / LABELS}):
        images = np.split(np.load(file), SEVERITIES)
        for severity, rows in enumerate(zip(images, labels, strict=True), start=1):
            address = f"cifar100_corrupted/{file.stem}_{severity}:1.0.0"
            print(f"Prepared in {write(address, {'test': rows}, CLASSES, data_dir)}")


def main(_: list[str]) -> None:
    files = Path(flags.FLAGS.files).expanduser()
    if not (files / LABELS).is_file():
        raise app.UsageError(f"{files} has no {LABELS}. Unpack CIFAR-100-C.tar, and pass --files.")
    prepare(files, flags.FLAGS.data_dir)


if __name__ == "__main__":
    flags.DEFINE_string("files", "CIFAR-100-C", "The directory of the .npy files.")
    flags.DEFINE_string("data_dir", None, "Default: $TFDS_DATA_DIR, or ~/tensorflow_datasets.")
    app.run(main)

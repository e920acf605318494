"""Prepare tfds:fashion_mnist from its four IDX files, with no TensorFlow and no download.

sudo apt install dataset-fashion-mnist
python scripts/prepare_fashion_mnist.py [--data_dir=~/tensorflow_datasets]
"""

import gzip
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tensorflow_datasets as tfds
from absl import app, flags

Rows = tuple[np.ndarray, np.ndarray]  # images, and their class indices
DEBIAN_FILES = Path("/usr/share/datasets/fashion-mnist")
PREFIXES = {"train": "train", "test": "t10k"}
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def read_idx(directory: Path, split: str) -> Rows:
    """(rows, 28, 28) images and (rows,) class indices."""

    def read(name: str, header: int) -> np.ndarray:
        packed = (directory / f"{PREFIXES[split]}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def write(
    address: str, splits: dict[str, Rows], classes: Sequence[str], data_dir: str | None
) -> str:
    """Prepare labelled images, in their order, as NAME[/CONFIG]:VERSION. Gives the directory."""
    path, version = address.split(":")
    data_set, _, config = path.partition("/")
    features = {
        "image": tfds.features.Image(shape=next(iter(splits.values()))[0].shape[1:]),
        "label": tfds.features.ClassLabel(names=classes),
    }

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name, VERSION = data_set, tfds.core.Version(version)
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _split_generators(self, _: Any) -> dict[str, Iterator]:
            return {split: self._generate_examples(*rows) for split, rows in splits.items()}

        def _generate_examples(self, images: np.ndarray, labels: np.ndarray) -> Iterator[tuple]:
            for row, (image, label) in enumerate(zip(images, labels, strict=True)):
                # TFDS encodes an array with TensorFlow, but takes PNG bytes as they are.
                PIL.Image.fromarray(image.squeeze()).save(png := io.BytesIO(), "PNG")
                yield row, {"image": png.getvalue(), "label": int(label)}

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    builder = Builder(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder.data_dir


def prepare(files: Path, data_dir: str | None, rows: int | None = None) -> str:
    """Write the first `rows` of each split, or all of them, and give the directory."""
    whole = {split: read_idx(files, split) for split in PREFIXES}
    splits = {split: (x[:rows, ..., None], y[:rows]) for split, (x, y) in whole.items()}
    return write("fashion_mnist:3.0.1", splits, CLASSES, data_dir)


def main(_: list[str]) -> None:
    files = Path(flags.FLAGS.files).expanduser()
    if not (files / "train-images-idx3-ubyte.gz").is_file():
        raise app.UsageError(f"{files} has no IDX files. Install them, or pass --files.")
    print(f"Prepared in {prepare(files, flags.FLAGS.data_dir)}")


if __name__ == "__main__":
    flags.DEFINE_string("files", str(DEBIAN_FILES), "The directory of the gzipped IDX files.")
    flags.DEFINE_string("data_dir", None, "Default: $TFDS_DATA_DIR, or ~/tensorflow_datasets.")
    app.run(main)

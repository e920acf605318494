"""Four methods on Fashion-MNIST: on its test images, under rotation and noise, and beside MNIST.

python -m experiments.images [--mnist=mnist.npz:test] [--data_dir=~/tensorflow_datasets]

docs/results.md says how to get both sets. --quick makes up its own images, and needs neither.
"""

import sys

from absl import app, flags, logging

import uqflax as uq
from experiments.images.picture import draw
from experiments.images.predictions import predict_all
from experiments.images.scoring import terms_of
from experiments.images.sets import Data
from experiments.images.tables import tables
from experiments.study import Study, print_table


def run(study: Study, data: Data) -> None:
    predictions = predict_all(study, data)
    terms = terms_of(predictions)
    print("± is a standard error over images, and brackets hold the range over the networks.")
    for title, table in tables(predictions, terms):
        print_table(title, table)
    draw(terms, picture := study.directory / "images_shift.png")
    print(f"\nThe picture is {picture}")


def main(_: list[str]) -> None:
    uq.use_all_cores()
    logging.set_verbosity(logging.WARNING)  # Orbax logs a page for each save.
    study, given = Study.from_flags("images"), flags.FLAGS
    try:
        run(study, Data.made_up() if study.is_quick else Data.read(given.mnist, given.data_dir))
    except uq.InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    flags.DEFINE_string("mnist", "tfds:mnist:test", "MNIST's images: tfds:... or an NPZ file.")
    flags.DEFINE_string("data_dir", "", "Default: $TFDS_DATA_DIR, or ~/tensorflow_datasets.")
    app.run(main)

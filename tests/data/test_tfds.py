import io
import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from scripts import prepare_fashion_mnist as fashion
from uqflax.cli.main import main
from uqflax.data import tfds as reader
from uqflax.data.dataset import Dataset
from uqflax.data.sources import Source, load_arrays
from uqflax.engine import compile_cache
from uqflax.errors import InputError, UqflaxWarning
from uqflax.tables import memory
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 4, 5, 3), np.uint8)
CODES = np.arange(20) % 3
NAMES = np.array(["owl", "cat", "ant"])  # not in sorted order


def prepare(
    directory,
    x,
    feature=None,
    codes=CODES,
    version="1.0.0",
    keys=("x", "kind"),
    form="array_record",
    **more,
):
    """Write the set "toy", whose test split is its training split backwards."""
    features = {
        "x": feature or tfds.features.Image(shape=(None, None, 3)),
        "kind": tfds.features.ClassLabel(names=NAMES.tolist()),
    }
    examples = [{"x": item, "kind": int(code)} for item, code in zip(x, codes, strict=False)]
    for name, array in more.items():
        features[name] = tfds.features.Tensor(shape=array.shape[1:], dtype=array.dtype)
        examples = [example | {name: row} for example, row in zip(examples, array, strict=True)]

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=keys,
                disable_shuffling=True,
            )

        def _split_generators(self, _):
            return {"train": enumerate(examples), "test": enumerate(examples[::-1])}

        def _generate_examples(self):
            raise NotImplementedError

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Toy(data_dir=directory, file_format=form).download_and_prepare(download_config=config)
    return directory


def pngs(images):
    for image in images:
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
            png := io.BytesIO(), "PNG"
        )
        yield png.getvalue()


def read(directory, address="toy", **options):
    return Source(data=f"tfds:{address}", data_dir=str(directory), **options).open(Reading())


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "uqflax"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("tfds"), pngs(IMAGES))


@pytest.fixture(scope="module")
def toy_as_tfrecords(toy, tmp_path_factory):
    """TFDS writes these only with TensorFlow, so frame its records here, with no checksums."""
    directory = shutil.copytree(toy, tmp_path_factory.mktemp("tfrecords"), dirs_exist_ok=True)
    prepared = directory / "toy" / "1.0.0"
    builder = tfds.builder_from_directory(prepared)
    for split in ("train", "test"):
        records = builder.as_data_source(split).data_source
        framed = [struct.pack(f"<QI{len(r)}sI", len(r), 0, r, 0) for r in records]
        (prepared / f"toy-{split}.tfrecord-00000-of-00001").write_bytes(b"".join(framed))
    info = prepared / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    return directory


@pytest.fixture(scope="module")
def toy_as_parquet(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("parquet"), pngs(IMAGES), form="parquet")


@pytest.mark.parametrize("files", ["toy", "toy_as_tfrecords", "toy_as_parquet"])
def test_splits_keep_their_order_and_their_class_names(request, files):
    rows_by_address = {
        "toy": range(20),
        "toy:test": range(19, -1, -1),
        "toy:train[:10%]": [0, 1],
        "toy:1.*.*:train[5:7]+test[:1]": [5, 6, 19],
    }
    for address, rows in rows_by_address.items():
        x, y = read(request.getfixturevalue(files), address)
        np.testing.assert_array_equal(x, IMAGES[rows], strict=True)
        data = Dataset.read(x, y, columns=Columns(task="classification"))
        assert data.schema.targets == ("kind",)
        assert data.truth(data.usable).tolist() == NAMES[CODES[rows]].tolist()


def test_a_tfrecord_file_that_is_cut_short_is_refused(toy_as_tfrecords, tmp_path):
    directory = shutil.copytree(toy_as_tfrecords, tmp_path / "copy")
    (shard,) = directory.rglob("toy-train.tfrecord*")
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(InputError, match="cut short"):
        read(directory)


def test_feature_vectors_are_a_table(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    prepare(tmp_path, vectors, tfds.features.Tensor(shape=(2,), dtype=np.float32))
    data = Dataset.read(*read(tmp_path))
    assert (data.schema.input_names, data.schema.classes) == (("x_0", "x_1"), tuple(NAMES))
    np.testing.assert_array_equal(data.x, vectors)


def test_features_become_a_dict_with_their_dtypes_and_any_can_be_the_target(tmp_path):
    ids, mask, tags = (
        IMAGES[:, 0, :, 0].astype(np.int32),
        IMAGES[:, 1, :, 0] > 50,
        IMAGES[:, 2, :, 0] % 3,
    )
    nested = {"ids": tfds.features.Sequence(np.int32, length=5)}
    keys = {"x": "x", "mask": "mask"}, "kind"
    prepare(tmp_path, [{"ids": row} for row in ids], nested, keys=keys, mask=mask, tags=tags)
    x, y = load_arrays("tfds:toy", data_dir=str(tmp_path))
    assert (x.keys(), y.tolist()) == ({"x", "mask"}, NAMES[CODES].tolist())
    np.testing.assert_array_equal(x["x"]["ids"], ids, strict=True)
    np.testing.assert_array_equal(x["mask"], mask, strict=True)
    x, y = load_arrays("tfds:toy:test", "tags", ["mask"], str(tmp_path))
    assert x.keys() == {"mask"}
    np.testing.assert_array_equal(y, tags[::-1], strict=True)
    with pytest.raises(InputError, match="no array 'tag'"):
        load_arrays("tfds:toy", "tag", data_dir=str(tmp_path))
    with pytest.raises(InputError, match="no array 'masks'"):
        load_arrays("tfds:toy", features=["x", "masks"], data_dir=str(tmp_path))


def test_a_large_set_stays_on_disk_and_in_order(toy, monkeypatch):
    monkeypatch.setattr(memory, "NEVER_LARGE", 0)
    monkeypatch.setattr(memory, "LARGE_SHARE", 0)
    monkeypatch.setattr(reader, "RECORDS_AT_ONCE", 3)
    for _ in ("decoded", "cached"):
        x, _ = read(toy)
        assert memory.is_mapped(x)
        np.testing.assert_array_equal(x, IMAGES, strict=True)


def test_withheld_labels_are_missing(tmp_path):
    _, y = read(prepare(tmp_path, pngs(IMAGES), codes=[0, -1, 2]))
    assert y.isna().tolist() == [False, True, False]


def test_grey_and_palette_files_become_colour(tmp_path):
    grey, paletted = (Image.fromarray(IMAGES[0]).convert(mode) for mode in "LP")
    x, _ = read(prepare(tmp_path, pngs([grey, paletted])))
    np.testing.assert_array_equal(x[0], np.dstack([grey] * 3))
    np.testing.assert_array_equal(x[1], np.reshape(paletted.getpalette(), (-1, 3))[paletted])


def test_images_of_varying_size_must_be_resized(tmp_path):
    prepare(tmp_path, pngs([IMAGES[0], IMAGES[1, :3]]))
    with pytest.raises(InputError, match=r"vary in shape.*--image_size"):
        read(tmp_path)
    assert [read(tmp_path, image_size=n)[0].shape for n in (2, 3)] == [(2, 2, 2, 3), (2, 3, 3, 3)]


def test_the_second_read_comes_from_the_cache(toy, cache, monkeypatch):
    read(toy)
    monkeypatch.setattr(reader.PreparedSplit, "_decode", None)
    np.testing.assert_array_equal(read(toy)[0], IMAGES)
    assert [file.suffix for file in cache.glob("data/*/*")] == [".npy"]


def test_the_cache_leaves_its_directory_fit_for_compiled_programs(toy, cache):
    read(toy)
    assert compile_cache._private_directory() == cache


def test_the_cache_tells_versions_directories_and_preparations_apart(toy, tmp_path):
    other = tmp_path / "other"
    read(toy)
    np.testing.assert_array_equal(read(prepare(other, pngs(IMAGES[1:])))[0], IMAGES[1:])
    shutil.rmtree(other)
    np.testing.assert_array_equal(read(prepare(other, pngs(IMAGES[2:])))[0], IMAGES[2:])
    prepare(other, pngs(IMAGES[3:]), version="2.0.0")
    np.testing.assert_array_equal(read(other)[0], IMAGES[3:])
    np.testing.assert_array_equal(read(other, "toy:1.0.0")[0], IMAGES[2:])


def test_a_damaged_cache_is_made_again(toy, cache):
    read(toy)
    (file,) = cache.glob("data/*/*")
    file.write_bytes(file.read_bytes().replace(IMAGES[0].tobytes(), IMAGES[1].tobytes()))
    np.testing.assert_array_equal(read(toy)[0], IMAGES)


def test_a_cache_that_cannot_be_written_is_done_without(toy, cache):
    cache.parent.touch()
    with pytest.warns(UqflaxWarning, match="Cannot cache"):
        np.testing.assert_array_equal(read(toy)[0], IMAGES)


def test_the_directory_defaults_to_that_of_tfds(toy, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(toy))
    assert len(read("")[0]) == 20


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("", "Write tfds:NAME"),
        ("mnist", "mnist has not been prepared.*pip install tensorflow"),
        ("toy:9.0.0", "has not been prepared"),
        ("toy:tset", "no split 'tset'. Choose from 'train'"),
        ("toy:train[ten]", "no split"),
        ("toy:train[:0]", "no rows"),
    ],
)
def test_bad_addresses_are_refused(toy, address, message):
    with pytest.raises(InputError, match=message):
        read(toy, address)


@pytest.mark.parametrize("keys", [None, ("x", "x"), ("kind", "kind")])
def test_a_set_that_is_not_for_classification_is_refused(tmp_path, keys):
    with pytest.raises(InputError, match="supervised keys"):
        read(prepare(tmp_path, pngs(IMAGES[:1]), keys=keys))


def test_tfds_loads_on_first_use_and_tensorflow_never(toy):
    script = f"""
import sys
from uqflax.data.sources import Reading, Source
print("tensorflow_datasets" in sys.modules)
Source(data="tfds:toy", data_dir={str(toy)!r}).open(Reading())
print("tensorflow" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "False"]


@pytest.mark.skipif(
    not fashion.DEBIAN_FILES.is_dir(), reason="needs Debian's package dataset-fashion-mnist"
)
@pytest.mark.slow
def test_fashion_mnist_from_the_command_line(tmp_path, capsys):
    fashion.prepare(fashion.DEBIAN_FILES, str(tmp_path), rows=600)
    images, codes = (array[:200] for array in fashion.read_idx(fashion.DEBIAN_FILES, "test"))
    np.testing.assert_array_equal(read(tmp_path, "fashion_mnist:test[:200]")[0][..., 0], images)

    common = [f"--data_dir={tmp_path}", f"--workdir={tmp_path}/run"]
    test = "tfds:fashion_mnist:test[:200]"
    short = ["--members=2", "--steps=60", "--batch_size=32", "--crop=1", f"--test_data={test}"]
    assert main(["fit", "--config=configs/fashion_mnist.py", *short, *common]) == 0
    capsys.readouterr()
    assert main(["evaluate", f"--data={test}", "--json", *common]) == 0
    accuracy = json.loads(capsys.readouterr().out)["accuracy"]
    assert main(["predict", f"--data={test}", *common]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out))["label_predicted"]
    assert (predicted == np.array(fashion.CLASSES)[codes]).mean() == accuracy > 0.6

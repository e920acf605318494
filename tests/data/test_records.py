import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import uqflax as uq
from uqflax.data.dataset import Dataset
from uqflax.data.sources import Source, load_images
from uqflax.errors import InputError, UqflaxWarning
from uqflax.tables.reader import Reading
from uqflax.tables.roles import Columns

module = pytest.importorskip("array_record.python.array_record_module")
IDS = np.random.default_rng(0).integers(0, 100, (300, 5))
IMAGES = np.random.default_rng(1).integers(0, 256, (6, 4, 4, 3), np.uint8)
ROWS = [{"ids": ids, "label": [row % 3]} for row, ids in enumerate(IDS)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def serialised(row):
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    example = Example()
    for name, values in row.items():
        kind = {"i": "int64_list", "f": "float_list", "S": "bytes_list"}[
            np.array(values).dtype.kind
        ]
        getattr(example.features.feature[name], kind).value.extend(values)
    return example.SerializeToString()


def write(file, rows):
    writer = module.ArrayRecordWriter(str(file), "group_size:1")
    for row in rows:
        writer.write(row if isinstance(row, bytes) else serialised(row))
    writer.close()
    return str(file)


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_shards_are_read_in_order_and_splits_stay_apart(tmp_path):
    write(tmp_path / "my-train.array_record-00001-of-00002", ROWS[130:280])
    write(tmp_path / "my-train.array_record-00000-of-00002", ROWS[:130])
    write(tmp_path / "my-test.array_record-00000-of-00001", ROWS[280:])
    for split, rows in 2 * [("", slice(280)), (":test", slice(280, None))]:  # and from the cache
        x, y = uq.load_arrays(f"{tmp_path}{split}", target="label")
        np.testing.assert_array_equal(x["ids"], IDS[rows], strict=True)
        np.testing.assert_array_equal(np.ravel(y), np.arange(300)[rows] % 3)


def test_numbers_make_a_table_and_text_is_named(tmp_path):
    rows = [{"mass": [i / 4], "y": [i**2 / 8], "note": [b"a" * i]} for i in range(1, 41)]
    with pytest.warns(UqflaxWarning, match="Left out .*note"):
        table, _ = Source(data=write(tmp_path / "runs.arrayrecord", rows)).open(Reading())
    data = Dataset.read(table, None, columns=Columns(target=("y",)))
    np.testing.assert_array_equal(data.y[:, 0], np.arange(1, 41) ** 2 / 8)


def test_images_are_decoded_and_resized_once(tmp_path, monkeypatch):
    monkeypatch.delattr("uqflax.data.sources.resize_square")
    rows = [{"image": [png(image)], "label": [i % 2]} for i, image in enumerate(IMAGES)]
    x, _ = load_images(write(tmp_path / "a.array_record", rows))
    np.testing.assert_array_equal(x, IMAGES, strict=True)
    rows.append({"image": [png(np.full((9, 7), 5, np.uint8))], "label": [0]})
    x, _ = load_images(write(tmp_path / "a.array_record", rows), image_size=4)
    np.testing.assert_array_equal(x, [*IMAGES, np.full((4, 4, 3), 5)])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.array_record": [*ROWS, {"ids": IDS[0]}]}, "Only some records have .*label"),
        ({"a.array_record": [*ROWS, {"ids": [1, 2], "label": [0]}]}, "'ids' vary in shape"),
        ({"a.array_record": [*ROWS, {"ids": IDS[0], "label": [0.5]}]}, "both float32 and int64"),
        ({"a.array_record": [b'{"label": 1}']}, "not serialised tf.train.Examples"),
        ({"a.array_record": [{"image": [png(IMAGES[0])[:50]]}]}, "image in 'image' is damaged"),
        ({"a.array_record": [{"image": [png(np.ones((2, 2), np.uint16))]}]}, "16-bit"),
        ({"a.array_record": []}, "no records"),
        ({"a.array_record-00000-of-00002": ROWS}, "1 of the 2 files"),
        ({"test.array_record": ROWS, "val.array_record": ROWS}, "no split 'train'"),
        ({"train.array_record": ROWS, "more.array_record": ROWS}, "not named for a split"),
    ],
)
def test_bad_records_are_refused(tmp_path, files, message):
    for name, rows in files.items():
        write(tmp_path / name, rows)
    with pytest.raises(InputError, match=message):
        uq.load_arrays(tmp_path, target="label")


def test_a_damaged_shard_is_not_skipped(tmp_path):
    write(tmp_path / "a.array_record", ROWS)
    (tmp_path / "b.array_record").write_bytes((tmp_path / "a.array_record").read_bytes()[:999])
    with pytest.raises(InputError, match=r"b\.array_record is cut short"):
        uq.load_arrays(str(tmp_path), target="label")


def test_a_damaged_record_is_not_skipped(tmp_path):
    content = bytearray(Path(write(file := tmp_path / "a.array_record", ROWS)).read_bytes())
    content[5000:5200] = bytes(200)
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.array_record is cut short, damaged"):
        uq.load_arrays(file, target="label")

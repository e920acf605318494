"""Data at gs://. A file system in memory stands in for the bucket.

To use an emulator on this machine instead, set STORAGE_EMULATOR_HOST, and give it a "bucket".
"""

import os
import uuid

import numpy as np
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem

from tests.data.test_tfds import IMAGES, pngs, prepare
from tests.small import table
from uqflax.data.sources import load_images
from uqflax.errors import InputError
from uqflax.tables.reader import read_table


class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("gs://"))


def stand_in(monkeypatch):
    backend = epath.backend.fsspec_backend
    real = backend._get_filesystem
    monkeypatch.setattr(backend, "_get_filesystem", lambda n: Bucket() if n == "gcs" else real(n))


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if "STORAGE_EMULATOR_HOST" not in os.environ:
        stand_in(monkeypatch)
    return f"gs://bucket/{uuid.uuid4().hex}"


def upload(directory, bucket):
    for file in filter(lambda path: path.is_file(), directory.rglob("*")):
        epath.Path(bucket, file.relative_to(directory)).write_bytes(file.read_bytes())


def test_each_kind_of_file_is_read_from_a_bucket(tmp_path, bucket):
    local, frame = tmp_path / "local", table(20)
    (local / "parts" / "a=1").mkdir(parents=True)
    (local / "arrays").mkdir()
    frame.to_csv(local / "a.csv", index=False)
    frame.to_parquet(local / "parts" / "a=1" / "0.parquet")
    np.savez(local / "a.npz", x_test=IMAGES)
    np.save(local / "arrays" / "x.npy", IMAGES)
    upload(local, bucket)
    for name in ("a.csv", "parts", "parts/"):
        np.testing.assert_array_equal(read_table(f"{bucket}/{name}").numbers("mass")[0], frame.mass)
    for name in ("a.npz:test", "arrays"):
        np.testing.assert_array_equal(load_images(f"{bucket}/{name}")[0], IMAGES)
    with pytest.raises(InputError, match=f"There is no {bucket}/b.csv"):
        load_images(f"{bucket}/b.csv")


def test_a_copy_is_made_once_and_again_when_the_file_changes(tmp_path, bucket):
    for rows in (3, 3, 4):
        if not (file := epath.Path(bucket, "a.csv")).exists() or rows == 4:
            file.write_text(table(rows).to_csv(index=False))
        assert len(read_table(str(file))) == rows
    assert len([*(tmp_path / "cache").glob("uqflax/data/*")]) == 2


@pytest.mark.slow
def test_tfds_reads_its_directory_in_a_bucket(tmp_path, bucket):
    upload(prepare(tmp_path / "tfds", pngs(IMAGES)), bucket)
    np.testing.assert_array_equal(load_images("tfds:toy", data_dir=bucket)[0], IMAGES)

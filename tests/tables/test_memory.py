"""Data that stay on disk must mean what they do in memory."""

import errno
import mmap
import os
import shutil
import tempfile

import numpy as np
import pandas as pd
import psutil
import pytest

from tests.small import FLAGS, table
from uqflax.cli.main import main
from uqflax.data.dataset import Dataset
from uqflax.data.inputs import take_rows
from uqflax.data.splits import Splits
from uqflax.errors import InputError
from uqflax.tables import cache, memory
from uqflax.tables.reader import Reading, arrays_in, read_table
from uqflax.tables.roles import Columns


def make_all_large(monkeypatch):
    monkeypatch.setattr(memory, "NEVER_LARGE", 0)
    monkeypatch.setattr(memory, "LARGE_SHARE", 0)
    monkeypatch.setattr("uqflax.tables.parquet.READ_SHARE", 0)
    monkeypatch.setattr("uqflax.tables.table.PART_CELLS", 400)


def in_parts(frame, directory, size=17):
    directory.mkdir()
    for number, start in enumerate(range(0, len(frame), size)):  # 10 and 11 must follow 9.
        frame[start : start + size].to_parquet(directory / f"part-{number}.parquet")
    (directory / "_SUCCESS").touch()
    return directory


def messy(rows=200):
    """Its gaps and its rare category are all in the last file."""
    rng, last = np.random.default_rng(0), np.arange(rows) >= rows - 3
    return table(rows).assign(
        depth=np.where(last, np.nan, rng.normal(size=rows)).astype(np.float32),
        level=np.where(last, -999.9, rng.normal(size=rows)).astype(np.float32),
        count=pd.Series(rng.integers(5, size=rows), dtype="Int64").mask(last),
        colour=np.where(last, "green", rng.choice(["red", "blue", None], rows)),
        size=pd.Categorical(rng.choice(["s", "m", "l"], rows), ["s", "m", "l"], ordered=True),
        dose=rng.choice(np.float32([0.1, 0.3, 2]), rows),
        is_new=rng.random(rows) < 0.5,
        kind=rng.choice([b"a", b"b"], rows),
        when=pd.date_range("2020-01-01", periods=rows)[rng.permutation(rows)],
        day=pd.date_range("2020-01-01", periods=rows).date,
        source_id=rng.integers(1 << 62, size=rows),
    )


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("target", ["energy", "size", "is_new"])
def test_a_directory_of_parquet_files_means_what_one_file_does(
    tmp_path, monkeypatch, is_large, target
):
    def read(path):
        columns, reading = Columns(target=target, categorical="dose"), Reading(missing=-999.9)
        data = Dataset.read(path, columns=columns, reading=reading)
        return data, Splits().dependence(data)

    (frame := messy().set_index("source_id")).to_parquet(tmp_path / "one.parquet")
    one, found = read(tmp_path / "one.parquet")
    if is_large:
        make_all_large(monkeypatch)
    many, again = read(in_parts(frame, tmp_path / "many"))
    assert memory.is_mapped(many.x) == many.table.is_on_disk == is_large
    assert (many.schema, many.fingerprint) == (one.schema, one.fingerprint)
    np.testing.assert_equal(tuple(again), tuple(found))


@pytest.mark.parametrize("name", [None, "row"])
def test_an_index_is_a_column_if_it_has_a_name_however_it_was_stored(tmp_path, name):
    frame = table(10).rename_axis(name)
    for number, rows in enumerate(([0, 1, 2], [3, 4, 5], [6, 7, 9])):
        frame.iloc[rows].to_parquet(tmp_path / f"{number}.parquet", index=number == 2 or None)
        read = read_table(tmp_path)
        assert set(read.names) == {*frame.columns, name} - {None}
        assert not name or read.frame[name].tolist()[-3:] == rows


def test_folders_add_columns_and_types_are_widened(tmp_path):
    for year, values in {2020: [1, 2], 2021: [0.5], 2022: [None]}.items():
        (tmp_path / f"year={year}").mkdir()
        pd.DataFrame({"a": values}).to_parquet(tmp_path / f"year={year}" / "part.parquet")
    read = read_table(tmp_path)
    np.testing.assert_array_equal(read.numbers("a").values, [1, 2, 0.5, np.nan])
    np.testing.assert_array_equal(read.numbers("year").values, [2020, 2020, 2021, 2022])


def test_a_link_to_a_folder_repeats_no_rows_and_a_broken_link_is_named(tmp_path):
    in_parts(table(), tmp_path / "2024")
    (tmp_path / "latest").symlink_to("2024")
    assert len(read_table(tmp_path)) == len(table())
    (tmp_path / "gone.parquet").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"gone\.parquet is a link to a missing file"):
        read_table(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": [1], "b": [2]}, "Only one of 0.parquet and 1.parquet has 'b'"),
        ({"a": ["x"]}, "differ in a column's type.*Field a"),
        (None, "1.parquet is no whole Parquet file"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, other, message):
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "0.parquet")
    (tmp_path / "1.parquet").write_bytes(pd.DataFrame(other).to_parquet() if other else b"PAR1")
    with pytest.raises(InputError, match=message):
        read_table(tmp_path)


def test_a_bad_cell_on_disk_is_named_by_its_row_in_the_whole(tmp_path, monkeypatch):
    schema = Dataset.read(frame := table(), "energy").schema
    frame.loc[180, "mass"] = np.nan
    make_all_large(monkeypatch)
    with pytest.raises(InputError, match="'mass', row 181"):
        schema.read_inputs(in_parts(frame, tmp_path / "many"))


def test_a_large_archive_is_unpacked_to_disk(tmp_path, monkeypatch):
    make_all_large(monkeypatch)
    matrix = np.arange(12, dtype=np.float32).reshape(4, 3)
    arrays = {"rows": matrix, "columns": np.asfortranarray(matrix), "text": np.array(list("abcd"))}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    for name, array in arrays_in(tmp_path / "a.npz").items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
        assert memory.is_mapped(array)
    assert memory.is_mapped(read_table(tmp_path / "a.npz").frame["rows_1"].to_numpy())
    np.savez(tmp_path / "b.npz", a=np.array([{}]))
    with pytest.raises(InputError, match="Python objects"):
        read_table(tmp_path / "b.npz")


@pytest.mark.parametrize("rows", [[2, 0, 2], [0], [], [True, False, True], [False] * 3])
def test_many_rows_of_a_mapped_array_stay_on_disk(monkeypatch, rows):
    make_all_large(monkeypatch)
    values, rows = np.arange(6).reshape(3, 2), np.array(rows, None if rows else int)
    taken = take_rows(memory.concatenate([values], 1), rows)
    np.testing.assert_array_equal(taken, values[rows], strict=True)
    assert memory.is_mapped(taken) or not len(taken)


def test_rows_are_prefetched_by_the_pages_that_hold_them(monkeypatch):
    asked = []

    class Mapping(mmap.mmap):
        def madvise(self, _, start, length):
            asked.append((start, length))

    page = mmap.PAGESIZE
    array = np.frombuffer(Mapping(-1, 4 * page), np.uint8)[16:].reshape(-1, 16)[:, 4:]
    memory.prefetch(array, rows := np.array([page // 8, 0]))
    assert not asked
    monkeypatch.setattr(memory, "memory_limit", lambda: page)
    memory.prefetch(array, rows)
    assert asked == [(2 * page, 32), (0, 32)]


def test_a_full_disk_is_explained():
    with pytest.raises(InputError, match="Set TMPDIR"), memory.scratch_file():
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/docker/1", "memory/memory.limit_in_bytes")],
)
def test_the_limit_is_the_least_of_the_groups_above_the_process(
    tmp_path, monkeypatch, membership, file
):
    files = {"self": f"9:name=systemd:/\n{membership}\n", file: "5000\n", "memory.max": "max\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "self")
    assert memory.memory_limit() == 5000


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_DATA"), reason="needs Linux")
def test_the_limit_follows_ulimit(monkeypatch):
    limits = {psutil.RLIMIT_DATA: 7000, psutil.RLIMIT_AS: psutil.RLIM_INFINITY}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: (limits[kind], -1))
    assert memory.memory_limit() == 7000


def test_the_cache_evicts_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (source := tmp_path / "source").touch()

    def add(key):
        with cache.filling(entry := cache.entry_for([source], key)) as directory:
            (directory / "file").write_bytes(bytes(100))
        os.utime(entry, (key, key))
        return entry

    entries = [add(key) for key in (1, 2, 3)]
    cache.entry_for([source], 1)
    full = shutil.disk_usage(tempfile.gettempdir())._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert [entry.exists() for entry in (*entries, add(4))] == [True, False, True, True]


@pytest.mark.parametrize("output", ["p.parquet", pytest.param("p.csv", marks=pytest.mark.slow)])
def test_a_table_on_disk_fits_and_predicts_as_one_in_memory(tmp_path, monkeypatch, output):
    def predictions(data, workdir):
        common = f"--data={data}", f"--workdir={workdir}"
        assert main(["fit", *common, "--target=energy", *FLAGS]) == 0
        assert main(["predict", *common, f"--output={workdir}{output}"]) == 0
        read = pd.read_csv if output == "p.csv" else pd.read_parquet
        return read(f"{workdir}{output}").astype(float)

    table().to_parquet(tmp_path / "one.parquet")
    expected = predictions(tmp_path / "one.parquet", tmp_path / "one")
    make_all_large(monkeypatch)
    found = predictions(in_parts(table(), tmp_path / "parts"), tmp_path / "many")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5)

"""Hosts that divide a source. Threads stand in for them here; model/test_hosts.py has real ones."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests.tables.test_memory import make_all_large
from uqflax.data import preprocessing
from uqflax.data.dataset import Dataset
from uqflax.data.inputs import map_parts
from uqflax.data.sources import Source
from uqflax.model.config import Config
from uqflax.tables import shares
from uqflax.tables.reader import Reading
from uqflax.tables.shares import Share, SharedArray

HOSTS, ROWS = 3, 700


@pytest.fixture
def on_hosts(monkeypatch, tmp_path):
    """What each host gets from `work(host)`, or the `InputError` that it raises."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    make_all_large(monkeypatch)
    monkeypatch.setattr(shares, "LEAST_BYTES", 0)
    monkeypatch.setattr(shares, "PART_BYTES", 1 << 15)
    monkeypatch.setattr(shares, "PIECE_BYTES", 1 << 14)
    here, barrier, sent = threading.local(), threading.Barrier(HOSTS, timeout=15), [None] * HOSTS

    def swap(pieces):
        sent[here.place[0]] = pieces
        barrier.wait()
        received = np.stack([of_host[here.place[0]] for of_host in sent])
        barrier.wait()
        return received

    def run(work):
        def host(number):
            here.place = number, HOSTS
            try:
                return work(number)
            except uq.InputError as error:
                return error
            except threading.BrokenBarrierError:
                return "waited in vain"
            except BaseException:
                barrier.abort()
                raise

        with ThreadPoolExecutor(HOSTS) as pool:
            return list(pool.map(host, range(HOSTS)))

    for name in ("outliers", "input_hashes", "row_hashes"):  # Python 3.11 has one lock for all.
        monkeypatch.setattr(vars(Dataset)[name], "lock", contextlib.nullcontext(), raising=False)
    monkeypatch.setattr(shares, "_swap", swap)
    monkeypatch.setattr(shares, "_place", lambda: getattr(here, "place", (0, 1)))
    return run


def rows(shape=(6,)):
    """With rows that nearly repeat, a stray value, a far one that repeats, and a constant."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS // 2, *shape)).repeat(2, axis=0)
    x += rng.normal(0, 1e-3, x.shape)
    y = x.reshape(ROWS, -1)[:, 0] + rng.normal(0, 0.1, ROWS)
    x[..., 3], x[..., 2] = 7, rng.integers(0, 5, x.shape[:-1])
    x[600, ..., 1], x[::40, ..., 2] = -9999, 999
    return x.astype(np.float32), y


def write(kind, directory, x, y, host=None):
    """A host's copy of a mapped file holds NaN in the rows that it should never read."""
    directory.mkdir()
    if kind == "parquet":
        frame = pd.DataFrame(x).add_prefix("c").assign(id=range(ROWS), y=y)
        frame = frame.assign(
            kind=np.resize(["a", "b", None], ROWS), gaps=np.where(y > 1, np.nan, y)
        )
        for year, (part, size) in enumerate(
            [(frame[:400], 400), (frame[:0], 1), (frame[400:], 50)]
        ):
            (directory / f"year={year}").mkdir()
            part.to_parquet(directory / f"year={year}" / "0.parquet", row_group_size=size)
    elif kind == "npz":
        np.savez(directory / "a.npz", x=x, y=y)
        return directory / "a.npz"
    else:
        own = np.zeros(ROWS, bool)
        own[slice(None) if host is None else Share(host, HOSTS).rows(ROWS)] = True
        np.save(directory / "x.npy", np.where(own, x.T, np.nan).T.copy())
        np.save(directory / "y.npy", y)
    return directory


def prepared(path):
    """All that a fit finds out before it trains."""
    config = Config()
    x, y = Source(data=str(path)).open(Reading())
    data = config.read(x, y, columns=uq.Columns(target=("y",)))
    split = config.split(data)
    scaler = preprocessing.fit_x_scaler(data, split.train)
    notes = *split.dependence.notes, *preprocessing.input_outlier_notes(data)
    exact = data.fingerprint, data.schema, [part.tolist() for part in split], notes
    return exact, np.vstack(scaler[:3]), data.x


@pytest.mark.parametrize(
    ("kind", "shape"), [("npy", (6,)), ("npy", (2, 6)), ("npz", (2, 6)), ("parquet", (6,))]
)
def test_hosts_that_hold_a_share_each_find_what_one_does(on_hosts, tmp_path, kind, shape):
    exact, scaler, x = prepared(write(kind, tmp_path / "all", *rows(shape)))
    assert any("outlier" in note for note in exact[-1])
    paths = [write(kind, tmp_path / str(host), *rows(shape), host) for host in range(HOSTS)]
    found = on_hosts(lambda host: prepared(paths[host]))
    for each in found:
        assert each[0] == exact
        np.testing.assert_allclose(each[1], scaler, rtol=1e-12, atol=1e-14)
        assert len(each[2].local) < 0.4 * ROWS
    np.testing.assert_array_equal(np.concatenate([each[2].local for each in found]), x)


@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_a_bad_row_on_one_host_stops_all_with_the_message_of_one(on_hosts, tmp_path, kind):
    x, y = rows()
    x[650, 4] = np.inf
    path = write(kind, tmp_path / "data", x, y)
    with pytest.raises(uq.InputError) as alone:
        prepared(path)
    assert list(map(repr, on_hosts(lambda _: prepared(path)))) == [repr(alone.value)] * HOSTS


@pytest.mark.parametrize("lengths", [(200, 200, 200), (200, 200, 300)])
def test_hosts_with_data_of_their_own_are_refused(on_hosts, tmp_path, lengths):
    x, y = rows()
    for host, own in enumerate(np.split(np.arange(ROWS), np.cumsum(lengths))[:HOSTS]):
        (tmp_path / str(host)).mkdir()
        np.save(tmp_path / f"{host}/x.npy", x[own])
        np.save(tmp_path / f"{host}/y.npy", y[own])
    errors = on_hosts(lambda host: prepared(tmp_path / str(host)))
    assert all("have different data" in str(error) for error in errors)


def test_mapped_token_ids_and_their_mask_are_divided(on_hosts, tmp_path):
    ids = np.random.default_rng(0).integers(0, 50, (ROWS // 2, 9)).repeat(2, axis=0)
    np.save(tmp_path / "ids.npy", ids)
    np.save(tmp_path / "mask.npy", ids > 5)
    x = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in ("ids", "mask")}

    def work(_=None):
        data = Dataset.read(x, ids % 3, own_network=True, output_shape=lambda _, n: (9, n))
        return data.fingerprint, data.schema, Config().split(data).train.tolist(), data.x["mask"]

    for found in on_hosts(work):
        assert found[:3] == work()[:3] and len(found[3].local) < 0.4 * ROWS


def test_hosts_agree_though_only_the_one_with_least_memory_has_mapped_an_array(on_hosts, tmp_path):
    x, y = rows((2, 6))
    np.save(tmp_path / "x.npy", x)

    def work(host):
        return Dataset.read(np.load(tmp_path / "x.npy", mmap_mode=None if host else "r"), y)

    assert on_hosts(lambda host: work(host).fingerprint) == [work(0).fingerprint] * HOSTS


def test_a_shared_array_is_indexed_as_a_whole_one_even_if_a_host_has_no_rows(on_hosts):
    whole, edges = np.arange(3000 * 6).reshape(3000, 2, 3), np.array([0, 900, 900, 3000])
    chosen = np.random.default_rng(0).integers(3000, size=(4, 500))
    keys = [5, -1, slice(None, None, 7), slice(0), chosen, whole[:, 0, 0] % 4 == 0]
    keys += [(..., 1), (slice(None), 0, None), (chosen, slice(1))]

    def work(host):
        array = SharedArray(whole[edges[host] : edges[host + 1]], edges)
        for key in [*keys, chosen[:host]]:
            np.testing.assert_array_equal(np.asarray(array[key]), whole[key], strict=True)
        doubled = shares.map_shares(lambda x: x["a"] + x["b"], {"a": array, "b": whole})
        np.testing.assert_array_equal(np.asarray(doubled), 2 * whole)

    assert on_hosts(work) == [None] * HOSTS


def test_each_part_is_predicted_by_one_host_and_all_come_in_order(on_hosts, monkeypatch):
    monkeypatch.setattr("uqflax.data.inputs.PART_ROWS", 10)
    whole = np.arange(190).reshape(95, 2)

    def work(host):
        array = Share(host, HOSTS).joined(whole[Share(host, HOSTS).rows(95)])
        return list(map_parts(lambda part: (host, part), array))

    for parts in on_hosts(work):
        assert [host for host, _ in parts] == [0, 1, 2] * 3 + [0]
        np.testing.assert_array_equal(np.concatenate([part for _, part in parts]), whole)


def test_shares_of_files_hold_each_item_once():
    rng = np.random.default_rng(0)
    for hosts in range(1, 30):
        sizes, counts = rng.integers(0, 50, (2, rng.integers(1, 9))).tolist()
        picks = [Share(host, hosts).files(sizes) for host in range(hosts)]
        found = [(i, item) for own in picks for i, pick in own for item in pick(counts[i])]
        assert found == [(i, item) for i, count in enumerate(counts) for item in range(count)]

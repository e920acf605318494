"""Large data on several hosts. Each host reads a share of the rows, and sends them when asked.

A pass over the data is `over_shares` or `map_shares`, which take plain arrays too. Nothing here
imports JAX unless hosts have joined, since the diagnostics must not.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from uqflax.errors import InputError
from uqflax.tables.memory import concatenate, is_large, is_mapped, prefetch

LEAST_BYTES = 1 << 28  # Each host reads all of a smaller source.
PART_BYTES = 1 << 25  # of rows that a host asks for at once, among up to eight hosts
PIECE_BYTES = 1 << 22  # that a host sends to all the others at once

T = TypeVar("T")
_is_together = contextvars.ContextVar("is_together", default=False)


class SharedArray:
    """A (rows, ...) array of which each host holds some adjacent rows.

    Indexing its rows gives a NumPy array. All hosts must do that together, each with any rows.
    """

    def __init__(self, local: np.ndarray, edges: np.ndarray):
        self.local = local  # this host's rows
        self.edges = edges  # (hosts + 1,) the row where each host's begin, and then their count

    shape = property(lambda self: (len(self), *self.local.shape[1:]))
    ndim = property(lambda self: self.local.ndim)
    dtype = property(lambda self: self.local.dtype)
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.local.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):
            if key[0] is ... or (isinstance(key[0], slice) and key[0] == slice(None)):
                return SharedArray(self.local[key], self.edges)
            return self[:, *key[1:]][key[0]]
        rows = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"There are only {len(self)} rows.")
        flat, row_bytes = rows.ravel() % len(self), self.nbytes // len(self)
        # All hosts may ask the same one.
        step = max(1, 8 * PART_BYTES // max(_place()[1], 8) // max(row_bytes, 1))
        starts = range(0, max(1, *all_gather(len(flat))), step)
        found = concatenate(
            (self._fetch(flat[i : i + step]) for i in starts), len(flat) * row_bytes
        )
        return found.reshape(*rows.shape, *self.shape[1:])

    def _fetch(self, rows: np.ndarray) -> np.ndarray:
        rows, places = np.unique(rows, return_inverse=True)
        asked = all_to_all(np.split(rows, rows.searchsorted(self.edges[1:-1])))
        wanted = np.unique(np.concatenate(asked))
        prefetch(self.local, own := wanted - self.edges[_place()[0]])
        held = self.local[own]
        return np.concatenate(all_to_all([held[wanted.searchsorted(a)] for a in asked]))[places]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Within this, all hosts read the same data, and so may divide it. Elsewhere none waits."""
    token = _is_together.set(True)
    try:
        yield
    finally:
        _is_together.reset(token)


@dataclasses.dataclass(frozen=True)
class Share:
    """This host's part in reading one source. By default it reads all, and meets no other host."""

    host: int = 0
    hosts: int = 1

    @staticmethod
    def of(size: float) -> "Share":
        """For a source of so many bytes."""
        share = Share(*_place()) if _is_together.get() and size > LEAST_BYTES else ALL
        require_same(share.each(lambda: size))
        return share

    def rows(self, count: int) -> slice:
        return slice(count * self.host // self.hosts, count * (self.host + 1) // self.hosts)

    def files(self, sizes: Sequence[int]) -> Iterator[tuple[int, Callable[[int], range]]]:
        """The index of each file that it needs, and what picks its own of that file's items."""
        sizes = [max(size, 1) for size in sizes]
        start, stop = (Fraction(sum(sizes) * h, self.hosts) for h in (self.host, self.host + 1))
        for index, size in enumerate(sizes):
            if start < size and stop > 0:
                yield index, functools.partial(_between, start / size, stop / size)
            start, stop = start - size, stop - size

    def each(self, work: Callable[[], T]) -> list[T]:
        """Each host's result. If any fails, all raise the error of the first that did."""
        if self.hosts == 1:
            return [work()]
        try:
            result, error = work(), None
        except Exception as caught:
            result, error = None, caught
        results, errors = zip(*all_gather((result, error)), strict=True)
        for host, theirs in enumerate(errors):
            if theirs:
                raise error if error and host == self.host else theirs
        return list(results)

    def map(self, function: Callable[[Any], T], items: Sequence) -> list[T]:
        """All results on every host, though each takes only some of the items."""
        own = items[self.rows(len(items))]
        return [result for part in self.each(lambda: list(map(function, own))) for result in part]

    def keep(self, work: Callable[[], T]) -> T:
        """As `each`, but the result stays on its host."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def joined(self, local: np.ndarray) -> Any:
        """The array of all hosts' rows. Each holds the whole of a small one, or of one column."""
        if self.hosts == 1:
            return local
        array = SharedArray(local, np.cumsum([0, *all_gather(len(local))]))
        return array if array.ndim > 1 and is_large_for_any(array) else array[:]


ALL = Share()


def shared(array: Any) -> Any:
    """A large mapped array, which all hosts have, as one of which each reads only its share."""
    share = Share.of(array.nbytes) if isinstance(array, np.ndarray) and array.ndim > 1 else ALL
    # A host with more memory may hold what another has had to map.
    if share.hosts == 1 or not any(all_gather(is_mapped(array) and is_large(array.nbytes))):
        return array
    return share.joined(array[share.rows(len(array))])


def require_same(of_hosts: list) -> None:
    if len(set(of_hosts)) > 1:
        raise InputError("The hosts have different data. Give each all of it, and they divide it.")


def is_shared(x: Any) -> bool:
    """Whether this array, or any in these dicts, is shared."""
    return any(map(is_shared, x.values())) if isinstance(x, dict) else isinstance(x, SharedArray)


def is_on_disk(array: Any) -> bool:
    return is_shared(array) or is_mapped(array)


def is_large_for_any(array: Any, size: float | None = None) -> bool:
    """`is_large` for the array or for `size` bytes, with one answer on all hosts that share it."""
    answer = is_large(array.nbytes if size is None else size)
    return any(all_gather(answer)) if is_shared(array) else answer


def over_shares(function: Callable[[Any, slice], T], x: Any) -> list[T]:
    """`function(share, its rows)` for each share, in order, of an array or of dicts of them."""
    if not (found := _own_share(x)):
        return [function(x, slice(0, sys.maxsize))]
    local, span, _ = found
    results = Share(*_place()).each(lambda: [function(local, span)] if span else [])
    return [result for of_host in results for result in of_host]


def map_shares(function: Callable[[Any], np.ndarray], x: Any) -> Any:
    """`function(x)`, for one that treats each row alone. The result is shared as `x` is."""
    if not (found := _own_share(x)):
        return function(x)
    local, span, edges = found
    result = Share(*_place()).keep(lambda: function(local) if span else None)
    like = next(a for a in all_gather(None if result is None else result[:0]) if a is not None)
    return SharedArray(like if result is None else result, edges)


def all_gather(value: T) -> list[T]:
    return all_to_all([value] * _place()[1])


def all_to_all(values: Sequence[T]) -> list[T]:
    """Send each host its value, and get one from each."""
    messages = [np.frombuffer(pickle.dumps(value), np.uint8) for value in values]
    longest = max(map(len, messages))
    told = _swap(np.array([[len(message), longest] for message in messages]).view(np.uint8))
    lengths, longests = told.view(int).T
    # A few sizes of piece serve all messages, since each size is a program to compile.
    size = min(8 ** math.ceil(math.log(longests.max(), 8)), PIECE_BYTES // len(values))
    received = [bytearray() for _ in values]
    for start in range(0, longests.max(), size):
        pieces = np.zeros((len(values), size), np.uint8)
        for piece, message in zip(pieces, messages, strict=True):
            part = message[start : start + size]
            piece[: len(part)] = part
        for whole, piece, length in zip(received, _swap(pieces), lengths, strict=True):
            whole.extend(piece[: length - len(whole)].data)
    return list(map(pickle.loads, received))


def _between(low: Fraction, high: Fraction, count: int) -> range:
    return range(max(int(low * count), 0), min(int(high * count), count))


def _place() -> tuple[int, int]:
    """This host's number, and the count of hosts."""
    jax = sys.modules.get("jax")
    has_joined = jax and jax.distributed.is_initialized()
    return (jax.process_index(), jax.process_count()) if jax and has_joined else (0, 1)


def _own_share(x: Any) -> tuple[Any, slice | None, np.ndarray] | None:
    """This host's share, its rows if it has any, and the edges. None if no array is shared."""
    if not is_shared(x):
        return None
    import jax

    edges = next(filter(is_shared, jax.tree.leaves(x))).edges
    start, stop = edges[_place()[0] :][:2].tolist()

    def own(array: Any) -> np.ndarray:
        is_alike = is_shared(array) and np.array_equal(array.edges, edges)
        return array.local if is_alike else array[start:stop]

    return jax.tree.map(own, x), slice(start, stop) if stop > start else None, edges


def _swap(pieces: np.ndarray) -> np.ndarray:
    """(hosts, bytes) for each host -> (hosts, bytes) from each, by way of all the devices."""
    import jax

    sharding, swap = _swapper()
    (hosts, size), devices = pieces.shape, jax.local_device_count()
    pieces = np.pad(pieces, [(0, 0), (0, -size % devices)])
    whole = hosts * hosts, pieces.shape[1]
    swapped = swap(jax.make_array_from_process_local_data(sharding, pieces, whole))
    shards = sorted(swapped.addressable_shards, key=lambda shard: shard.index[1].start or 0)
    return np.hstack([shard.data for shard in shards])[:, :size].copy()


@functools.cache
def _swapper() -> tuple[Any, Callable]:
    import jax

    devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
    mesh = jax.sharding.Mesh(devices.reshape(jax.process_count(), -1), ("host", "device"))
    spec = jax.sharding.PartitionSpec("host", "device")
    swap = functools.partial(
        jax.lax.all_to_all, axis_name="host", split_axis=0, concat_axis=0, tiled=True
    )
    mapped = jax.shard_map(swap, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.sharding.NamedSharding(mesh, spec), jax.jit(mapped)

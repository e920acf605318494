"""The memory and cores that this process may use, and arrays that are too large and stay on disk.

Such an array is a mapped file, so all code reads it as it reads any other. The file is a temporary
one with no name: it is private, and the system removes it however the process ends.
"""

import contextlib
import errno
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from uqflax.errors import InputError

LARGE_SHARE = 1 / 8  # of the memory. Reading and checking data makes several copies of them.
NEVER_LARGE = 1 << 24  # bytes
CGROUPS, MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limit() -> int:
    """In bytes: the machine's, or less under `ulimit`, or the cgroup of a container or a job."""
    return min([psutil.virtual_memory().total, *_ulimits(), *_cgroup_limits()])


def available_cores() -> int:
    # Affinity respects a cluster job's share of its node, but only Linux has it.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def reserve_no_memory() -> None:
    """Arrow's own allocator reserves 1 GB, which `ulimit` counts. Call this before importing it."""
    if _ulimits():
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def is_large(size: float) -> bool:
    """Whether data of so many bytes should stay on disk."""
    return size > NEVER_LARGE and size > LARGE_SHARE * memory_limit()


def is_mapped(array: Any) -> bool:
    """Whether this is a mapped file, or a view of one."""
    return _mapping_of(array) is not None


def prefetch(array: np.ndarray, rows: np.ndarray) -> None:
    """Have the system start to read these rows, if the array is too large to stay in its cache.

    It then reads them side by side. Unasked, it reads one at a time, each with all its neighbours.
    """
    mapping = _mapping_of(array)
    if not hasattr(mapping, "madvise") or array.nbytes < memory_limit() / 2:
        return
    if array[0].flags.c_contiguous:
        first = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        pages, offsets = np.divmod(first + array.strides[0] * rows.astype(int), mmap.PAGESIZE)
        starts, lengths = pages * mmap.PAGESIZE, offsets + array[0].nbytes
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            mapping.madvise(mmap.MADV_WILLNEED, start, length)


def concatenate(chunks: Iterable[np.ndarray], size: float) -> np.ndarray:
    """`np.concatenate` for a result of about `size` bytes. A large one is read-only, on disk."""
    if not is_large(size):
        return np.concatenate(list(chunks))
    first = next(chunks := iter(chunks))
    with scratch_file() as file:
        for chunk in itertools.chain([first], chunks):
            file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
        return np.frombuffer(mapped(file), first.dtype).reshape(-1, *first.shape[1:])


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"Data that are too large for memory have filled {tempfile.gettempdir()}. "
            "Set TMPDIR to a directory on a larger disk."
        ) from None


def mapped(file: IO[bytes]) -> Any:
    """All that was written to the file, as read-only bytes that outlive it."""
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _mapping_of(array: Any) -> Any:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, mmap.mmap) else None


def _ulimits() -> list[int]:
    kinds = [getattr(psutil, n) for n in ("RLIMIT_DATA", "RLIMIT_AS") if hasattr(psutil, n)]
    limits = [psutil.Process().rlimit(kind)[0] for kind in kinds]
    return [limit for limit in limits if limit != psutil.RLIM_INFINITY]


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's group and of the groups above it, in version 1 or 2."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents) if name else ():
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or no limit.
                yield int((CGROUPS / controller / folder / str(name)).read_text())

"""Orbax checkpoints of the loop, on a timer and when the process is told to stop."""

import contextlib
import functools
import math
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uqflax.engine.hosts import max_over_hosts
from uqflax.engine.mesh import Layout, put_as
from uqflax.engine.partition import MODEL_AXIS, shardings
from uqflax.engine.placement import Placement
from uqflax.errors import InputError, Stopped

SAVE = 1  # below any signal's number, so that a stop wins among hosts
QUICK_START = 10.0  # seconds; stages that end this early are quicker to repeat than to keep
# Orbax numbers its operations with one global, so a load in another thread can wreck a save.
ORBAX_LOCK = threading.Lock()


class Checkpoints:
    """The latest checkpoint of each stage of a fit. All hosts call each method together.

    `begin` is called once the first block runs, before anything is logged or saved. Unless
    `is_resumed`, what the directory holds until then is another run's.
    """

    def __init__(
        self, directory: epath.Path, every: float, is_resumed: bool, begin: Callable[[], None]
    ):
        self.directory, self.every = directory, every
        self.is_resumed, self.begin = is_resumed, begin
        self._start = self._last_save = time.monotonic()
        self._signal = self._agreed_signal = 0  # that this host has had, and that any has had
        self._open: dict[str, Any] = {}

    def is_due(self, stage_ends: bool = False) -> bool:
        """Whether any host's timer has run out, or any host has had a signal."""
        self.begin()
        now = time.monotonic()
        is_time = now - self._last_save >= self.every
        is_time |= stage_ends and now - self._start >= QUICK_START
        request = max_over_hosts(self._signal or SAVE * is_time)
        self._agreed_signal = request if request > SAVE else 0
        return request > 0

    def save(self, stage: str, number: int, states: list, history: Any) -> None:
        """Write the states by wave and the (replicas, blocks, ...) history, in the background.

        If `is_due` met a signal, wait for the write and raise `Stopped`.
        """
        # Stacking copies the states, so the next block may overwrite them during the write.
        arrays = _numbered("state", _stack(states)) | _numbered("history", history)
        with self._writing():
            checkpointer = self._checkpointer(stage)
            checkpointer.wait()
            if checkpointer.latest is None or checkpointer.latest.step < number:
                with ORBAX_LOCK:
                    checkpointer.save_async(number, arrays, force=True)
        self._last_save = time.monotonic()
        if self._agreed_signal:
            self.close()
            raise Stopped(self._agreed_signal)

    def holds(self, stage: str) -> bool:
        """Whether there is a checkpoint to resume this stage from."""
        with self._reading(stage):
            is_begun = self.is_resumed and (self.directory / stage).exists()
            return is_begun and self._checkpointer(stage).latest is not None

    def restore(
        self, stage: str, layout: Layout, state: Any, record: Any, placement: Placement
    ) -> tuple[list, list]:
        """The states by wave and the history by block, given the shapes of one wave's.

        Those of the state have shardings, and the history goes to its `placement`. In any layout,
        a host reads only its share of the large arrays.
        """
        count = layout.replicas

        def by_wave(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(layout.mesh, PartitionSpec(None, *spec.sharding.spec))
            return jax.ShapeDtypeStruct((layout.waves, *spec.shape), spec.dtype, sharding=sharding)

        placed = _numbered("state", jax.tree.map(by_wave, state))
        saved = self._load(stage, {"state": state, "history": record}, placed, layout, placement)
        blocks = saved["history-0"].shape[1]

        def take(name: str, spec: jax.ShapeDtypeStruct, *leading: int) -> Any:
            array = saved.pop(name, None) if spec.size else np.empty((*leading, *spec.shape[1:]))
            if array is None or array.shape[2:] != spec.shape[1:]:
                raise self._unusable(stage)
            return array if isinstance(array, jax.Array) else array.astype(spec.dtype, copy=False)

        def on_devices(i: int, spec: jax.ShapeDtypeStruct) -> jax.Array:
            array, wanted = take(f"state-{i}", spec, 1, count), by_wave(spec)
            if array.shape != wanted.shape:
                array = array[np.divmod(layout.padded(), array.shape[1])]
            return put_as(array, wanted.sharding)

        stacked = _map_numbered(on_devices, state)
        history = _map_numbered(lambda i, spec: take(f"history-{i}", spec, count, blocks), record)
        states = _unstack(stacked, tuple(a.sharding for a in jax.tree.leaves(state)), layout.waves)
        by_block = (jax.tree.map(lambda a, b=b: a[:, b], history) for b in range(blocks))
        return states, list(map(placement.put, by_block))

    def close(self) -> None:
        """Wait for all writes, and raise if one has failed."""
        with self._writing():
            while self._open:
                self._open.popitem()[1].close()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Put SIGTERM and Ctrl-C off until the next checkpoint. A second Ctrl-C acts at once."""

        def remember(number: int, _: Any) -> None:
            self._signal = number
            if number == signal.SIGINT:  # SIGTERM often comes twice: to the group, and passed on.
                signal.signal(number, before[number])

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        before: dict[int, Any] = {n: signal.signal(n, remember) or signal.SIG_DFL for n in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if late := max_over_hosts(self._signal):  # It came after the last look.
            self.close()
            raise Stopped(late)

    def _load(
        self,
        stage: str,
        wanted: dict[str, Any],
        placed: dict[str, jax.ShapeDtypeStruct],
        layout: Layout,
        placement: Placement,
    ) -> dict[str, Any]:
        """The latest arrays of the `wanted` trees, as `placed` if they have its shapes.

        Another layout's states are split over all its devices, or else go to the host.
        """
        devices = Mesh(layout.mesh.devices.ravel(), (MODEL_AXIS,))
        with self._reading(stage), ORBAX_LOCK:
            checkpointer = self._checkpointer(stage)
            shapes = dict(checkpointer.metadata().metadata)
        recut = {
            name: specs
            for name, tree in wanted.items()
            if len(specs := _numbered(name, tree)) != sum(key.startswith(name) for key in shapes)
        }

        def target(key: str, saved: Any) -> jax.ShapeDtypeStruct | np.ndarray:
            spec = jax.ShapeDtypeStruct(tuple(saved.shape), saved.dtype)
            if key.partition("-")[0] in recut or not (key in placed or placement.mesh):
                return np.empty(spec.shape, spec.dtype)
            if key not in placed:
                sharding = placement.shardings(spec, stacked=2)
            elif placed[key].shape == spec.shape:
                return placed[key]
            else:
                sharding = shardings(spec, devices, PartitionSpec(None, None), {})
            if sharding.is_fully_replicated:
                return np.empty(spec.shape, spec.dtype)
            return spec.update(sharding=sharding)

        with self._reading(stage), ORBAX_LOCK:
            arrays = checkpointer.load(None, {key: target(key, a) for key, a in shapes.items()})
            for name, specs in recut.items():
                keys = sorted((key for key in arrays if key.startswith(name)), key=_number)
                arrays |= _cut([arrays.pop(key) for key in keys], specs)
        return arrays

    def _unusable(self, stage: str) -> InputError:
        return InputError(
            f"The checkpoint {self.directory / stage} is damaged, or was made by other code. "
            "If that is still so on a second try, delete it to train that part again."
        )

    def _checkpointer(self, stage: str) -> Any:
        from orbax.checkpoint import v1 as ocp

        if stage not in self._open:
            latest = ocp.training.preservation_policies.LatestN(1)
            self._open[stage] = ocp.training.Checkpointer(
                self.directory / stage, preservation_policy=latest, cleanup_tmp_directories=True
            )
        return self._open[stage]

    @contextlib.contextmanager
    def _reading(self, stage: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
            raise self._unusable(stage) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = cause_of(error)
            raise OSError(f"Cannot write a checkpoint in {self.directory}: {cause}") from error


def cause_of(error: Exception) -> str:
    """Of a failed write. TensorStore gives it after the paths, and before a payload in brackets."""
    return re.split(r" \[(?!Errno)", " ".join(str(error).split()))[0][-200:]


def _numbered(name: str, tree: Any) -> dict[str, Any]:
    """Its arrays by their keys in a checkpoint. Orbax cannot store those of size 0."""
    return {f"{name}-{i}": leaf for i, leaf in enumerate(jax.tree.leaves(tree)) if leaf.size}


def _number(key: str) -> int:
    return int(key.partition("-")[2])


def _cut(saved: list[np.ndarray], specs: dict[str, Any]) -> dict[str, np.ndarray]:
    """The same values in other arrays, since weights that one layout splits are flat in another.

    The saved arrays have two leading axes, and the specs one.
    """
    arrays, leading = {}, saved[0].shape[:2]
    for dtype in {array.dtype for array in [*saved, *specs.values()]}:
        values = np.concat([a.reshape(*leading, -1) for a in saved if a.dtype == dtype], axis=2)
        shapes = {key: spec.shape[1:] for key, spec in specs.items() if spec.dtype == dtype}
        parts = np.split(values, np.cumsum([*map(math.prod, shapes.values())])[:-1], axis=2)
        for (key, shape), part in zip(shapes.items(), parts, strict=True):
            arrays[key] = part.reshape(*leading, *shape)
    return arrays


def _map_numbered(function: Callable, tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [function(i, leaf) for i, leaf in enumerate(leaves)])


@jax.jit
def _stack(waves: list) -> Any:
    return jax.tree.map(lambda *by_wave: jnp.stack(by_wave), *waves)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _unstack(stacked: Any, by_leaf: tuple[NamedSharding, ...], count: int) -> list:
    wanted = jax.tree.unflatten(jax.tree.structure(stacked), by_leaf)
    waves = [jax.tree.map(lambda array, w=w: array[w], stacked) for w in range(count)]
    return jax.lax.with_sharding_constraint(waves, [wanted] * count)

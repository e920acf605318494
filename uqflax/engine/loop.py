"""The one loop that advances replicas, a block of steps at a time."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from uqflax.engine import snapshots
from uqflax.engine.checkpoints import Checkpoints
from uqflax.engine.compiled import Program, compiled
from uqflax.engine.devices import AXIS, put, share
from uqflax.engine.layout import Cost, Layout, plan
from uqflax.engine.listeners import Block
from uqflax.engine.runtime import Runtime
from uqflax.engine.streaming import StreamedData


class Run(NamedTuple):
    """Host arrays with a leading axis of replicas."""

    results: Any
    records: Any  # (replicas, blocks, ...); meaningless where `ran` is False
    ran: np.ndarray  # (replicas, blocks) whether the replica was active when the block began


def blocks_of(steps: int, size: int) -> list[int]:
    """Block lengths that add up to `steps`."""
    return [min(size, steps - start) for start in range(0, steps, size)]


def run(
    program: Program,
    data: Any,
    replicas: Any,
    blocks: Sequence[int],
    cost: Cost | None = None,
    runtime: Runtime | None = None,
    names: Sequence[str] = (),
    has_frozen: bool = False,
) -> Run:
    """Run a program on every replica, on all devices.

    `data` is a pytree that all replicas share, or `StreamedData`; `replicas` is a pytree of
    (replicas, ...) host arrays, with `names` for the logs; `blocks` gives each block's steps.
    `has_frozen` sets the checkpoints apart from those of format 1, which trained frozen weights.
    """
    runtime, count = runtime or Runtime(), len(jax.tree.leaves(replicas)[0])
    stream, data = (data, data.resident) if isinstance(data, StreamedData) else (None, data)
    data_bytes = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(data))
    layouts = plan(count, cost or Cost(), data_bytes, runtime.hardware)
    data, labels = share(data, layouts[0].mesh), np.array(names or range(count), str)
    runs, first = [], 0
    for layout in layouts:
        part = slice(first, first := first + layout.replicas)
        own = jax.tree.map(lambda array, part=part: array[part], replicas)
        name = f"run-{runtime.runs}-replicas-{part.start}-{part.stop}{'-frozen' * has_frozen}"
        stage = _Stage(program, layout, data, stream, own, blocks, runtime, name, labels[part])
        checkpoints = runtime.checkpoints
        with checkpoints.catching_signals() if checkpoints else contextlib.nullcontext():
            runs.append(stage.finish())
        del stage  # The next one needs its memory.
        runtime.stages, runtime.steps = runtime.stages + 1, runtime.steps + sum(blocks)
    runtime.runs += 1
    return runs[0] if len(runs) == 1 else _joined(runs)


class _Stage:
    """Replicas that are on the devices together. The host stays one block behind the devices, so
    that they never wait for it."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        data: Any,
        stream: StreamedData | None,
        replicas: Any,
        blocks: Sequence[int],
        runtime: Runtime,
        name: str,
        labels: np.ndarray,
    ):
        self.program, self.layout, self.data, self.stream = program, layout, data, stream
        self.runtime, self.name, self.labels = runtime, name, labels
        self.edges = [0, *itertools.accumulate(blocks)]
        self.compiled = compiled(program, layout.mesh)
        runtime.progress(program.activity, 0, self.edges[-1])
        self.waves = layout.scatter(replicas)
        self.real = put(list(layout.slots() < layout.replicas), layout.mesh, PartitionSpec(AXIS))
        self.states = [self.compiled.start(data, wave) for wave in self.waves]
        self.history: list[tuple[np.ndarray, Any]] = []  # by block: who was active, and the records
        self.outcomes: list = [None] * layout.waves  # each wave's latest, on the devices
        self.ahead: list = []  # for streaming, each wave's rows in the next block
        self.clock = time.perf_counter()

    def finish(self) -> Run:
        checkpoints = self.runtime.checkpoints
        if checkpoints and checkpoints.holds(self.name):
            self._restore(checkpoints)
        unread = None
        for block in range(len(self.history), len(self.edges) - 1):
            if self.history and not self.history[-1][0].any():
                break
            previous, unread = unread, self._launch(block)
            self._read(previous)
            if checkpoints and checkpoints.is_due():
                self._read(unread)
                unread = None
                self._save(checkpoints)
        self._read(unread)
        if checkpoints and checkpoints.is_due(stage_ends=True):
            self._save(checkpoints)
        results = self.layout.gather([self.program.result(state) for state in self.states])
        self.runtime.progress(self.program.activity, self.edges[-1], self.edges[-1])
        ran, records = self._stacked_history()
        return Run(results, records, ran)

    def _steps(self, block: int) -> np.ndarray:
        return np.arange(self.edges[block], self.edges[block + 1], dtype=np.int32)

    def _launch(self, block: int) -> list:
        """Queue a block for each wave that had an active replica when the host last looked."""
        slots = self.layout.padded()
        is_live = self.history[-1][0][slots].any(axis=1) if self.history else [True] * len(slots)
        positions = self._positions(block)
        for w, wave in enumerate(self.waves):
            if is_live[w] or self.outcomes[w] is None:
                fed = self.stream and self.stream.read(positions[w])
                self.states[w], self.outcomes[w] = self.compiled.advance(
                    self.data, wave, self.real[w], self.states[w], self._steps(block), fed
                )
        return list(self.outcomes)

    def _positions(self, block: int) -> list:
        """The next block's are queued before this block runs. So the host can read their rows
        while the devices work, which is all the prefetching that streaming needs."""

        def queue(number: int) -> list:
            is_needed = self.stream and number < len(self.edges) - 1
            return [
                self.compiled.positions(w, self._steps(number)) for w in self.waves if is_needed
            ]

        positions, self.ahead = self.ahead or queue(block), queue(block + 1)
        return positions

    def _read(self, outcomes: list | None) -> None:
        if outcomes is None:
            return
        active, records = self.layout.gather(outcomes)
        self.history.append((active, records))
        runtime, activity = self.runtime, self.program.activity
        before, done = self.edges[len(self.history) - 1 : len(self.history) + 1]
        runtime.progress(activity, done, self.edges[-1])
        started, self.clock = self.clock, time.perf_counter()
        if runtime.listeners and active.any():
            named = records._asdict() if hasattr(records, "_asdict") else records
            scalars = named.items() if isinstance(named, dict) else ()
            speed = int(active.sum()) * (done - before) / (self.clock - started)
            block = Block(
                *(activity, runtime.stages, done, self.edges[-1], runtime.steps + done, speed),
                names=self.labels[active].tolist(),
                values={name: values[active] for name, values in scalars if values.ndim == 1},
            )
            for listener in runtime.listeners:
                listener.block(block)

    def _stacked_history(self) -> tuple[np.ndarray, Any]:
        return jax.tree.map(lambda *by_block: np.stack(by_block, axis=1), *self.history)

    def _save(self, checkpoints: Checkpoints) -> None:
        arrays = snapshots.flattened(self.states, self._stacked_history())
        checkpoints.save(self.name, len(self.history), arrays)

    def _restore(self, checkpoints: Checkpoints) -> None:
        wave, steps = self.waves[0], self._steps(0)
        fed = self.stream and self.stream.read(self.compiled.positions(wave, steps))
        shapes = self.compiled.advance.eval_shape(
            self.data, wave, self.real[0], self.states[0], steps, fed
        )
        self.states = []  # The saved ones need their memory.
        self.states, self.history = snapshots.restored(checkpoints, self.name, self.layout, *shapes)


def _joined(runs: list[Run]) -> Run:
    blocks = max(run.ran.shape[1] for run in runs)

    def padded(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, 0), (0, blocks - array.shape[1]), *[(0, 0)] * (array.ndim - 2)])

    whole = [Run(run.results, *jax.tree.map(padded, run[1:])) for run in runs]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *whole)

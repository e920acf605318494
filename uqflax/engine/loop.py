"""The one loop. It runs a program on many replicas, on all devices, a block of steps at a time.

Replicas that do not fit in memory together run in stages, one after another.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uqflax.engine.callbacks import Block, Listener, Progress
from uqflax.engine.checkpoints import Checkpoints
from uqflax.engine.feed import DeviceData, StreamedData, batch_positions
from uqflax.engine.mesh import AXIS, Cost, Hardware, Layout, compiler_options, plan, put, share
from uqflax.engine.task import Recipe, Replica, Task, replicate, split_by_task
from uqflax.options import Options


@dataclasses.dataclass
class Runtime:
    """The hardware, callbacks and checkpoints of one fit. A method only hands it on."""

    hardware: Hardware = dataclasses.field(default_factory=Hardware)
    listeners: Sequence[Listener] = ()
    checkpoints: Checkpoints | None = None
    progress: bool = False  # whether `fit_tasks` draws a bar
    report_progress: Progress = lambda *_: None
    runs: int = 0  # of the loop so far, which names their checkpoints
    stages: int = 0  # so far
    steps: int = 0  # in the stages so far


class Program(Options):
    """What one replica does, in pure JAX. `run` vectorises, shards, logs and checkpoints it.

    A subclass overrides `start` and `advance`. Its fields are constants of the compiled code.
    """

    activity: ClassVar[str] = "Training"  # for the progress bar and the logs

    def start(self, data: DeviceData, replica: Replica) -> Any:
        """The first state: any pytree of arrays."""
        raise NotImplementedError

    def advance(
        self, data: DeviceData, replica: Replica, state: Any, steps: jax.Array
    ) -> tuple[Any, Any]:
        """Take the (steps,) numbered steps. Return the new state, and a record of the block.

        The record is any pytree of arrays. The scalars of a dict or a named tuple are logged.
        """
        raise NotImplementedError

    def is_active(self, state: Any) -> jax.Array:
        """False once the replica has stopped.

        It may still be advanced with its chunk, and that must not change its result.
        """
        return jnp.array(True)

    def result(self, state: Any) -> Any:
        """The part of the last state that the host keeps. By default, none of it."""

    def positions(self, replica: Replica, steps: jax.Array) -> jax.Array:
        """(rows,) the positions that a block reads, for streaming: those of `scan_batches`."""
        return batch_positions(replica, steps).ravel()

    def cost(self, data: DeviceData, recipe: Recipe) -> Cost:
        """What one replica needs. By default, what gradient descent with Adam does."""
        profile, rows = recipe.architecture.profile, recipe.training.batch_size or 0
        return Cost(
            state_bytes=4 * 4 * profile.weights,  # the weights, the best ones and two moments
            activation_bytes=4 * rows * profile.activations,
            result_bytes=4 * profile.weights,
            rows=rows,
            flops=6 * rows * (profile.weights + profile.activations),
            convolves=profile.convolves,
        )


class LoopResult(NamedTuple):
    """What the replicas of one task gave, as NumPy arrays."""

    results: Any  # (replicas, ...) from `Program.result`
    records: Any  # (replicas, blocks, ...) from `Program.advance`; meaningless where not active
    was_active: np.ndarray  # (replicas, blocks) whether the replica was active as the block began


def run(
    program: Program,
    data: DeviceData | StreamedData,
    tasks: Sequence[Task],
    count: int,
    blocks: Sequence[int],
    runtime: Runtime | None = None,
) -> list[LoopResult]:
    """Run a program on `count` replicas of each task. `blocks` gives the steps in each block."""
    runtime, recipe, replicas = runtime or Runtime(), tasks[0].recipe, replicate(tasks, count)
    stream, data = (data, data.on_device) if isinstance(data, StreamedData) else (None, data)
    cost = program.cost(data, recipe)
    if stream:  # Two blocks' rows are on a device at once.
        replica = jax.tree.map(lambda array: array[0], replicas)
        rows = jax.eval_shape(program.positions, replica, np.arange(blocks[0], dtype=np.int32)).size
        cost = cost._replace(state_bytes=cost.state_bytes + 2 * rows * _bytes(stream.first_row))
    layouts = plan(len(tasks) * count, cost, _bytes(data), runtime.hardware)
    data = share(data, layouts[0].mesh)
    # Format 1 trained frozen weights, so its checkpoints of such networks must not be resumed.
    suffix = "-frozen" if recipe.architecture.analysis.frozen else ""
    finished, first = [], 0
    for layout in layouts:
        part = slice(first, first := first + layout.replicas)
        name = f"run-{runtime.runs}-replicas-{part.start}-{part.stop}{suffix}"
        chosen = jax.tree.map(lambda array, part=part: array[part], replicas)
        stage = _Stage(program, layout, data, stream, chosen, blocks, runtime, name)
        checkpoints = runtime.checkpoints
        with checkpoints.catching_signals() if checkpoints else contextlib.nullcontext():
            finished.append(stage.finish())
        del stage  # The next one needs its memory.
        runtime.stages, runtime.steps = runtime.stages + 1, runtime.steps + sum(blocks)
    runtime.runs += 1
    return split_by_task(finished[0] if len(finished) == 1 else _concatenate(finished), len(tasks))


class _Stage:
    """Replicas that are on the devices together.

    The host stays one block behind the devices, so that they never wait for it.
    """

    def __init__(
        self,
        program: Program,
        layout: Layout,
        data: DeviceData,
        stream: StreamedData | None,
        replicas: Replica,
        blocks: Sequence[int],
        runtime: Runtime,
        name: str,
    ):
        self.program, self.layout, self.data, self.stream = program, layout, data, stream
        self.runtime, self.name = runtime, name
        pairs = zip(replicas.task.tolist(), replicas.index.tolist(), strict=True)
        self.labels = np.array([f"task {task}/{i}" if task else str(i) for task, i in pairs])
        self.edges = [0, *itertools.accumulate(blocks)]
        self.compiled = compile_program(program, layout.mesh)
        runtime.report_progress(program.activity, 0, self.edges[-1])
        self.waves = layout.scatter(replicas)
        self.is_real = put(list(layout.slots() < layout.replicas), layout.mesh, PartitionSpec(AXIS))
        self.states = [self.compiled.start(data, wave) for wave in self.waves]
        self.history: list[tuple[np.ndarray, Any]] = []  # by block: who was active, and the records
        self.reports: list = [None] * layout.waves  # each wave's latest, on the devices
        self.ahead: list = []  # for streaming, each wave's rows in the next block
        self.clock = time.perf_counter()

    def finish(self) -> LoopResult:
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
        self.runtime.report_progress(self.program.activity, self.edges[-1], self.edges[-1])
        was_active, records = self._stacked_history()
        return LoopResult(results, records, was_active)

    def _steps(self, block: int) -> np.ndarray:
        return np.arange(self.edges[block], self.edges[block + 1], dtype=np.int32)

    def _launch(self, block: int) -> list:
        """Queue a block for each wave that had an active replica when the host last looked."""
        slots = self.layout.padded()
        is_live = self.history[-1][0][slots].any(axis=1) if self.history else [True] * len(slots)
        positions = self._positions(block)
        for w, wave in enumerate(self.waves):
            if is_live[w] or self.reports[w] is None:
                streamed = self.stream and self.stream.read(*positions[w])
                self.states[w], self.reports[w] = self.compiled.advance(
                    self.data, wave, self.is_real[w], self.states[w], self._steps(block), streamed
                )
        return list(self.reports)

    def _positions(self, block: int) -> list:
        """For streaming, each wave's tasks and positions in this block.

        The next block's are queued before this block runs. So the host can read their rows while
        the devices work, which is all the prefetching that streaming needs.
        """

        def queue(number: int) -> list:
            is_needed = self.stream and number < len(self.edges) - 1
            return [
                self.compiled.positions(w, self._steps(number)) for w in self.waves if is_needed
            ]

        positions, self.ahead = self.ahead or queue(block), queue(block + 1)
        return positions

    def _read(self, reports: list | None) -> None:
        """Wait for a launched block, add it to the history, and tell the callbacks."""
        if reports is None:
            return
        active, records = self.layout.gather(reports)
        self.history.append((active, records))
        runtime, activity = self.runtime, self.program.activity
        before, done = self.edges[len(self.history) - 1 : len(self.history) + 1]
        runtime.report_progress(activity, done, self.edges[-1])
        started, self.clock = self.clock, time.perf_counter()
        if runtime.listeners and active.any():
            speed = int(active.sum()) * (done - before) / (self.clock - started)
            block = Block(
                *(activity, runtime.stages, done, self.edges[-1], runtime.steps + done, speed),
                names=self.labels[active].tolist(),
                values={name: values[active] for name, values in _scalars(records).items()},
            )
            for listener in runtime.listeners:
                listener.block(block)

    def _stacked_history(self) -> tuple[np.ndarray, Any]:
        return jax.tree.map(lambda *by_block: np.stack(by_block, axis=1), *self.history)

    def _save(self, checkpoints: Checkpoints) -> None:
        checkpoints.save(self.name, len(self.history), self.states, self._stacked_history())

    def _restore(self, checkpoints: Checkpoints) -> None:
        wave, steps = self.waves[0], self._steps(0)
        streamed = self.stream and self.stream.read(*self.compiled.positions(wave, steps))
        shapes = self.compiled.advance.eval_shape(
            self.data, wave, self.is_real[0], self.states[0], steps, streamed
        )
        self.states = []  # The saved ones need their memory.
        self.states, self.history = checkpoints.restore(self.name, self.layout, *shapes)


class Compiled(NamedTuple):
    """A program for one replica, as compiled functions of a wave on a mesh."""

    start: Any  # (data, wave) -> states
    advance: Any  # (data, wave, is_real, states, steps, streamed) -> states, (were active, records)
    positions: Any  # (wave, steps) -> (replicas,) tasks, (replicas, rows) positions


@functools.lru_cache(maxsize=64)
def compile_program(program: Program, mesh: Mesh) -> Compiled:
    replicated, split = PartitionSpec(), PartitionSpec(AXIS)

    def start(data: DeviceData, chunk: Replica) -> Any:
        return _over_chunk(functools.partial(program.start, data), chunk)

    def advance(
        data: DeviceData,
        chunk: Replica,
        is_real: jax.Array,
        states: Any,
        steps: jax.Array,
        streamed: Any,
    ) -> tuple:
        def advance_one(replica: Replica, state: Any, x: Any) -> tuple:
            return program.advance(data if x is None else data._replace(x=x), replica, state, steps)

        active = is_real & jax.vmap(program.is_active)(states)
        # `jit`, so that the block is traced once for both its shapes and the branch.
        work = jax.jit(functools.partial(_over_chunk, advance_one))
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, chunk, states, streamed)[1])
        # A chunk whose replicas have all stopped is skipped.
        states, record = jax.lax.cond(
            active.any(), work, lambda _, same, __: (same, blank), chunk, states, streamed
        )
        return states, (active, record)

    def positions(chunk: Replica, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
        return chunk.task, jax.vmap(program.positions, (0, None))(chunk, steps)

    def on_mesh(function: Callable, *specs: PartitionSpec, **options: Any) -> Callable:
        # Only the replica axis is manual: any data axis is left to the compiler.
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=split, axis_names={AXIS}, check_vma=False
        )
        out = NamedSharding(mesh, split)
        settings = compiler_options(runs_once=function is start)
        return jax.jit(mapped, out_shardings=out, compiler_options=settings, **options)

    return Compiled(
        on_mesh(start, replicated, split),
        on_mesh(
            advance, replicated, split, split, split, replicated, split, donate_argnames="states"
        ),
        on_mesh(positions, split, replicated),
    )


def _over_chunk(function: Callable, *stacked: Any) -> Any:
    """`vmap`, except that a chunk of one runs as plain code, which keeps convolutions plain."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(*stacked)
    result = function(*jax.tree.map(lambda array: array[0], stacked))
    return jax.tree.map(lambda array: array[None], result)


def _scalars(records: Any) -> dict[str, np.ndarray]:
    """The named entries of a block's records that are one number for each replica."""
    named = records._asdict() if hasattr(records, "_asdict") else records
    entries = named.items() if isinstance(named, dict) else ()
    return {name: values for name, values in entries if getattr(values, "ndim", None) == 1}


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _concatenate(stages: list[LoopResult]) -> LoopResult:
    """Stages may have stopped after different numbers of blocks."""
    blocks = max(stage.was_active.shape[1] for stage in stages)

    def pad(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, 0), (0, blocks - array.shape[1]), *[(0, 0)] * (array.ndim - 2)])

    padded = [LoopResult(stage.results, *jax.tree.map(pad, stage[1:])) for stage in stages]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *padded)

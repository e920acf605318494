"""The one loop. It runs a program on many replicas, on all devices, a block of steps at a time.

Replicas that do not fit in memory together run in stages, one after another.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uqflax.data.devices import float64_device
from uqflax.data.inputs import take_rows
from uqflax.engine.callbacks import (
    Block,
    Listener,
    Progress,
    Scorer,
    show_networks,
    show_scores,
    watching,
)
from uqflax.engine.checkpoints import Checkpoints
from uqflax.engine.feed import DeviceData, StreamedData, batch_positions
from uqflax.engine.mesh import (
    AXIS,
    Cost,
    Hardware,
    Layout,
    check_host,
    compiler_options,
    holding_mesh,
    plan,
    put,
    share,
)
from uqflax.engine.partition import MODEL_AXIS, device_bytes, model_axis_of, shapes_on, shardings
from uqflax.engine.placement import Placement, concatenate
from uqflax.engine.task import Recipe, Replica, Task, replicate
from uqflax.errors import InputError
from uqflax.options import Options


@dataclasses.dataclass
class Runtime:
    """The hardware, callbacks and checkpoints of one fit. A method only hands it on."""

    hardware: Hardware = dataclasses.field(default_factory=Hardware)
    listeners: Sequence[Listener] = ()
    checkpoints: Checkpoints | None = None
    progress: bool = False  # whether `fit_tasks` draws a bar
    report_progress: Progress = lambda *_: None
    watchers: Sequence[Listener] = ()  # that see the weights; on every host, since all gather them
    features: dict = dataclasses.field(default_factory=dict)  # a trunk's latest, for later fits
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
        """The part of the last state that is kept. By default, none of it."""

    def weights(self, state: Any) -> Any:
        """The `Weights` in a state, for callbacks to see. By default there are none."""

    def kept_weights(self, state: Any) -> Any:
        """Those that a replica which has stopped is scored by."""
        return self.weights(state)

    def positions(self, replica: Replica, steps: jax.Array) -> jax.Array:
        """(rows,) the positions that a block reads, for streaming: those of `scan_batches`."""
        return batch_positions(replica, steps).ravel()

    def cost(self, data: DeviceData, recipe: Recipe) -> Cost:
        """What one replica needs. By default, what gradient descent with Adam does."""
        profile, rows = recipe.architecture.profile, recipe.training.batch_size or 0
        weights = recipe.method.weight_factor * profile.weights
        return Cost(
            state_bytes=4 * 4 * weights,  # the weights, the best ones and two moments
            activation_bytes=4 * rows * profile.activations,
            result_bytes=4 * weights,
            rows=rows,
            flops=6 * rows * (profile.weights + profile.activations),
            convolves=profile.convolves,
        )


class LoopResult(NamedTuple):
    """What the replicas of one task gave: NumPy arrays, or as a `Placement` has them."""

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
    placement: Placement | None = None,
) -> list[LoopResult]:
    """Run a program on `count` replicas of each task. `blocks` gives the steps in each block.

    The results go to the `placement`, and so do the records if the program's `Cost` says that they
    hold results. By default it is the host, or that of so many members if the method `shards`.
    """
    runtime, recipe, replicas = runtime or Runtime(), tasks[0].recipe, replicate(tasks, count)
    float64_device()  # Scores need one, so refuse now and not after training.
    layouts, placement = _plan(program, data, tasks[0], replicas, blocks, runtime, placement)
    shared = _Shared.on(layouts[0].mesh, data, recipe)
    # Format 1 trained frozen weights, so its checkpoints of such networks must not be resumed.
    suffix = "-frozen" if recipe.architecture.analysis.frozen else ""
    finished, first = [], 0
    for layout in layouts:
        part = slice(first, first := first + layout.replicas)
        name = f"run-{runtime.runs}-replicas-{part.start}-{part.stop}{suffix}"
        chosen = jax.tree.map(lambda array, part=part: array[part], replicas)
        stage = _Stage(program, layout, shared, tasks, chosen, blocks, runtime, placement)
        checkpoints = runtime.checkpoints
        with checkpoints.catching_signals() if checkpoints else contextlib.nullcontext():
            finished.append(stage.finish(name))
        del stage  # The next one needs its memory.
        runtime.stages, runtime.steps = runtime.stages + 1, runtime.steps + sum(blocks)
    runtime.runs += 1
    whole = finished[0] if len(finished) == 1 else _concatenate(finished)
    del finished  # Sharded results have room on the devices for two copies.
    starts = range(0, len(tasks) * count, count)
    return [jax.tree.map(lambda array, s=s: array[s : s + count], whole) for s in starts]


def lower(
    program: Program,
    data: DeviceData | StreamedData,
    tasks: Sequence[Task],
    count: int,
    blocks: Sequence[int],
    runtime: Runtime,
) -> Iterator[jax.stages.Lowered]:
    """What `run` would compile for its first stage. JAX keeps whatever is compiled from it."""
    replicas = replicate(tasks, count)
    (layout, *_), placement = _plan(program, data, tasks[0], replicas, blocks, runtime, None)
    shared = _Shared.on(layout.mesh, data, tasks[0].recipe)
    chosen = take_rows(replicas, slice(layout.replicas))
    return _Stage(program, layout, shared, tasks, chosen, blocks, runtime, placement).lowered()


def _plan(
    program: Program,
    data: DeviceData | StreamedData,
    task: Task,
    replicas: Replica,
    blocks: Sequence[int],
    runtime: Runtime,
    placement: Placement | None,
) -> tuple[list[Layout], Placement]:
    """The layout of each stage, and where the results have room."""
    architecture, hardware, count = task.recipe.architecture, runtime.hardware, len(replicas.index)
    frozen, partitioning = architecture.frozen, architecture.partitioning
    resident = data.on_device if isinstance(data, StreamedData) else data
    cost, one = program.cost(resident, task.recipe), jax.tree.map(lambda a: a[:1], replicas)
    if isinstance(data, StreamedData):  # Two blocks' rows are on a device at once.
        replica, steps = jax.tree.map(lambda a: a[0], one), np.arange(blocks[0], dtype=np.int32)
        rows = jax.eval_shape(program.positions, replica, steps).size
        cost = cost._replace(state_bytes=cost.state_bytes + 2 * rows * _bytes(data.first_row))
    on_host = Placement(architecture, hardware, count, architecture.shapes)
    placement = placement or (on_host.planned() if task.recipe.method.shards else on_host)
    split = model_axis_of(replicas.start)
    start_bytes = device_bytes(replicas.start, split, partitioning, stacked=1) if split > 1 else 0

    @functools.cache
    def measure(mesh: Mesh) -> int:
        shared, layout = _Shared.on(mesh, data, task.recipe), Layout(mesh, 1, 1, 1)
        return _Stage(program, layout, shared, [task], one, blocks, runtime, on_host).peak_bytes()

    def layouts_beside(kept: float) -> list[Layout]:
        def sharded(model_axis: int) -> tuple[float, float]:
            part = on_host.device_bytes(model_axis) / (on_host.device_bytes(1) or 1) or 1
            return part, kept + start_bytes + device_bytes(frozen, model_axis, partitioning)

        return plan(count, cost, _bytes(resident), hardware, sharded, measure)

    layouts = layouts_beside(0)
    # A stage runs beside the earlier ones' results, or beside all records and their copy for a
    # checkpoint. Results may have to be spread more thinly, and records always are.
    copies = 2 if cost.is_recorded else (count - 1) / count if len(layouts) > 1 else 0
    sizes = [n for n in hardware.model_axes() if placement.mesh and n >= placement.model_axis]
    for size in sorted(sizes, key=placement.device_bytes) if cost.is_recorded else sizes:
        with contextlib.suppress(InputError):
            beside = layouts_beside(copies * placement.device_bytes(size))
            return beside, placement.replace(mesh=holding_mesh(size))
    check_host(count, cost.result_bytes)
    return layouts, on_host


class _Shared(NamedTuple):
    """What all replicas read, on a mesh."""

    data: DeviceData
    frozen: dict[str, jax.Array]
    stream: StreamedData | None

    @classmethod
    def on(cls, mesh: Mesh, data: DeviceData | StreamedData, recipe: Recipe) -> Self:
        stream, data = (data, data.on_device) if isinstance(data, StreamedData) else (None, data)
        frozen = share(recipe.architecture.frozen, mesh, recipe.architecture.partitioning)
        return cls(share(data, mesh), frozen, stream)


class _Stage:
    """Replicas that are on the devices together.

    The host stays one block behind the devices, so that they never wait for it.
    """

    def __init__(
        self,
        program: Program,
        layout: Layout,
        shared: _Shared,
        tasks: Sequence[Task],
        replicas: Replica,
        blocks: Sequence[int],
        runtime: Runtime,
        placement: Placement,
    ):
        task, self.tasks, self.task_of = tasks[0], tasks, replicas.task
        self.program, self.layout, self.task, self.runtime = program, layout, task, runtime
        self.data, self.frozen, self.stream = shared
        is_recorded = placement.mesh and program.cost(self.data, task.recipe).is_recorded
        self.of_results = placement
        self.of_records = placement if is_recorded else placement.replace(mesh=None)
        self.partitioning = task.recipe.architecture.partitioning
        pairs = zip(replicas.task.tolist(), replicas.index.tolist(), strict=True)
        self.labels = np.array([f"task {task}/{i}" if task else str(i) for task, i in pairs])
        self.edges = [0, *itertools.accumulate(blocks)]
        self.compiled = compile_program(program, layout.mesh)
        self.waves = layout.scatter(replicas, self.partitioning)
        self.is_real = put(list(layout.slots() < layout.replicas), layout.mesh, PartitionSpec(AXIS))
        self.states: list = []  # by wave
        self.history: list[tuple[np.ndarray, Any]] = []  # by block: who was active, and the records
        self.reports: list = [None] * layout.waves  # each wave's latest, on the devices
        self.ahead: list = []  # for streaming, each wave's rows in the next block
        self.block: Block | None = None  # the latest, if the callbacks were told of it

    def lowered(self) -> Iterator[jax.stages.Lowered]:
        yield self.compiled.start.lower(self.data, self.waves[0], self.frozen)
        yield self.compiled.advance.lower(*self._first_call())

    def peak_bytes(self) -> int:
        """The most that a device holds for one wave in a block, by the compiler's own figures."""
        figures = self.compiled.advance.lower(*self._first_call()).compile().memory_analysis()
        arguments = figures.argument_size_in_bytes - figures.alias_size_in_bytes
        frozen = device_bytes(self.frozen, self.layout.mesh.shape[MODEL_AXIS], self.partitioning)
        total = arguments + figures.output_size_in_bytes + figures.temp_size_in_bytes
        return total - frozen - _bytes(self.data)

    def finish(self, name: str) -> LoopResult:
        """`name` is that of its checkpoints."""
        checkpoints = self.runtime.checkpoints
        self.runtime.report_progress(self.program.activity, 0, self.edges[-1])
        if checkpoints and checkpoints.holds(name):
            call = self._first_call()
            _, report = self.compiled.advance.eval_shape(*call)
            self.states, self.history = checkpoints.restore(
                name, self.layout, call[3], report, self.of_records
            )
        else:
            self.states = [self.compiled.start(self.data, w, self.frozen) for w in self.waves]
        self.clock = time.perf_counter()
        unread = None
        for block in range(len(self.history), len(self.edges) - 1):
            if self.history and not self.history[-1][0].any():
                break
            previous, unread = unread, self._launch(block)
            self._read(previous)
            is_due = checkpoints and checkpoints.is_due()
            watchers = watching(self.runtime.watchers, *self.edges[block : block + 2])
            if is_due or watchers:  # The next block would take over this one's memory.
                self._read(unread)
                unread = None
            if watchers:
                self._show(watchers)
            if checkpoints and is_due:
                checkpoints.save(name, len(self.history), self.states, self._stacked_history())
        self._read(unread)
        if checkpoints and checkpoints.is_due(stage_ends=True):
            checkpoints.save(name, len(self.history), self.states, self._stacked_history())
        waves, self.states = [self.program.result(state) for state in self.states], []
        results = self._gather(waves, self.of_results)
        del waves
        self.runtime.report_progress(self.program.activity, self.edges[-1], self.edges[-1])
        was_active, records = self._stacked_history()
        return LoopResult(results, records, was_active)

    def _steps(self, block: int) -> np.ndarray:
        return np.arange(self.edges[block], self.edges[block + 1], dtype=np.int32)

    def _launch(self, block: int) -> list:
        """Queue a block for each wave that had an active replica when the host last looked."""
        slots = self.layout.padded()
        is_live = self.history[-1][0][slots].any(axis=1) if self.history else [True] * len(slots)
        positions, steps = self._positions(block), self._steps(block)
        for w, wave in enumerate(self.waves):
            if is_live[w] or self.reports[w] is None:
                streamed = self.stream and self.stream.read(*positions[w])
                self.states[w], self.reports[w] = self.compiled.advance(
                    self.data, wave, self.is_real[w], self.states[w], steps, streamed, self.frozen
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
        active, records = self._gather(reports, self.of_records)
        self.history.append((active, records))
        runtime, activity = self.runtime, self.program.activity
        before, done = self.edges[len(self.history) - 1 : len(self.history) + 1]
        runtime.report_progress(activity, done, self.edges[-1])
        started, self.clock = self.clock, time.perf_counter()
        self.block = None
        if runtime.listeners and active.any():
            speed = int(active.sum()) * (done - before) / (self.clock - started)
            self.block = Block(
                *(activity, runtime.stages, done, self.edges[-1], runtime.steps + done, speed),
                names=self.labels[active].tolist(),
                values={name: values[active] for name, values in _scalars(records).items()},
            )
            for listener in runtime.listeners:
                listener.block(self.block)

    def _stacked_history(self) -> tuple[np.ndarray, Any]:
        return self.of_records.map(_stack_blocks, *self.history, stacked=2)

    def _show(self, watchers: Sequence[Listener]) -> None:
        weights = self.layout.gather([self.program.weights(state) for state in self.states])
        active, scorers = self.history[-1][0], [w for w in watchers if isinstance(w, Scorer)]
        if self.block and weights:
            others = [each for each in watchers if not isinstance(each, Scorer)]
            show_networks(others, self.block, self.task, weights, active)
        if not (scorers and weights):
            return
        if not active.all():  # Those that have stopped may have been advanced with their chunk.
            kept = self.layout.gather([self.program.kept_weights(state) for state in self.states])
            weights = jax.tree.map(lambda a, b: np.where(active, a.T, b.T).T, weights, kept)
        for number, scorer in itertools.product(np.unique(self.task_of[active]), scorers):
            own = self.task_of == number
            scores = scorer.score(self.tasks[number], take_rows(weights, own))
            if self.block:
                block = self.block._replace(names=self.labels[own].tolist(), values={})
                show_scores(self.runtime.listeners, block, scores)

    def _gather(self, waves: list, placement: Placement) -> Any:
        """(replicas, ...) arrays in their place, from those of each wave."""
        if placement.mesh is None:
            return self.layout.gather(waves)
        real = (self.layout.slots() < self.layout.replicas).sum(axis=1).tolist()
        return placement.concatenate(map(placement.put, waves, real))

    def _first_call(self) -> tuple:
        """The arguments of `advance` for the first wave and block, with shapes for the states."""
        wave, steps = self.waves[0], self._steps(0)
        streamed = self.stream and self.stream.read(*self.compiled.positions(wave, steps))
        states = self.compiled.start.eval_shape(self.data, wave, self.frozen)
        states = shapes_on(states, self.layout.mesh, PartitionSpec(AXIS), self.partitioning)
        return self.data, wave, self.is_real[0], states, steps, streamed, self.frozen


class Compiled(NamedTuple):
    """A program for one replica, as compiled functions of a wave on a mesh."""

    start: Any  # (data, wave, frozen) -> states
    # (data, wave, is_real, states, steps, streamed, frozen) -> states, (were active, records)
    advance: Any
    positions: Any  # (wave, steps) -> (replicas,) tasks, (replicas, rows) positions


@functools.lru_cache(maxsize=64)
def compile_program(program: Program, mesh: Mesh) -> Compiled:
    replicated, split = PartitionSpec(), PartitionSpec(AXIS)

    def start(data: DeviceData, chunk: Replica, frozen: dict) -> Any:
        return _over_chunk(lambda one: program.start(data, _with_frozen(one, frozen)), chunk)

    def advance(
        data: DeviceData,
        chunk: Replica,
        is_real: jax.Array,
        states: Any,
        steps: jax.Array,
        streamed: Any,
        frozen: dict,
    ) -> tuple:
        def advance_one(replica: Replica, state: Any, x: Any) -> tuple:
            given = data if x is None else data._replace(x=x)
            return program.advance(given, _with_frozen(replica, frozen), state, steps)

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
        # Only the replica axis is manual: the others are left to the compiler.
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=split, axis_names={AXIS}, check_vma=False
        )
        options["compiler_options"] = compiler_options(runs_once=function is start)
        if MODEL_AXIS not in mesh.shape or function is positions:
            return jax.jit(mapped, out_shardings=NamedSharding(mesh, split), **options)

        @functools.wraps(function)
        def sharded(data: DeviceData, chunk: Replica, *rest: Any) -> Any:
            results, names = mapped(data, chunk, *rest), chunk.recipe.architecture.partitioning
            return jax.lax.with_sharding_constraint(results, shardings(results, mesh, split, names))

        return jax.jit(sharded, **options)

    specs = replicated, split, split, split, replicated, split, replicated
    return Compiled(
        on_mesh(start, replicated, split, replicated),
        on_mesh(advance, *specs, donate_argnames="states"),
        on_mesh(positions, split, replicated),
    )


def _with_frozen(replica: Replica, frozen: dict) -> Replica:
    return replica._replace(recipe=replica.recipe.with_frozen(frozen))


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


def _stack_blocks(*by_block: Any) -> Any:
    return by_block[0].__array_namespace__().stack(by_block, axis=1)


def _concatenate(stages: list[LoopResult]) -> LoopResult:
    """Stages may have stopped after different numbers of blocks."""
    blocks = max(stage.was_active.shape[1] for stage in stages)

    def pad(array: Any) -> Any:
        widths = [(0, 0), (0, blocks - array.shape[1]), *[(0, 0)] * (array.ndim - 2)]
        return array if array.shape[1] == blocks else array.__array_namespace__().pad(array, widths)

    padded = [LoopResult(stage.results, *jax.tree.map(pad, stage[1:])) for stage in stages]
    return jax.tree.map(concatenate, *padded)

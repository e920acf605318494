"""A program for one replica, as compiled functions of a wave on a mesh."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uqflax.engine.devices import AXIS, compiler_options


class Program(Hashable, Protocol):
    """What one replica does. A program is hashable, and holds no arrays.

    One that can stream also has `positions(replica, steps)`: its task, and a block's rows in it.
    """

    @property
    def activity(self) -> str:
        """A word for the progress bar."""

    def start(self, data: Any, replica: Any) -> Any:
        """The first state."""

    def advance(self, data: Any, replica: Any, state: Any, steps: jax.Array) -> tuple[Any, Any]:
        """Take the numbered steps. Return the new state, and a record of the block."""

    def is_active(self, state: Any) -> jax.Array:
        """False once the replica has stopped.

        It may still be advanced with its chunk, and that must not change its result.
        """

    def result(self, state: Any) -> Any:
        """The part of the last state that is kept."""


class Compiled(NamedTuple):
    start: Any  # (data, wave) -> states
    advance: Any  # (data, wave, real, states, steps, fed) -> states, (were active, records)
    positions: Any  # (wave, steps) -> (replicas,) tasks, (replicas, rows) positions


@functools.lru_cache(maxsize=64)
def compiled(program: Program, mesh: Mesh) -> Compiled:
    whole, split = PartitionSpec(), PartitionSpec(AXIS)

    def start(data: Any, chunk: Any) -> Any:
        return _over_chunk(functools.partial(program.start, data), chunk)

    def advance(data: Any, chunk: Any, real: Any, states: Any, steps: Any, fed: Any) -> tuple:
        def one(replica: Any, state: Any, x: Any) -> tuple:
            return program.advance(data if x is None else data._replace(x=x), replica, state, steps)

        active = real & jax.vmap(program.is_active)(states)
        work = jax.jit(functools.partial(_over_chunk, one))  # so that it is traced only once
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, chunk, states, fed)[1])
        states, record = jax.lax.cond(
            active.any(), work, lambda _, same, __: (same, blank), chunk, states, fed
        )
        return states, (active, record)

    def positions(chunk: Any, steps: jax.Array) -> Any:
        return jax.vmap(program.positions, (0, None))(chunk, steps)  # type: ignore[attr-defined]

    def on_mesh(function: Callable, *specs: PartitionSpec, **options: Any) -> Callable:
        # Only the replica axis is manual: any data axis is left to the compiler.
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=split, axis_names={AXIS}, check_vma=False
        )
        out = NamedSharding(mesh, split)
        settings = compiler_options(runs_once=function is start)
        return jax.jit(mapped, out_shardings=out, compiler_options=settings, **options)

    return Compiled(
        on_mesh(start, whole, split),
        on_mesh(advance, whole, split, split, split, whole, split, donate_argnames="states"),
        on_mesh(positions, split, whole),
    )


def _over_chunk(function: Callable, *stacked: Any) -> Any:
    """`vmap`, except that a chunk of one runs as plain code, which keeps convolutions plain."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(*stacked)
    result = function(*jax.tree.map(lambda array: array[0], stacked))
    return jax.tree.map(lambda array: array[None], result)

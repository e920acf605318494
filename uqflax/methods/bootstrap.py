"""Bootstrap ensembles (Breiman 1996)."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.feed import DeviceData, Order
from uqflax.engine.loop import Runtime
from uqflax.engine.task import Draws, Replica, Task, replicate
from uqflax.methods.ensemble import Ensemble


class Bootstrap(Ensemble):
    """Each member trains on its own resample, drawn with replacement, of the training rows."""

    resample = True

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime) -> list[Draws]:
        fitted = super().fit(data, tasks, runtime)
        return [
            dataclasses.replace(draws, unseen=self._out_of_bag(task))
            for draws, task in zip(fitted, tasks, strict=True)
        ]

    def _out_of_bag(self, task: Task) -> np.ndarray:
        """(members, rows) True where a member neither trained nor stopped on a row's group."""
        unseen = np.asarray(_unseen(replicate([task], self.members), len(task.rows)))
        if task.groups is None:
            return unseen
        is_first = np.append(True, task.groups[1:] != task.groups[:-1])
        by_group = np.logical_and.reduceat(unseen, np.flatnonzero(is_first), axis=1)
        return by_group[:, is_first.cumsum() - 1]


@functools.partial(jax.jit, static_argnames="rows")
def _unseen(members: Replica, rows: int) -> jax.Array:
    def unseen_by(member: Replica) -> jax.Array:
        order = Order.from_replica(member)
        # Windows differ in size, so the places past a member's last one repeat its first ones.
        drawn = order.training(jnp.arange(rows, dtype=jnp.int32) % (rows - member.window_size))
        positions, in_window = order.validation(rows)
        return jnp.ones(rows, bool).at[positions].set(~in_window).at[drawn].set(False)

    return jax.lax.map(unseen_by, members)

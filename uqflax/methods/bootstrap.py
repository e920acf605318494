"""Bootstrap ensembles (Breiman 1996)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.descent import Member, members_of
from uqflax.engine.runtime import Runtime
from uqflax.engine.tasks import DeviceData, Task
from uqflax.methods.base import Draws
from uqflax.methods.ensemble import Ensemble


class Bootstrap(Ensemble):
    """Each member trains on its own resample, drawn with replacement, of the training rows."""

    resample: ClassVar[bool] = True

    def fit(self, data: DeviceData, tasks: Sequence[Task], runtime: Runtime | None) -> list[Draws]:
        fitted = super().fit(data, tasks, runtime)
        return [
            dataclasses.replace(draws, unseen=self._out_of_bag(task))
            for draws, task in zip(fitted, tasks, strict=True)
        ]

    def _out_of_bag(self, task: Task) -> np.ndarray:
        """(members, rows) True where a member neither trained nor stopped on a row's group."""
        unseen = np.asarray(_unseen(members_of([task], self.members), len(task.rows)))
        if task.groups is None:
            return unseen
        is_first = np.append(True, task.groups[1:] != task.groups[:-1])
        by_group = np.logical_and.reduceat(unseen, np.flatnonzero(is_first), axis=1)
        return by_group[:, is_first.cumsum() - 1]


@functools.partial(jax.jit, static_argnames="rows")
def _unseen(members: Member, rows: int) -> jax.Array:
    def of_one(member: Member) -> jax.Array:
        order = member.order(resample=True)
        # Windows differ in size, so the places past a member's last one repeat its first ones.
        drawn = order.training(jnp.arange(rows, dtype=jnp.int32) % (rows - member.window_size))
        positions, in_window = order.validation(rows)
        return jnp.ones(rows, bool).at[positions].set(~in_window).at[drawn].set(False)

    return jax.lax.map(of_one, members)

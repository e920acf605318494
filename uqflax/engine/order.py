"""Which rows each member sees, and when. All is computed from its key, so nothing is stored.

Positions count through a task's rows, which are in a shuffled order. A member's validation rows
are a window that starts after the previous member's; it trains on the rest.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

ROUNDS = 12


class Order(NamedTuple):
    key: jax.Array
    rows: Any  # of the task
    window_start: Any
    window_size: Any
    resample: bool  # train on a bootstrap sample

    def validation(self, size: int) -> tuple[jax.Array, jax.Array]:
        """(size,) positions, and which of them lie in the window."""
        offsets = jnp.arange(size, dtype=jnp.int32)
        return (self.window_start + offsets) % self.rows, offsets < self.window_size

    def batches(self, steps: jax.Array, size: int) -> jax.Array:
        """(steps, size) positions. Each epoch visits every training row once, in a new order."""
        count = self.rows - self.window_size
        epoch, batch = jnp.divmod(steps, -(-count // size))
        # An epoch's last batch is filled up from its first, more than once if rows are very few.
        places = _wrap(batch[:, None] * size + jnp.arange(size, dtype=jnp.int32) % count, count)
        return self.training(permute(places, count, self.key, epoch[:, None]))

    def training(self, places: jax.Array) -> jax.Array:
        """The positions at these places, from 0 to `rows - window_size`, of the training set."""
        if self.resample:
            salt = jax.random.bits(jax.random.fold_in(self.key, 1), (2,), jnp.uint32)
            drawn = _mix(_mix(places.astype(jnp.uint32) ^ salt[0]) + salt[1])
            places = (drawn >> 1).astype(jnp.int32) % (self.rows - self.window_size)
        return _wrap((self.window_start + self.window_size) % self.rows + places, self.rows)


def permute(places: jax.Array, count: Any, key: jax.Array, epoch: jax.Array) -> jax.Array:
    """Where a random permutation of `range(count)` sends `places`; each epoch has its own.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012). It needs no sort and no table.
    """

    def swap_or_not(places: jax.Array, salt: jax.Array) -> tuple[jax.Array, None]:
        secret = _mix(salt + _mix(epoch.astype(jnp.uint32)))
        pivot = (secret >> 1).astype(jnp.int32) % count
        partner = _wrap(pivot - places + count, count)
        coin = _mix(jnp.maximum(places, partner).astype(jnp.uint32) ^ secret) >> 31
        return jnp.where(coin == 1, partner, places), None

    return jax.lax.scan(swap_or_not, places, jax.random.bits(key, (ROUNDS,), jnp.uint32))[0]


def _wrap(values: jax.Array, count: Any) -> jax.Array:
    """`values % count` for values below `2 * count`, with no division."""
    return jnp.where(values < count, values, values - count)


def _mix(bits: jax.Array) -> jax.Array:
    """A uint32 hash: the finaliser of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)

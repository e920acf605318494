"""all-MiniLM-L6-v2 (Wang et al. 2020; Reimers and Gurevych 2019), a BERT encoder, in NNX.

Weights are a dict of arrays under the checkpoint's own names, and all sizes follow from them.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import constant

Checkpoint = Mapping[str, np.ndarray]
HEAD_WIDTH, EPSILON = 32, 1e-12
ROOM = 11.5  # packed tokens for each row of a batch, a little above CLINC150's mean


class Packing(NamedTuple):
    """A batch's real tokens end to end, so that the dense layers do no work on padding."""

    mask: jax.Array  # (rows, length)
    sources: jax.Array  # (room,) each packed token's index in the flattened batch
    places: jax.Array  # (rows, length) the inverse, for real tokens

    @classmethod
    def of(cls, mask: jax.Array, room: int) -> Self:
        (sources,) = jnp.nonzero(mask.ravel(), size=room)
        return cls(mask, sources, mask.cumsum().reshape(mask.shape) - 1)

    def pack(self, padded: jax.Array) -> jax.Array:
        return jax.lax.collapse(padded, 0, 2)[self.sources]

    def unpack(self, packed: jax.Array) -> jax.Array:
        return packed[self.places]


class Block(nnx.Module):
    """One transformer layer. With a `rank`, each of its dense layers has a LoRA adapter."""

    def __init__(self, weights: Checkpoint, name: str, rank: int, rngs: nnx.Rngs):
        def dense(part: str) -> nnx.Linear:
            kernel, bias = weights[f"{name}.{part}.weight"].T, weights[f"{name}.{part}.bias"]
            layer = functools.partial(nnx.LoRALinear, lora_rank=rank) if rank else nnx.Linear
            initial = {"kernel_init": constant(kernel), "bias_init": constant(bias)}
            return layer(*kernel.shape, **initial, rngs=rngs)

        self.query, self.key = dense("attention.self.query"), dense("attention.self.key")
        self.value, self.merge = dense("attention.self.value"), dense("attention.output.dense")
        self.up, self.down = dense("intermediate.dense"), dense("output.dense")
        self.attention_norm = _norm(weights, f"{name}.attention.output", rngs)
        self.output_norm = _norm(weights, f"{name}.output", rngs)

    def __call__(self, h: jax.Array, packing: Packing) -> jax.Array:
        """(room, width) -> the same."""
        query, key, value = (
            packing.unpack(layer(h).reshape(len(h), -1, HEAD_WIDTH))
            for layer in (self.query, self.key, self.value)
        )
        attended = nnx.dot_product_attention(query, key, value, mask=packing.mask[:, None, None])
        h = self.attention_norm(h + self.merge(packing.pack(attended).reshape(h.shape)))
        return self.output_norm(h + self.down(nnx.gelu(self.up(h), approximate=False)))


class MiniLM(nnx.Module):
    """The encoder, with adapters of this `rank` in its last `adapted` layers."""

    def __init__(self, weights: Checkpoint, rngs: nnx.Rngs, adapted: int = 0, rank: int = 8):
        def table(name: str) -> nnx.Param:
            return nnx.Param(jnp.asarray(weights[f"embeddings.{name}_embeddings.weight"]))

        self.words, self.positions, self.types = map(table, ("word", "position", "token_type"))
        self.norm = _norm(weights, "embeddings", rngs)
        depth = sum(name.endswith("query.weight") for name in weights)
        blocks = [
            Block(weights, f"encoder.layer.{i}", rank if i >= depth - adapted else 0, rngs)
            for i in range(depth)
        ]
        self.lower = nnx.List(blocks[: depth - adapted])
        self.upper = nnx.List(blocks[depth - adapted :])

    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        """(rows, length) tokens, and True for the real ones -> (rows, width) unit vectors."""
        # In two calls, since members share a `cond` only if all of it is frozen.
        h = _through(self.lower, self.embed(ids), mask)
        return pool(_through(self.upper, h, mask), mask)

    def embed(self, ids: jax.Array) -> jax.Array:
        """(rows, length, width) what the first layer reads."""
        return self.norm(self.words[ids] + self.types[0] + self.positions[: ids.shape[1]])


def pool(h: jax.Array, mask: jax.Array) -> jax.Array:
    """(rows, length, width) -> (rows, width), the direction of the real tokens' mean."""
    return unit(h.sum(axis=1, where=mask[..., None]))


def unit(vectors: jax.Array, axis: int = -1) -> jax.Array:
    return vectors * jax.lax.rsqrt((vectors**2).sum(axis, keepdims=True) + EPSILON)


def _norm(weights: Checkpoint, name: str, rngs: nnx.Rngs) -> nnx.LayerNorm:
    scale, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
    initial = {"scale_init": constant(scale), "bias_init": constant(bias)}
    return nnx.LayerNorm(len(scale), epsilon=EPSILON, **initial, rngs=rngs)


def _through(blocks: Sequence[Block], h: jax.Array, mask: jax.Array) -> jax.Array:
    """(rows, length, width) -> the same. A batch that overflows the usual room gets more."""

    def within(room: int) -> jax.Array:
        packing = Packing.of(mask, room)
        packed = packing.pack(h)
        for block in blocks:
            packed = block(packed, packing)
        return packing.unpack(packed)

    if not blocks:
        return h
    usual = int(ROOM * len(mask)) + mask.shape[1]
    if usual >= mask.size:
        return within(mask.size)
    # Without the checkpoint, every training step would fill the larger branch's residuals.
    overflow = jax.checkpoint(lambda: within(mask.size))
    return jax.lax.cond(mask.sum() <= usual, lambda: within(usual), overflow)

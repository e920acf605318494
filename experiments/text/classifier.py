"""Intents from MiniLM's features, by a small head with cosine logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from experiments.text.minilm import MiniLM, pool, unit


class Head(nnx.Module):
    """Dropout, a hidden layer, and `scale` times the cosine to each class's vector.

    Such logits are bounded, and are all small for a query that is like no class.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        dropout: float = 0.4,
        width: int = 512,
        scale: float = 18.0,
    ):
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.hidden = nnx.Linear(inputs, width, rngs=rngs)
        self.kernel = nnx.Param(rngs.normal((width, outputs)) / width**0.5)
        self.scale = scale

    def __call__(self, features: jax.Array) -> jax.Array:
        h = nnx.relu(self.hidden(self.dropout(features)))
        return unit(h) @ unit(self.kernel[...], axis=0) * self.scale


class Classifier(nnx.Module):
    """`weights` is the encoder's NPZ file. With `adapted`, so many of its layers have adapters."""

    def __init__(
        self,
        inputs: dict,
        outputs: int,
        rngs: nnx.Rngs,
        weights: str,
        adapted: int = 0,
        rank: int = 8,
        dropout: float = 0.4,
    ):
        self.encoder = MiniLM(_load(weights), rngs, adapted, rank)
        self.head = Head(2 * self.encoder.words.shape[1], outputs, rngs, dropout)

    def __call__(self, x: dict) -> jax.Array:
        ids, mask = x["ids"], x["mask"]
        # The bag of words keeps small words, such as "when" or "not", that the sentence loses.
        words, sentence = pool(self.encoder.embed(ids), mask), self.encoder(ids, mask)
        return self.head(jnp.hstack([words, sentence]) * words.shape[1] ** 0.5)


@functools.cache  # A fit builds the network many times.
def _load(path: str) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)

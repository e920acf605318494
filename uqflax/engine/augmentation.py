"""What training does to a batch before the network sees it. Held-out rows are left as they are."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.engine.task import Batch, Recipe
from uqflax.errors import InputError
from uqflax.likelihoods import Categorical


def training_batch(recipe: Recipe, batch: Batch, key: jax.Array) -> Batch:
    """Crops and flips, then the user's augmentation, then label smoothing."""
    training = recipe.training
    if training.crop or training.flip:
        move = functools.partial(crop_and_flip, key=key, crop=training.crop, flip=training.flip)
        has_pixels = batch.y.ndim > 2  # Each pixel's target moves with it.
        batch = batch._replace(x=move(batch.x), y=move(batch.y) if has_pixels else batch.y)
    if training.augment:
        batch = _augmented(recipe, batch, jax.random.fold_in(key, 2))  # Crops take 0 and 1.
    if (share := training.label_smoothing) is not None:
        y = _changeable(recipe, batch.y, "label_smoothing")
        batch = batch._replace(y=(1 - share) * y + share * y.mean(axis=-1, keepdims=True))
    return batch


def with_soft_labels(recipe: Recipe, batch: Batch) -> Batch:
    """Classes as (rows, ..., classes) probabilities, which is how a user's functions get them."""
    if not recipe.likelihood.is_classification:
        return batch
    return batch._replace(y=Categorical().soft_labels(batch.y, recipe.targets))


def crop_and_flip(images: jax.Array, key: jax.Array, crop: int, flip: bool) -> jax.Array:
    """Random shifts and mirror images of (rows, height, width, channels) images.

    Each moves by up to `crop` pixels each way, repeating its edge. With `flip`, half are mirrored.
    """
    rows, height, width, _ = images.shape
    shift_key, flip_key = jax.random.split(key)
    down, right = jax.random.randint(shift_key, (2, rows, 1), -crop, crop + 1)
    lines = jnp.clip(jnp.arange(height) + down, 0, height - 1)
    columns = jnp.clip(jnp.arange(width) + right, 0, width - 1)
    if flip:
        columns = jnp.where(
            jax.random.bernoulli(flip_key, 0.5, (rows, 1)), columns[:, ::-1], columns
        )
    return jax.vmap(lambda image, i, j: image[i][:, j])(images, lines, columns)


def _augmented(recipe: Recipe, batch: Batch, key: jax.Array) -> Batch:
    given = with_soft_labels(recipe, batch)
    # A copy of the dicts, which the function may change in place.
    made = recipe.training.augment(jax.tree.map(lambda array: array, given), key)
    structure: Any = jax.tree.structure(given)
    if structure != jax.tree.structure(made):
        raise InputError(
            "augment must return a batch with the arrays of the one that it is given, as "
            "batch._replace(x=...) does."
        )
    changes_targets = made.y is not given.y
    made = jax.tree.map_with_path(_like, given, made)
    y = _changeable(recipe, made.y, "An augment that changes y") if changes_targets else batch.y
    return made._replace(y=y)


def _like(path: tuple, given: jax.Array, made: Any) -> jax.Array:
    made, name = jnp.asarray(made), f"batch{jax.tree_util.keystr(path)}"
    if made.shape != given.shape:
        raise InputError(f"augment gave {name} the shape {made.shape}. Keep it {given.shape}.")
    if jnp.issubdtype(made.dtype, jnp.floating) and not jnp.issubdtype(given.dtype, jnp.floating):
        raise InputError(
            f"augment turned {name} from {given.dtype} into {made.dtype}. Ids and masks cannot be "
            "blended: leave them as they are, or round them."
        )
    return made.astype(given.dtype)


def _changeable(recipe: Recipe, y: jax.Array, what: str) -> jax.Array:
    """`y` as values that may be blended, if this fit can train on such."""
    likelihood, method = recipe.likelihood, recipe.method
    if method.kind == "approximation":
        raise InputError(
            f"{what} would have {type(method).__name__} approximate the posterior of other "
            "targets than yours. Leave it out, or use an ensemble."
        )
    if isinstance(likelihood, Categorical):
        return likelihood.soft_labels(y, recipe.targets)
    if np.any(likelihood.support.discrete):
        raise InputError(
            f"{what} could leave the {likelihood.support} that {likelihood.subject} "
            "takes. Augment x alone."
        )
    return y

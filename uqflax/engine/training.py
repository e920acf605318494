"""The options of training by gradient descent, and the optimiser that they describe."""

import contextlib
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from uqflax.errors import InputError
from uqflax.factories import Deferred, Factory, as_factory, importing
from uqflax.options import Options, option

OPTAX = {name: getattr(optax, name) for name in optax.__all__ if name in vars(optax)}
OPTAX["muon"] = optax.contrib.muon
DEFAULT_LEARNING_RATE, IMAGE_LEARNING_RATE = 5e-3, 3e-3
WARM_UP = 0.02  # share of the steps
MAX_VALIDATION_ROWS = 2048
FUNCTIONS = "optimizer", "schedule", "augment", "metrics"  # the options that may be a user's code


def _from_optax(given: Any) -> Factory:
    module, name = getattr(given, "__module__", ""), getattr(given, "__qualname__", "")
    is_schedule = module.startswith("optax") and "<locals>" in name
    if is_schedule or isinstance(given, optax.GradientTransformation):
        raise InputError(
            "Give Optax's factory, and not what it returns: optax.adam, or "
            "functools.partial(optax.cosine_decay_schedule, init_value=0.01, decay_steps=1000)."
        )
    return as_factory(given, OPTAX)


class Training(Options):
    """How each member is trained. `resolve` fills in the options that are left at None."""

    steps: int | None = option(
        None,
        "Most optimiser steps. Default: grows with the rows.",
        at_least=1,
        at_most=10**9,
        traced=True,
    )
    batch_size: int | None = option(None, "Rows a step. Default: grows with the rows.", at_least=1)
    learning_rate: float | None = option(
        None, f"Peak of a warm-up and cosine decay. Default: {DEFAULT_LEARNING_RATE}.", above=0
    )
    schedule: Any = option(
        None,
        "An Optax schedule in place of that, as in 'linear_schedule(init_value=0.01, ...)'.",
        convert=_from_optax,
    )
    optimizer: Any = option(
        "adamw", "An Optax optimiser, as in 'sgd(momentum=0.9)'.", convert=_from_optax
    )
    weight_decay: float | None = option(
        None, "For optimisers that have it. Default: 60 / rows, at most 0.1.", at_least=0
    )
    clip_norm: float | None = option(1.0, "Largest norm of a member's gradient.", above=0)
    validation_fraction: float = option(
        0.1,
        "Each member's own share of the training rows to stop early on; 0 keeps the last weights.",
        at_least=0,
        at_most=0.5,
    )
    patience: int | None = option(
        30, "Validations with no new best before a member stops; None never stops.", at_least=1
    )
    check_every: int | None = option(
        None, "Steps between validations. Default: 20 to 500.", at_least=1, at_most=10_000
    )
    crop: int = option(0, "Shift training images by up to this many pixels.", at_least=0)
    flip: bool = option(False, "Mirror half of the training images, left to right.")
    precision: str = option(
        "default",
        "Of training. default lets GPUs multiply in TF32, and TPUs in bfloat16; "
        "bfloat16 also keeps activations in it. Weights keep their precision.",
        choices=("default", "high", "highest", "bfloat16"),
    )
    trainable: tuple[str, ...] = option(
        (),
        "Patterns of the weights that members own, as in 'head.*'. The rest are frozen and shared. "
        "Default: all.",
        omit_default=True,
    )
    augment: Any = option(
        None,
        "A JAX function (batch, key) -> batch for training, as in 'my_module.mixup(alpha=0.2)'.",
        convert=as_factory,
        omit_default=True,
    )
    label_smoothing: float | None = option(
        None,
        "The share of each training label that is spread evenly over the classes.",
        at_least=0,
        below=1,
        omit_default=True,
    )
    ema: float | None = option(
        None,
        "The decay a step of a moving average of the weights, which is validated and kept.",
        at_least=0,
        at_most=0.999_999,  # float32 resolves little more.
        omit_default=True,
    )
    accumulate: int = option(
        1,
        "Split each batch into this many parts and add up their gradients, to save memory.",
        at_least=1,
        omit_default=True,
    )
    metrics: Any = option(
        None,
        "A JAX function (outputs, batch) -> dict of values by row, whose means are logged.",
        convert=as_factory,
        omit_default=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(label_smoothing=self.label_smoothing or None)  # 0 suits every fit.
        if self.schedule and self.learning_rate:
            raise InputError("A schedule sets the learning rate. Give only one of the two.")
        if self.weight_decay is not None and not self._takes_weight_decay():
            raise InputError(f"{self.optimizer.text(OPTAX)} cannot also be given weight_decay.")
        if "learning_rate" in self.optimizer.arguments:
            raise InputError("Give learning_rate as an option of its own, not to the optimizer.")
        rate = next(iter(self.optimizer.parameters), "")
        if self.optimizer.function.__module__.startswith("optax") and "learning_rate" not in rate:
            raise InputError(f"{self.optimizer.text(OPTAX)} is no optimiser. Try adam or sgd.")
        for factory, leading in ((self.optimizer, [1.0]), (self.schedule, [])):
            if factory and not factory.accepts(*leading):
                names = ", ".join(list(factory.parameters)[len(leading) :])
                raise InputError(f"{factory.text(OPTAX)} has wrong arguments. It takes: {names}.")
        for name, arguments in (("augment", ("batch", "key")), ("metrics", ("outputs", "batch"))):
            function = getattr(self, name)
            if function and not (isinstance(function, Deferred) or function.accepts(*arguments)):
                raise InputError(
                    f"{name} must take ({', '.join(arguments)}) besides the arguments given, "
                    f"and {function.text()} does not."
                )

    @classmethod
    def from_json(cls, saved: dict[str, Any], is_trusted: bool = False) -> Self:
        """Prediction calls none of the functions that these options name, so none is imported."""
        decays = saved["weight_decay"] is not None
        signature: Any = (lambda rate=0, weight_decay=0: None) if decays else (lambda rate=0: None)

        def deferred(text: str) -> Any:
            with contextlib.suppress(InputError), importing(False):
                return as_factory(text, OPTAX)
            return Deferred(signature, saved=text, known=OPTAX, is_trusted=is_trusted)

        return cls(**saved | {name: deferred(saved[name]) for name in FUNCTIONS if saved.get(name)})

    def resolve(self, rows: int, images: bool = False, step_factor: int = 1) -> Self:
        """These options with every default resolved, for a task with this many training rows."""
        if images:  # A step costs far more than on a table: about five epochs of small batches.
            steps, batch_size = 1000 * min(math.ceil(5 * rows / 64_000), 32), 64
            rate, decay = IMAGE_LEARNING_RATE, 0.1
        else:
            steps = 1000 * _power_of_two(math.sqrt(rows) / 4, 2, 32)
            batch_size = _power_of_two(math.sqrt(rows), 64, 512)
            # Like a prior, weight decay should count for less as the rows grow.
            rate, decay = DEFAULT_LEARNING_RATE, float(f"{min(60 / rows, 0.1):.2g}")
        steps = self.steps or step_factor * steps
        # A small table is overfitted within 100 steps, so look more often.
        check_every = min(max(steps // 100, 100), 500) if rows >= 400 else 20
        decays = self._takes_weight_decay() and self.weight_decay is None
        return self.replace(
            steps=steps,
            batch_size=min(self.batch_size or batch_size, rows - self.validation_rows(rows)),
            check_every=self.check_every or check_every,
            learning_rate=None if self.schedule else self.learning_rate or rate,
            weight_decay=decay if decays else self.weight_decay,
        )

    @property
    def rows_at_once(self) -> int:
        """Of a batch, or of its largest part."""
        assert self.batch_size
        return math.ceil(self.batch_size / self.accumulate)

    def validation_rows(self, rows: int) -> int:
        """How many of a task's training rows each member keeps for early stopping."""
        return min(math.ceil(round(self.validation_fraction * rows, 6)), MAX_VALIDATION_ROWS)

    def rate_at(self, step: jax.Array) -> jax.Array:
        """The learning rate at a step, which counts from 0."""
        if self.schedule:
            return jnp.asarray(self.schedule()(step), jnp.float32)
        assert self.steps is not None and self.learning_rate is not None
        done = (step.astype(jnp.float32) + 0.5) / self.steps
        shape = jnp.minimum(done / WARM_UP, 1) * (1 + jnp.cos(jnp.pi * done)) / 2
        return self.learning_rate * shape

    def transformation(self, rate: float | jax.Array) -> optax.GradientTransformationExtraArgs:
        """Gradient clipping, then the optimiser, at one learning rate."""
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        return optax.chain(optax.stateless(self._clip), self.optimizer(rate, **decay))

    def _clip(self, gradient: Any, _: Any) -> Any:
        if self.clip_norm is None:
            return gradient
        # One scalar product fuses into the optimiser, where Optax's own clipping costs a pass.
        factor = jnp.minimum(1, self.clip_norm / optax.tree.norm(gradient))
        return jax.tree.map(lambda array: factor.astype(array.dtype) * array, gradient)

    def _takes_weight_decay(self) -> bool:
        optimizer = self.optimizer
        return "weight_decay" in optimizer.parameters and "weight_decay" not in optimizer.arguments


def _power_of_two(value: float, low: int, high: int) -> int:
    return min(max(2 ** round(math.log2(value)), low), high)

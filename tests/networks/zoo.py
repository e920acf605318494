"""Modules as researchers write them. Each runs under `nnx.jit`, on (rows, 2) inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


class Plain(nnx.Module):
    def __init__(self, inputs, outputs, rngs, **dtypes):
        self.first = nnx.Linear(inputs, 8, rngs=rngs, **dtypes)
        self.last = nnx.Linear(8, outputs, rngs=rngs, **dtypes)
        self.extend(rngs)

    def extend(self, rngs):
        pass

    def middle(self, h):
        return h

    def __call__(self, x):
        return self.last(self.middle(nnx.tanh(self.first(x))))


class Constants(Plain):
    def extend(self, rngs):
        self.gain, self.order = jnp.ones(8), np.arange(8)[::-1]
        self.features = rngs.normal((8, 8)) / 3
        self.key = rngs()
        self.by_name = nnx.Dict({"layer/bias": nnx.Param(jnp.zeros(8))})

    def middle(self, h):
        h = self.gain * h[:, self.order] @ self.features + self.by_name["layer/bias"]
        return h + jax.random.normal(self.key, (8,))


class Computed(Plain):
    """It needs the values of its constants while it is built."""

    def extend(self, rngs):
        width = int(jnp.prod(jnp.array([2, 4])))
        self.inner = nnx.Linear(width, width, rngs=rngs)

    def middle(self, h):
        return self.inner(h)


class Enclosed(Plain):
    def extend(self, rngs):
        half = jnp.sqrt(0.25)
        self.middle = lambda h: half * h


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.gain = nnx.Linear(8, 8, rngs=rngs), jnp.full(8, 0.3)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, h):
        return h + self.gain * self.dropout(nnx.tanh(self.linear(h)))


class Scanned(Plain):
    def extend(self, rngs):
        self.blocks = nnx.split_rngs(splits=2)(nnx.vmap(lambda rngs: Block(rngs)))(rngs)

    def middle(self, h):
        step = nnx.remat(lambda h, block: block(h))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(h, self.blocks)


class Frozen(Plain):
    def extend(self, rngs):
        self.trunk = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, use_running_average=True, rngs=rngs)

    def middle(self, h):
        return h + self.norm(jax.lax.stop_gradient(self.trunk(h)))


class Spectral(Plain):
    def extend(self, rngs):
        self.filter = nnx.Param(1 + 0.1 * rngs.normal((5,), jnp.complex64))

    def middle(self, h):
        return jnp.fft.irfft(jnp.fft.rfft(h) * self.filter[...])


class Count(nnx.Variable):
    pass


class Stateful(Plain):
    def extend(self, rngs):
        self.calls, self.gain = Count(0), nnx.Param(1.0)
        self.codes = nnx.Param(jnp.arange(8, dtype=jnp.int8))
        self.train = True

    def middle(self, h):
        self.calls.set_value(self.calls.get_value() + 1)
        return self.gain.get_value() * h + self.codes[...] / 8


class Tied(Plain):
    def extend(self, rngs):
        self.up, self.down = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.down.kernel, self.again = self.up.kernel, self.up

    def middle(self, h):
        return h + self.again(nnx.tanh(self.down(nnx.tanh(self.up(h)))))


class Recurrent(Plain):
    def extend(self, rngs):
        self.rnn = nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs))
        self.attend = nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, decode=False, rngs=rngs)

    def middle(self, h):
        return h + self.attend(self.rnn(h.reshape(-1, 2, 4))).reshape(-1, 8)


class Adapted(Plain):
    def extend(self, rngs):
        self.lora = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        self.spectral = nnx.SpectralNorm(nnx.Linear(8, 8, rngs=rngs), rngs=rngs)
        self.normed = nnx.WeightNorm(nnx.Linear(8, 8, rngs=rngs), rngs=rngs)

    @nnx.jit
    def middle(self, h):
        return self.lora(h) + self.spectral(h) + self.normed(h)


@jax.custom_vjp
def same(h):
    return h


same.defvjp(lambda h: (h, None), lambda _, slope: (slope,))


class OwnGradient(Plain):
    def middle(self, h):
        self.sow(nnx.Intermediate, "features", h)
        return same(h)


class Everything(Plain):
    """One network with most of the above, so that each method is compiled only once."""

    def __init__(self, inputs, outputs, rngs):
        super().__init__(inputs, outputs, rngs, param_dtype=jnp.bfloat16)

    def extend(self, rngs):
        self.features = rngs.normal((8, 8)) / 3
        self.dropout = nnx.Dropout(0.05, rngs=rngs)
        Frozen.extend(self, rngs)
        Spectral.extend(self, rngs)

    def middle(self, h):
        return self.dropout(Spectral.middle(self, Frozen.middle(self, h + h @ self.features)))

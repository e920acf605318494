import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from jax import lax
from scipy import special

import uqflax as uq
from uqflax.to_onnx import translate

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 2, 3, 4))
W = RNG.normal(size=(3, 4, 2))


def run(function, x):
    row = {"x": jax.ShapeDtypeStruct(x.shape[1:], x.dtype)}
    graph = translate(lambda x: {"y": function(x)}, row)
    onnx.checker.check_model(graph, full_check=True)
    return onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": x})[0]


def convolved(x):
    kernel, layout = np.float32(W[:2, :2, :, None] * W[0, :, 0]), ("NHWC", "HWIO", "NHWC")
    options = {"dimension_numbers": layout, "feature_group_count": 2}
    return lax.conv_general_dilated(jnp.float32(x[None]), kernel, (1, 2), "SAME", **options)


def scanned(x):
    last, steps = lax.scan(lambda c, a: (c * a[0] + a[1], c + 1), x[0], (x, W.T.mT), reverse=True)
    return steps + last


CASES = {
    "weights on the right": lambda x: jnp.einsum("abc,bcd->bad", x, W),
    "weights on the left": lambda x: lax.dot_general(W, x, (((1,), (2,)), ((0,), (1,)))),
    "no weights": lambda x: jnp.einsum("abc,dbc->bad", x, x**3),
    "a scalar": lambda x: x.sum() * W + x.max() / x.min(),
    "a constant": lambda x: jnp.sin(W),
    "convolution": convolved,
    "pooling": lambda x: nnx.max_pool(x, (2, 2), (1, 2), "SAME") + nnx.avg_pool(x, (2, 2)).sum(),
    "scan": scanned,
    "branch": lambda x: lax.switch(x[0, 0, :3].argmax(), [jnp.sin, jnp.cos, jax.nn.gelu], x),
    "embedding": lambda x: jnp.take(W, (2 * x).astype(int), axis=1),
    "picking": lambda x: jnp.take_along_axis(x, x.argmin(1, keepdims=True), 1),
    "moving": lambda x: jnp.tile(jnp.pad(x[::-1, 1:, ::2], 1), 2).at[1, :2].set(x[0, 0, 0]),
    "adding": lambda x: jnp.diagonal(x.at[1].add(x[0]), 0, 1, 2),
    "order": lambda x: jnp.sort(x, axis=1).cumsum(2).round(),
    "logic": lambda x: jnp.where(x > 0, x > 1, x != -1).all(0) ^ jnp.isfinite(jnp.log(x)).any(0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_equals_vmap(name):
    with jax.enable_x64(True):
        expected = np.asarray(jax.jit(jax.vmap(CASES[name]))(X))
    found, tolerance = run(CASES[name], X), 1e-5 if name == "convolution" else 1e-12
    np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


@pytest.mark.parametrize(
    ("primitive", "exact"),
    [
        (lax.asinh, np.arcsinh),
        (lax.cosh, np.cosh),
        (lax.erf, special.erf),
        (lax.erfc, special.erfc),
        (lax.expm1, np.expm1),
        (lax.lgamma, special.gammaln),
        (lax.log1p, np.log1p),
        (lax.logistic, special.expit),
        (lax.sinh, np.sinh),
    ],
)
def test_functions_that_onnxruntime_lacks_keep_float64(primitive, exact):
    sizes = np.r_[np.geomspace(1e-20, 25.5, 300), 1e34, 1e200, np.inf, np.nan]
    x = np.r_[sizes, 0, -sizes[:300]]
    with np.errstate(all="ignore"):
        expected = exact(x)
    floor = 1e-12 if exact in (special.erf, special.gammaln) else 1e-300
    np.testing.assert_allclose(run(primitive, x), expected, 1e-12, floor)


def test_dead_code_and_constants_need_no_rule():
    def function(x):
        jnp.fft.fft(x)
        return x + special.digamma(2.5) - lax.digamma(2.5)

    np.testing.assert_allclose(run(function, X), X, atol=1e-12)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.fft.fft(x).real, "in complex128"),
        (lax.digamma, "'digamma', which"),
        (lambda x: lax.while_loop(lambda a: a.sum() < 9, jnp.exp, x), "'while'"),
        (lambda x: x.ravel()[x.argmax()], "'dynamic_slice' at places that depend on the inputs"),
        (lambda x: x.astype(jnp.bfloat16), "in bfloat16"),
    ],
)
def test_the_rest_is_refused_by_name(function, message):
    with pytest.raises(uq.InputError, match=message):
        run(function, X)

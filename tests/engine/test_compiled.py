"""What the layout and the precision do to the training block, and what they leave alone."""

import re

import jax
import numpy as np
import pytest

import uqflax as uq
from tests.model.host import SHORT, outcome
from tests.own import Normalised
from tests.small import curve, fit
from uqflax.engine import loop
from uqflax.engine.loop import compile_program

COLLECTIVE = r"\b(all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(-start)?\("


@pytest.fixture
def lowered(monkeypatch):
    """The first block of each stage, lowered."""
    blocks = []

    def recording(program, mesh):
        functions = compile_program(program, mesh)

        def advance(*arguments):
            if arguments[4][0] == 0:
                blocks.append(functions.advance.lower(*arguments))
            return functions.advance(*arguments)

        return functions._replace(advance=advance)

    monkeypatch.setattr(loop, "compile_program", recording)
    return blocks


def test_the_replica_axis_needs_no_collective(lowered):
    fit(*curve())
    assert not re.search(COLLECTIVE, lowered[0].compile().as_text())


@pytest.mark.skipif(jax.device_count() == 1, reason="needs several devices")
@pytest.mark.slow
def test_batch_norm_and_dropout_are_as_on_one_device_under_a_data_axis(lowered):
    own = {"network": Normalised, "method": uq.Ensemble(members=2)}
    # Adam would magnify the rounding in the bias before BatchNorm, whose gradient is 0.
    own["training"] = SHORT["training"].replace(optimizer="sgd", batch_size=30)
    spread = fit(*curve(), **own, hardware=uq.Hardware(data_axis=jax.device_count()))
    assert re.search(COLLECTIVE, lowered[0].compile().as_text())
    alone = fit(*curve(), **own)
    np.testing.assert_allclose(outcome(spread), outcome(alone), rtol=1e-4)
    np.testing.assert_allclose(spread.history.training_loss, alone.history.training_loss, 1e-4)


def test_stages_that_fit_in_memory_equal_one_pass(lowered):
    many = SHORT | {"method": uq.Ensemble(members=7)}
    staged = fit(*curve(), **many, hardware=uq.Hardware(memory_gb=1.2e-4))
    assert len(lowered) > 1
    whole = fit(*curve(), **many, hardware=uq.Hardware(chunk=1))
    np.testing.assert_allclose(outcome(staged), outcome(whole), rtol=1e-5)
    np.testing.assert_allclose(staged.history.astype(float), whole.history.astype(float), 1e-4)


def test_bfloat16_multiplies_in_it_and_keeps_float32_weights(lowered):
    short = SHORT["training"].replace(precision="bfloat16", validation_fraction=0)
    model = fit(*curve(), training=short)
    products = re.findall(r"dot_general.*: \((.*)\)", lowered[0].as_text())
    assert products and all(operands.count("bf16") == 2 for operands in products)
    assert {a.dtype.name for a in jax.tree.leaves(model.predictor.draws.arrays)} == {"float32"}
    x, y = curve(seed=1)
    assert np.std(model.predict(x).mean - y) < 1.5  # The noise has sd 1.

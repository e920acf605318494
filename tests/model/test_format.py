"""Every later version must open the runs in format_N/, and predict as they did.

Freeze one for a new format with: python -m tests.model.test_format
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests.small import ROWS, fit, table
from uqflax.model.run_files import FORMAT

HERE = Path(__file__).parent


class Masked(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.embed = nnx.Embed(8, outputs, rngs=rngs)

    def __call__(self, x):
        return (self.embed(x["ids"]) * x["mask"][..., None]).sum(axis=1)


def tokens(rows, seed):
    rng = np.random.default_rng(seed)
    x = {"mask": rng.random((rows, 6)) < 0.8, "ids": rng.integers(0, 8, (rows, 6), np.int32)}
    return x, (x["ids"] * x["mask"]).sum(axis=1) + rng.normal(size=rows)


def answers(model):
    rows = table(5, seed=1) if model.schema.is_table else tokens(5, seed=1)[0]
    p, (lower, upper) = model.predict(rows), model.interval(rows, coverage=0.9)
    found = {"mean": p.mean, "std": p.std, "lower": lower, "upper": upper}
    if p.joint is not None:
        found |= {"sum": p.std_of_sum(np.ones(p.targets)), "epistemic": p.epistemic_std}
    return found


def freeze(model, directory):
    evaluation = dataclasses.replace(model.evaluation, saved_report="")
    dataclasses.replace(model, evaluation=evaluation).save(directory)
    for marker in directory.rglob("commit_success.txt"):  # Orbax writes its absolute path there.
        marker.write_text("Checkpoint commit was successful\n")
    (directory / ".lock").unlink()
    expected = {name: np.asarray(values).tolist() for name, values in answers(model).items()}
    (directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def assert_predicts_as_it_did(directory, **own_code):
    expected = json.loads((directory / "expected.json").read_text())
    for name, values in answers(uq.load(directory, **own_code)).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_frozen_run_opens_and_predicts_as_it_did(version):
    assert_predicts_as_it_did(HERE / f"format_{version}")


@pytest.mark.parametrize("version", range(3, FORMAT + 1))
def test_a_frozen_run_on_a_dict_of_inputs_does_too(version):
    assert_predicts_as_it_did(HERE / f"format_{version}_dict", network=Masked)


@pytest.mark.parametrize("version", range(4, FORMAT + 1))
def test_a_frozen_stack_does_too(version):
    assert_predicts_as_it_did(HERE / f"format_{version}_stack")


@pytest.mark.parametrize("version", range(4, FORMAT + 1))
def test_frozen_curves_do_too(version):
    assert_predicts_as_it_did(HERE / f"format_{version}_curves")


def curves():
    rows = table()
    y = np.sin(np.outer(rows.radius, np.linspace(1, 2, 16)))
    return fit(rows.drop(columns="energy"), y, scaling=uq.Scaling(reduce=3), noiseless=True)


def stack():
    """With all that an effort's candidates may have."""
    shared = {"members": 2, "support": "0:", "likelihood": "mixture(objective='crps')"}
    candidates = {
        "bent": shared | {"network": "mlp(width=8, gates=True)", "unskew": True},
        "coded": shared | {"network": "mlp(width=8, pieces=4)", "whiten": True},
        "logged": shared | {"network": "mlp(width=8)", "log_targets": "energy"},
    }
    rows = table()
    rows = rows.assign(radius=rows.radius**9, energy=rows.energy - 35)
    method, splits = uq.Stack(candidates=candidates), uq.Splits(folds=2)
    return fit(rows, "energy", method=method, network=None, splits=splits)


if __name__ == "__main__":
    freeze(fit(table(), "energy"), HERE / f"format_{FORMAT}")
    freeze(stack(), HERE / f"format_{FORMAT}_stack")
    freeze(curves(), HERE / f"format_{FORMAT}_curves")
    freeze(fit(*tokens(ROWS, seed=0), network=Masked), HERE / f"format_{FORMAT}_dict")

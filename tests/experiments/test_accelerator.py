import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments.speed.agreement import CASES, Outcome, agreement
from uqflax.methods import METHODS

ROOT = Path(__file__).parents[2]
BY_SEED = [Outcome(*each) for each in np.random.default_rng(0).normal(size=(6, 2, 256))]
FIRST, FRESH = BY_SEED[0], BY_SEED.pop()
# The workers import this file too. Each fault acts only in the one that has several devices.
PLANTED = """
import os, time
import jax
from absl import app
from experiments.speed import accelerator, agreement, workloads
from uqflax.engine.training import Training
from uqflax.model.predictor import Predictor

def plant(owner, name, fault):
    true = getattr(owner, name)
    def planted(*args):
        return fault(true(*args)) if jax.device_count() > 1 else true(*args)
    setattr(owner, name, planted)

workloads.WORKLOADS["small"] = workloads.WORKLOADS["small"]._replace(members=2, depth=1, steps=500)
{}
if __name__ == "__main__":
    app.run(accelerator.main)
"""


def holds(case, loaded=FIRST, trained=FIRST):
    return agreement(case, BY_SEED, loaded, trained).holds


def test_the_limits():
    assert set(CASES) > set(METHODS)
    rounded = Outcome(*np.add(FIRST, 1e-4))
    assert holds("ensemble", rounded, rounded)
    one_row = FIRST._replace(log_density=FIRST.log_density + 0.01 * (np.arange(256) == 7))
    assert not holds("mcmc", loaded=one_row)
    assert holds("mcmc", trained=FRESH) and not holds("ensemble", trained=FRESH)
    assert not holds("mcmc", trained=FIRST._replace(log_spread=FIRST.log_spread - 4))
    for field in Outcome._fields:
        assert not holds("mcmc", trained=FIRST._replace(**{field: np.full(256, np.nan)}))


def check(tmp_path, fault, *flags):
    """The exit status, what it printed, and the cells of the ensemble's row."""
    (script := tmp_path / "check.py").write_text(PLANTED.format(fault))
    command = ["env", f"PYTHONPATH={ROOT}", "JAX_PLATFORMS=cpu", sys.executable, script]
    done = subprocess.run([*command, "--cases=ensemble", *flags], capture_output=True, text=True)
    row = re.search(r"^\| ensemble \| (.*) \|$", done.stdout, re.M)
    assert row, done.stderr
    return done.returncode, done.stdout, row[1].split(" | ")


@pytest.mark.slow
def test_with_no_accelerator_it_says_so_and_several_devices_agree_with_one(tmp_path):
    status, printed, (*_, result) = check(tmp_path, "", "--workloads=small")
    assert (status, result) == (0, "agrees")
    assert "NO ACCELERATOR" in printed and re.search(r"^\| small \|.*\d \|$", printed, re.M)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "over"),
    [
        ("plant(Predictor, '_with_offsets', lambda outputs: outputs * 1.001)", [True, False]),
        ("plant(Training, 'rate_at', lambda rate: rate * 0.8)", [False, True]),
    ],
    ids=["prediction", "training"],
)
def test_a_planted_disagreement_fails(tmp_path, fault, over):
    status, _, (*cells, result) = check(tmp_path, fault, "--workloads=")
    assert (status, result) == (1, "DISAGREES")
    figures = [cell.rstrip(")").split(" (at most ") for cell in cells]
    assert [float(found) > float(limit) for found, limit in figures] == over


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "seconds", "expected"),
    [("time.sleep(1e6)", 40, "out of time"), ("os._exit(1)", 500, "FAILED: BrokenProcessPool")],
)
def test_a_device_that_hangs_or_crashes_fails(tmp_path, fault, seconds, expected):
    fault = f"plant(agreement, 'outcome', lambda _: {fault})"
    status, printed, (*_, result) = check(tmp_path, fault, f"--seconds={seconds}")
    assert status == 1 and result.startswith(expected) and "NOT PASSED" in printed

"""Every later version must open the runs in format_N/, and predict as they did.

Freeze one for a new format with: python -m tests.model.test_format
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import uqflax as uq
from tests.small import fit, table
from uqflax.model.run_files import FORMAT

HERE = Path(__file__).parent


def answers(model):
    rows = table(5, seed=1)
    p, (lower, upper) = model.predict(rows), model.interval(rows, coverage=0.9)
    return {"mean": p.mean, "std": p.std, "lower": lower, "upper": upper}


def freeze(directory):
    model = fit(table(), "energy")
    dataclasses.replace(model, page="").save(directory)
    for marker in directory.rglob("commit_success.txt"):  # Orbax writes its absolute path there.
        marker.write_text("Checkpoint commit was successful\n")
    (directory / ".lock").unlink()
    expected = {name: np.asarray(values).tolist() for name, values in answers(model).items()}
    (directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_frozen_run_opens_and_predicts_as_it_did(version):
    directory = HERE / f"format_{version}"
    expected = json.loads((directory / "expected.json").read_text())
    for name, values in answers(uq.load(directory)).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-5, err_msg=name)


if __name__ == "__main__":
    freeze(HERE / f"format_{FORMAT}")

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.uci import prepare
from experiments.uci.sets import Table
from tests import small

ROOT = Path(__file__).parents[2]
TEST_ROWS = np.arange(80).reshape(2, 40)


@pytest.fixture
def data(tmp_path):
    """Two tables, by way of the layout that they are published in. The noise has an sd of 1."""
    x, y = small.curve()
    for name in ("yacht", "power"):
        source = tmp_path / "UCI_Datasets" / prepare.RENAMED.get(name, name) / "data"
        source.mkdir(parents=True)
        files = {"data": np.c_[y, x, y], "index_features": [1, 2], "index_target": [0]}
        files |= {"n_splits": [2], "index_test_0": TEST_ROWS[0], "index_test_1": TEST_ROWS[1]}
        for stem, values in files.items():
            np.savetxt(source / f"{stem}.txt", values)
        prepare.convert(tmp_path, tmp_path / "data", name)
    return tmp_path / "data"


def test_tuning_sees_no_test_row(data):
    table = Table.read(data, "power")
    assert table.x == pytest.approx(small.curve()[0])
    assert table.for_tuning(2).y == pytest.approx(small.curve()[1][80:])


def test_repeats_and_resolution():
    table = Table(np.array([[1, 2], [1, 3], [1, 2], [1, 3]]), np.array([3, 4, 5, 8]), [[0, 1, 3]])
    assert table.repeats(0).tolist() == [True, False, False]
    assert table.resolution == 0.5


@pytest.mark.slow
def test_a_quick_run_finds_the_noise_and_resumes(data, tmp_path):
    command = [sys.executable, "-m", "experiments.uci", "--quick", f"--data={data}"]
    command += [f"--out={tmp_path}", "--sets=yacht", "--recipes=ensemble-all-rows,gaussian-process"]
    first, again = (subprocess.run(command, cwd=ROOT, capture_output=True, text=True) for _ in "12")
    assert first.returncode == 0, first.stderr
    assert "yacht-gaussian-process: " in first.stderr
    assert "yacht-" not in again.stderr
    assert again.stdout == first.stdout
    (exact,) = map(pd.read_parquet, tmp_path.glob("uci-quick/yacht-gaussian-process-*"))
    assert exact["nll"].mean() == pytest.approx(np.log(2 * np.pi * np.e) / 2, abs=0.2)
    assert f"| gaussian-process | 2 | {exact['nll'].mean():.2f} ± " in first.stdout

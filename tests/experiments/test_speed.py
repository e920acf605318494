import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest


def run(module, *flags):
    command = [sys.executable, "-m", f"experiments.speed.{module}", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_paths_counts_the_compilations_of_a_first_and_a_second_call(tmp_path):
    printed = run("paths", "--quick", f"--out={tmp_path}", "--paths=class_scores,interval")
    (step,) = tmp_path.glob("*/*.parquet")
    found = pd.read_parquet(step).set_index("path")
    assert found.compilations["class_scores"] > found.compilations["interval"] == 0
    assert (found.warm_compilations == 0).all() and (found.MB > 0).all()
    assert "| class_scores |" in printed


def test_mapie_is_timed_on_the_same_job():
    rows = [line.strip("| ").split(" | ") for line in run("conformal", "--size=3000").splitlines()]
    coverages = [float(cell.rstrip("%")) for row in rows[2:] for cell in row[-2:]]
    assert len(coverages) == 8 and all(87 < coverage < 93 for coverage in coverages)

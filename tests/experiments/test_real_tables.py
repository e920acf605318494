import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from experiments.real_tables import shares
from experiments.real_tables.suite import LEVELS, Table, losses
from tests import small

ROOT = Path(__file__).parents[2]


def test_the_loss_of_quantiles_is_the_crps():
    y = np.array([0.0, 0.7, -1.5])
    exact = y * (2 * norm.cdf(y) - 1) + 2 * norm.pdf(y) - np.pi**-0.5
    assert losses(np.tile(norm.ppf(LEVELS), (3, 1)), y, 0) == pytest.approx(exact, abs=1e-3)


def test_no_test_row_trains_and_no_label_is_new():
    x = pd.DataFrame({"row": np.arange(80.0), "label": ["common"] * 60 + list(map(str, range(20)))})
    problem, y = Table(x, np.arange(80.0), 0).split(seed=0, most_rows=50)
    assert (len(problem.y), len(y)) == (50, 20)
    assert problem.new.row.tolist() == y.tolist() == y.index.tolist()
    assert not set(problem.y) & set(y)
    assert set(problem.new.label) == {"common"}


def test_shares_are_paired_and_a_row_that_tests_twice_counts_once():
    rng = np.random.default_rng(0)
    base, gap = rng.uniform(1, 3, 400), rng.normal(0, 0.1, 400)
    rows = pd.concat(
        pd.DataFrame(
            {"row": range(400), "loss": loss, "table": table, "contender": contender}
        ).assign(split=split, score="CRPS", seconds=1.0)
        for table, factor in {"pendulum": 2.0, "tecator_fat": 0.125}.items()
        for contender, loss in {"ensemble": base, "new": factor * base + gap - gap.mean()}.items()
        for split in range(2)
    )
    tables = shares.by_table(rows)
    error = tables.set_index(["table", "contender"]).error["pendulum", "new"]
    assert error == pytest.approx((base + gap).std() / 20 / base.mean())
    found = shares.summary(tables).set_index("contender").loc["new"]
    assert found.tolist() == ["0.500", "2.000", "", "1", "pendulum"]


@pytest.mark.slow
def test_a_quick_run_resumes(tmp_path):
    small.table().to_csv(tmp_path / "curve.csv", index=False)
    (tmp_path / "INDEX.tsv").write_text("name\ttask\ncurve\tregression\n")
    command = [sys.executable, "-m", "experiments.real_tables", "--quick", "--contenders=quick"]
    command += [f"--data={tmp_path}", f"--out={tmp_path}"]
    first, again = (subprocess.run(command, cwd=ROOT, capture_output=True, text=True) for _ in "12")
    assert first.returncode == 0, first.stderr
    assert "curve-quick: " in first.stderr
    assert "curve-" not in again.stderr
    assert again.stdout == first.stdout
    assert "Other tables: 1" in first.stdout

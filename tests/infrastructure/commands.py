"""The commands that the servers run, and what each gives when nothing interrupts it."""

import contextlib
import json
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests import small
from tests.infrastructure.interrupted import counting
from uqflax.cli.main import main
from uqflax.engine.checkpoints import Checkpoints

INTERRUPTED = sys.executable, "-m", "tests.infrastructure.interrupted"
OWN_FLAGS = {
    "fit": [],
    "sweep": ["--search={'learning_rate': [0.003, 0.02, 1e30]}"],  # The last cell fails.
    "compare": ["--methods=ensemble,dropout", "--seeds=2", "--shifted=again={}/new.csv"],
}


def write_data(folder):
    small.table().to_csv(folder / "runs.csv", index=False)
    small.table(40, seed=1).to_csv(folder / "new.csv", index=False)


def line(command, place):
    """`place` has the data, and gets the work directory."""
    files = f"--data={place}/runs.csv", f"--test_data={place}/new.csv", f"--workdir={place}/out"
    flags = [flag for flag in small.FLAGS if "test_fraction" not in flag]
    own = [flag.replace("={}/", f"={place}/") for flag in OWN_FLAGS[command]]
    return [command, *files, "--target=energy", *flags, *own]


def check_as_if_uninterrupted(command, place, repeats):
    """`place`/out has the scores of a plain run, from at most `repeats` more blocks of steps."""
    (plain := place / "plain").mkdir()
    write_data(plain)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(None):
        patch.setattr(Checkpoints, "is_due", counting(Checkpoints.is_due, plain))
        assert main(line(command, plain)) == 0
    assert _scores(place / "out") == pytest.approx(_scores(plain / "out"), rel=1e-3, nan_ok=True)
    done, needed = (len((each / "blocks-0").read_text()) for each in (place, plain))
    assert needed <= done <= needed + repeats


def _scores(workdir: Path):
    if (workdir / "comparison.csv").exists():
        return pd.read_csv(workdir / "comparison.csv")[["nll", "nll_se", "rmse"]].to_numpy().ravel()
    nll = json.loads((workdir / "metrics.json").read_text())["nll"]
    has_cells = (workdir / "sweep.csv").exists()
    return [nll, *(pd.read_csv(workdir / "sweep.csv").validation_nll if has_cells else ())]

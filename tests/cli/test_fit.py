import html
import json
import shutil
from pathlib import Path

import pytest
from orbax.checkpoint import v1 as ocp

import uqflax as uq
from tests import small

FIT = f"fit --data=runs.csv --target=energy --workdir=out {' '.join(small.FLAGS)}"
CONFIG = """
from ml_collections import ConfigDict

def get_config():
    return ConfigDict(dict(data="runs.csv", target="energy", members=5, seed=7, steps=100,
                           network="beside_the_config.Line(bias=False)"))
"""
NETWORK = """
from flax import nnx

class Line(nnx.Linear):
    def __init__(self, inputs, outputs, rngs, bias):
        super().__init__(inputs, outputs, use_bias=bias, rngs=rngs)
"""


def test_it_is_the_python_fit_with_a_summary(uqflax, model):
    small.table().assign(run_id=range(small.ROWS)).to_csv("runs.csv", index=False)
    status, out, err = uqflax(FIT)
    assert (status, err) == (0, "")
    for text in ("Read 200 rows", "'run_id': identifier", "140 to train", "90% interval", "in out"):
        assert text in out
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["nll"] == pytest.approx(model.metrics["nll"], rel=1e-4)


def test_a_small_table_is_cross_fitted_judged_and_reported(uqflax, real_report):
    flags = [flag for flag in FIT.split() if "_fraction" not in flag]
    status, out, _ = uqflax(" ".join(flags))
    assert status == 0
    assert "cross-fitting in 5 folds" in out and "Scores on 200 held-out rows" in out
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert html.escape(uq.load("out").verdict.sentence) in page


def test_a_different_run_is_never_overwritten_unasked(uqflax, workdir):
    shutil.copytree(workdir, "out")
    assert "The same run was already in out" in uqflax(FIT).out
    assert uqflax(f"{FIT} --seed=1").refuses("its seed was 0, not 1")
    assert uqflax(f"{FIT} --test_data=new.csv").refuses("its test data differ")
    small.table(seed=2).to_csv("runs.csv", index=False)
    assert uqflax(FIT).refuses("its data differ")
    assert Path("out/config.json").read_text() == (workdir / "config.json").read_text()
    assert uqflax(f"{FIT} --overwrite").status == 0
    assert uq.load("out").provenance["data"] != uq.load(workdir).provenance["data"]


def test_a_damaged_run_can_be_fitted_again(uqflax, workdir):
    shutil.copytree(workdir, "out")
    Path("out/history.csv").unlink()
    assert uqflax(FIT).refuses("is damaged: history.csv")
    assert uqflax(f"{FIT} --overwrite").status == 0


def test_test_data_replaces_the_test_split(uqflax):
    status, out, _ = uqflax(f"{FIT} --test_data=new.csv")
    assert status == 0
    assert "160 to train, 40 to calibrate\n" in out
    assert "Scores on 20 held-out rows" in out
    evaluated = json.loads(uqflax("evaluate --workdir=out --data=new.csv --json").out)
    assert evaluated == json.loads(Path("out/metrics.json").read_text())


def test_a_config_file_with_overrides_and_its_own_network(uqflax):
    Path("configs").mkdir()
    Path("configs/run.py").write_text(CONFIG)
    Path("configs/beside_the_config.py").write_text(NETWORK)
    line = "fit --config=configs/run.py --config.members=2 --workdir=out"
    assert uqflax(f"{line} --width=3").refuses("--width is for --network=mlp")
    assert uqflax(line).status == 0
    model = uq.load("out", trust_code=True)
    assert (model.config.method.members, model.config.seed) == (2, 7)
    assert list(model.predictor.draws.arrays["params"]) == ["kernel"]


def test_a_diverged_fit_fails_and_saves_nothing(uqflax):
    assert uqflax(f"{FIT} --learning_rate=1e20").refuses("diverged: member 0", status=1)
    assert not Path("out/config.json").exists()


def test_a_failed_write_fails(uqflax, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(ocp, "save", full_disk)
    assert uqflax(FIT).refuses("No space left", status=1)
    assert not Path("out/config.json").exists()

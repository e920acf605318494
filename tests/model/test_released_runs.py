"""Runs that the first release saved keep their own scaling, intervals, sets and flag.

released/make_runs.py says how they were made.
"""

import dataclasses
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import uqflax as uq
from tests import own, small
from tests.model.released.make_runs import FINISHED, INTERRUPTED, answers
from tests.model.test_resume import Heard
from uqflax.cli.main import main
from uqflax.model.migration import format_1_provenance
from uqflax.model.run_files import FORMAT

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
SOME = list(FINISHED) if os.getenv("UQFLAX_TEST_ALL") else ["wild"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Unpacks one run beside the data, in the working directory. Gives its command."""
    monkeypatch.chdir(tmp_path)

    def unpack(name):
        with tarfile.open(Path(__file__).with_name("released") / "runs.tar.xz") as tar:
            wanted = [m for m in tar if "." in (top := m.name.split("/")[0]) or top == name]
            tar.extractall(members=wanted, filter="data")
        return [*expected(name)["command"].split(), f"--workdir={name}"]

    return unpack


def expected(name):
    return json.loads(Path("expected.json").read_text())[name]


def assert_answers_as(name, model):
    found = answers(model)
    for key, values in expected(name)["answers"].items():
        np.testing.assert_allclose(found[key], np.array(values, float), 1e-4, 1e-6, err_msg=key)


def contents(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", FINISHED)
def test_it_answers_as_it_did_and_its_command_only_reprints_it(released, name, capsys):
    command, before = released(name), contents(name)
    assert_answers_as(name, uq.load(name, trust_code=name == "own_code"))
    assert main(command) == 0
    words = "2 were reused" if name == "sweep" else "The same run was already in"
    assert words in capsys.readouterr().out
    assert contents(name) == before


@pytest.mark.parametrize("name", SOME)
def test_it_survives_being_saved_again(released, name, capsys):
    command = released(name)
    uq.load(name, trust_code=True).save(name, overwrite=True)
    assert json.loads(Path(name, "config.json").read_text())["uqflax_format"] == FORMAT
    assert [entry.name for entry in Path(name, "checkpoints").iterdir()] == ["model-2"]
    assert Path(name, "log.jsonl").exists()
    assert_answers_as(name, uq.load(name, trust_code=True))
    before = contents(name)
    assert main(command) == 0 and contents(name) == before


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_one_resumes_to_the_released_result(released, name, capsys):
    command = released(name)
    assert main(command) == 0
    assert_answers_as(name, uq.load(name))
    lines = Path(name, "log.jsonl").read_text().splitlines()
    first = 20 if name == "sweep_stopped_among_cells" else 100  # The archive has no earlier lines.
    assert [json.loads(line)["step"] for line in lines] == list(range(first, 201, 20))
    assert not {"unfinished.json", "progress"} & {entry.name for entry in Path(name).rglob("*")}
    reused = {"sweep_stopped_among_cells": "1 were reused", "sweep_stopped_in_winner": "2 were"}
    assert reused.get(name, "An earlier uqflax began it") in capsys.readouterr().out
    before = contents(name)
    assert main(command) == 0 and contents(name) == before


def test_a_call_resumes_it_too_and_only_overwriting_brings_todays_defaults(released):
    released("stopped")
    columns, heard = uq.Columns(features=("mass", "radius")), Heard()
    arguments = {"x": "wild_repeats.csv", "y": "energy", "columns": columns, "workdir": "stopped"}
    with pytest.raises(uq.InputError, match=r"unfinished run: its seed was 0, not 1\. Choose"):
        small.fit(**arguments, seed=1)
    assert_answers_as("stopped", small.fit(**arguments, overwrite=True, log=heard))
    assert heard.steps[0] == (0, 100)
    config = small.fit(**arguments, overwrite=True).config
    assert config.scaling.robust and config.sets == "per_class" and not config.splits.independent


def test_its_own_code_needs_trust_and_must_be_the_same(released):
    class Changed(own.Normalised):
        def __call__(self, x):
            return self.last(nnx.relu(self.norm(self.first(x))))

    released("own_code")
    with pytest.raises(uq.InputError, match="--trust_code"):
        uq.load("own_code")
    with pytest.raises(uq.InputError, match="gives other predictions"):
        uq.load("own_code", network=Changed, likelihood=own.Logistic)


def test_a_larger_grid_extends_a_released_sweep(released):
    command = released("sweep")
    assert main([part.replace("0.02]", "0.02,1e-7]") for part in command]) == 0
    assert len(pd.read_csv("sweep/sweep.csv")) == 3 == len(list(Path("sweep/cells").iterdir()))
    assert_answers_as("sweep", uq.load("sweep"))


def test_a_save_that_was_killed_among_its_moves_is_completed(released):
    command, before = released("wild"), contents("wild")
    for name in ("history.csv", "report.html", "config.json"):
        Path("wild", name).rename(f"wild/.{name}.new")
    assert_answers_as("wild", uq.load("wild"))
    assert main(command) == 0
    after = contents("wild")
    assert after.pop(Path("wild/uqflax.json")) and after == before


def test_a_log_of_the_users_own_beside_it_is_never_removed(released):
    command = released("wild")
    Path("wild/log.jsonl").write_text('{"note": "mine"}')
    before = contents("wild")
    assert main([*command, "--overwrite"]) == 2 and contents("wild") == before
    assert_answers_as("wild", uq.load("wild"))


def test_a_call_keeps_the_features_and_missing_values_that_were_read_then(tmp_path):
    frame = small.table(202).drop(columns="radius").assign(kepid=np.arange(202) * 7919 + 10**7)
    frame.loc[:1, "energy"] = -999
    as_then = {
        "columns": uq.Columns(features=("mass", "kepid")),
        "reading": uq.Reading(missing="-999"),
        "splits": uq.Splits(**small.SPLITS, independent=True),
        "scaling": uq.Scaling(robust=False),
    }
    model = small.fit(frame, "energy", sets="marginal", **as_then)
    dataclasses.replace(model, provenance=format_1_provenance(model.provenance)).save(tmp_path)
    again = small.fit(frame, "energy", workdir=tmp_path)
    np.testing.assert_array_equal(again.predict(frame).mean, model.predict(frame).mean)
    for change in ({"columns": uq.Columns(drop="kepid")}, {"reading": uq.Reading(missing="NA")}):
        with pytest.raises(uq.InputError, match="holds a different run: its data differ"):
            small.fit(frame, "energy", workdir=tmp_path, **change)


@pytest.mark.parametrize("name", [name for name in SOME if name != "images"])
def test_it_has_sobol_indices(released, name):
    released(name)
    model = uq.load(name, trust_code=True)
    found = uq.studies.sensitivity(model, samples=128)
    curve = found.response(*found.indices.iloc[0][["target", "input"]])
    assert np.isfinite(curve.band).all()
    assert found.indices.total.between(0, 1).all() and found.indices.total_se.notna().all()

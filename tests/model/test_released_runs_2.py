"""Runs that format 2 saved load, resume and extend to the numbers that it gave.

released_2/make_runs.py says how they were made.
"""

import json
import os
import tarfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests.model.released_2 import calls
from tests.model.test_released_runs import contents
from tests.model.test_resume import Heard

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
ARCHIVE = Path(calls.__file__).with_name("runs.tar.xz")
SOME_STOPPED = "stopped", "stopped_overwrite", "stopped_on_tokens"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Unpacks one run beside the data, in the working directory. Gives what each run gave."""
    monkeypatch.chdir(tmp_path)

    def unpack(name):
        with tarfile.open(ARCHIVE) as tar:
            wanted = [m for m in tar if "." in (top := m.name.split("/")[0]) or top == name]
            tar.extractall(members=wanted, filter="data")
        return json.loads(Path("expected.json").read_text())

    return unpack


def numbers_in(metrics):
    """Without the sentences, which may be reworded."""
    leaves = jax.tree.leaves_with_path(json.loads(json.dumps(metrics)))
    return {jax.tree_util.keystr(at): float(v) for at, v in leaves if not isinstance(v, str)}


def assert_as_released(model, call, expected):
    for key, values in calls.answers(model, call).items():
        np.testing.assert_allclose(values, expected["answers"][key], 1e-4, 1e-6, err_msg=key)
    for key, metrics in {"metrics": model.metrics, "scores": model.evaluate(*call.new())}.items():
        assert numbers_in(metrics) == pytest.approx(numbers_in(expected[key]), rel=1e-3, abs=1e-4)
        assert metrics["verdict"]["status"] == expected[key]["verdict"]["status"]


@pytest.mark.parametrize("name", calls.FINISHED)
def test_it_answers_as_it_did_and_its_call_only_loads_it(released, name):
    expected, call, before = released(name)[name], calls.FINISHED[name], contents(name)
    loaded = uq.load(name, trust_code=True)
    assert loaded.metrics == expected["metrics"]
    assert_as_released(loaded, call, expected)
    assert_as_released(call.fit(workdir=name, log=(heard := Heard())), call, expected)
    assert not heard.ids and contents(name) == before


@pytest.mark.parametrize("name", ["outliers_and_groups", "rare_class", "own_network_on_bytes"])
def test_it_survives_being_saved_again(released, name):
    expected = released(name)[name]
    uq.load(name, trust_code=True).save("copy")
    assert_as_released(uq.load("copy", trust_code=True), calls.FINISHED[name], expected)
    calls.FINISHED[name].fit(workdir="copy", log=(heard := Heard()))
    assert not heard.ids


@pytest.mark.parametrize("name", calls.STOPPED if os.getenv("UQFLAX_TEST_ALL") else SOME_STOPPED)
def test_a_stopped_fit_resumes_to_the_released_result(released, name):
    expected, call = released(name)[name], calls.STOPPED[name]
    run_id = json.loads(Path(name, "unfinished.json").read_text())["id"]
    call.fit(workdir=name, log=(heard := Heard()))
    assert heard.ids == [run_id] and call.stop_at not in heard.steps
    assert_as_released(uq.load(name, trust_code=True), call, expected)
    lines = [json.loads(line) for line in Path(name, "log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if not line["stage"]][:10] == list(range(20, 201, 20))
    left = {entry.name for entry in Path(name).rglob("*")}
    assert not left & {"unfinished.json", "unfinished.jsonl", "progress"}


def test_a_larger_grid_reuses_the_cells_and_replaces_the_winner(released):
    expected = released("sweep")["larger_sweep"]
    assert calls.sweep(calls.LARGER_GRID, workdir="sweep").reused == 2
    table = pd.read_csv("sweep/sweep.csv")
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected["table"]), rtol=1e-4)
    assert_as_released(uq.load("sweep"), calls.PLAIN, expected)

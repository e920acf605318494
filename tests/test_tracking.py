"""The real client, offline, with its records read back. Outages are patched in."""

import dataclasses
import json
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from tests.report.synthetic import CLASSES, NUMBERS, comparison
from uqflax.engine.callbacks import Block
from uqflax.engine.loop import Runtime
from uqflax.errors import InputError, UqflaxWarning
from uqflax.report import gallery, report_html
from uqflax.studies.logs import LoggedRun, StudyLog
from uqflax.tracking import Tracking, WandB, keys, sender

pytestmark = pytest.mark.filterwarnings("error::uqflax.errors.UqflaxWarning")
DASHBOARD = str(Path(__file__).parents[1] / "scripts" / "wandb_dashboard.py")


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("STATS", "META", "MACHINE_INFO"):  # These probe the machine.
            patch.setenv(f"WANDB_X_DISABLE_{name}", "true")
        for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR", "ARTIFACT_DIR"):
            patch.setenv(f"WANDB_{name}", str(home))
        import wandb

        settings = wandb.setup().settings
        assert settings.mode == "offline" and settings.x_disable_stats
        yield wandb
        wandb.teardown()


@pytest.fixture
def online(wandb, monkeypatch):
    """The listener believes that it is online with a key, but only offline runs can open."""
    init = wandb.init

    def unreachable(**arguments):
        if arguments["mode"] != "offline":
            raise wandb.errors.CommError("timed out")
        return init(**arguments)

    monkeypatch.setattr(wandb, "init", unreachable)
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    settings = SimpleNamespace(mode="online", api_key=None, identity_token_file=None)
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=settings))
    return settings


def block(step, steps=5, stage=0, before=0, members=3, **values):
    values = values or {"training_loss": np.arange(members, dtype=np.float32) + step}
    names = [str(i) for i in range(members)]
    return Block("Training", stage, step, steps, before + step, 1e3, names, values)


def log(folder, blocks, model=None, run_id="abc"):
    listener = WandB("project", "team", "group", "name")
    listener.start(run_id, {"method": "ensemble", "seed": 1}, str(folder))
    for each in blocks:
        listener.block(each)
    listener.finish(model)


def with_evaluation(model, **changes):
    return dataclasses.replace(model, evaluation=dataclasses.replace(model.evaluation, **changes))


def files(folder):
    return sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime_ns)


def records(file, kind):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [r[kind] for r in map(json.loads, lines.splitlines()) if r["type"] == kind]


def history(folder):
    return [record["item"] for record in records(files(folder)[-1], "history")]


def column(rows, key):
    return [row[key] for row in rows if key in row]


def test_every_member_and_stage_is_logged_with_the_config(tmp_path):
    sampling = block(1, stage=1, before=5, log_density=jnp.array([1, 2, 6], jnp.bfloat16))
    log(tmp_path, [*map(block, range(1, 6)), sampling])
    rows, run = history(tmp_path), records(files(tmp_path)[0], "run")[0]
    assert column(rows, "total_step") == [1, 2, 3, 4, 5, 6]
    for member in range(3):
        assert column(rows, f"members/training_loss/{member}") == [member + s for s in range(1, 6)]
    assert [rows[-1][f"ensemble/log_density{end}"] for end in ("", "_min", "_max")] == [3, 1, 6]
    assert rows[0][keys.THROUGHPUT] == 1e3
    assert run["config"]["update"]["method"] == "ensemble"
    assert {"abc", "project", "team", "group", "name"} <= set(map(str, run.values()))


def test_long_stages_are_thinned_but_keep_their_ends(tmp_path):
    first = [block(step, 5000, members=100) for step in range(1, 3004)]
    second = [block(step, 5000, 1, 3003, members=100) for step in range(1, 100)]
    log(tmp_path, first + second)
    rows = history(tmp_path)
    assert 100 < len(rows) < 300
    assert {1, 2, 3003, 3004, 3102} <= set(column(rows, "total_step"))
    assert len({key for row in rows for key in row if key.startswith("members/")}) == 8


def test_values_that_are_not_finite_are_shown_and_left_out_of_the_mean(tmp_path):
    some, every = np.array([np.nan, 2, np.inf]), np.full(3, np.nan)
    log(tmp_path, [block(1, training_loss=some), block(2, training_loss=every)])
    rows = history(tmp_path)
    assert column(rows, "ensemble/training_loss") == [2, "NaN"]
    assert rows[0]["members/training_loss/0"] == "NaN"


def test_a_resumed_fit_keeps_its_id_and_the_steps_that_it_repeats(tmp_path, wandb, monkeypatch):
    log(tmp_path, map(block, [1, 2, 3, 4]))
    monkeypatch.setattr(wandb.Run, "step", 5)  # as the service would say
    log(tmp_path, map(block, [3, 4, 5]))
    assert [file.name for file in files(tmp_path)] == ["run-abc.wandb"] * 2
    rows = history(tmp_path)
    assert (column(rows, "total_step"), column(rows, "_step")) == ([3, 4, 5], [5, 6, 7])


@pytest.mark.filterwarnings("ignore:Pydantic V1")
@pytest.mark.usefixtures("real_report")
def test_results_and_the_dashboard_share_their_keys(tmp_path, model, monkeypatch, capsys):
    drawn, draw = [], gallery.draw
    picture = draw("", lambda ax: "")

    def quickly(title, *_, **__):
        drawn.append(title)
        return dataclasses.replace(picture, title=title)

    monkeypatch.setattr(gallery, "draw", quickly)
    model = with_evaluation(model)  # a copy, with no pictures yet
    report_html(model.evaluation)
    names = ("training_loss", "validation_nll", "log_density", "step_size", "divergences")
    log(tmp_path, [block(1, **dict.fromkeys(names, np.ones(3)))], model)
    curves, row = history(tmp_path)
    assert row["scores/rmse"] == model.metrics["rmse"]
    assert row["calibration/z_std"] == model.metrics["z_std"]
    assert row["conformal/coverage_90"] == model.metrics["coverage"]
    assert row["verdict/status"] == model.verdict.status
    logged = {key.split(".")[0] for key in curves | row}
    assert sum(key.startswith("pictures/") for key in logged) == len(drawn) > 10
    media = files(tmp_path)[0].parent / "files" / "media"
    assert len(list(media.rglob("*.png"))) == len(drawn)
    table = json.loads(next(media.rglob("conformal*.json")).read_text())
    assert [line[1] for line in table["data"]] == [0.68, 0.9, 0.95, 0.99]

    study = comparison(shifts=["noise"], ood=["digits"], scores=CLASSES | NUMBERS)
    logged |= (
        keys.last_row(None, study).keys()
        | keys.last_row(model, study.table[:7].assign(seed=0)).keys()
    )
    logged |= keys.scores_so_far(block(1), {f"test/{key}": 1 for key in CLASSES | NUMBERS}).keys()
    runpy.run_path(DASHBOARD)["main"](["--entity=team", "--project=project", "--dry_run"])
    lines = capsys.readouterr().out.splitlines()
    shown = {key for line in lines for key in line.split(": ")[1].split(", ")}
    assert shown - logged == {"pictures/set_sizes"}


def test_a_study_has_a_run_for_each_seed_and_a_summary_with_the_same_ids_again(
    tmp_path, model, monkeypatch
):
    monkeypatch.setattr("uqflax.report.page._sections", lambda *_: [])
    report = comparison(["a"], shifts=["noise"], ood=["digits"], failed=["b"])
    runs = [LoggedRun(f"a, seed {seed}", {"label": "a", "seed": seed}) for seed in (0, 1)]
    scores = report.table.dropna(subset="set").assign(seed=0)
    both = block(1)._replace(names=["0", "task 1/0", "task 1/1"])

    def study(workdir, blocks):
        with StudyLog([WandB("project")], str(workdir), "compare") as study_log:
            for each in blocks:
                study_log.watching(Runtime(), runs).listeners[0].block(each)
            for run in runs:
                study_log.end(run, model, scores)
            study_log.summarise(report, {})
        return {file.name for file in files(workdir)}

    ids = study(tmp_path / "s", [both])
    _, second, summary = files(tmp_path / "s")
    run = records(second, "run")[0]
    assert {"s", "a, seed 1"} <= set(map(str, run.values()))
    curves, row = (record["item"] for record in records(second, "history"))
    assert (curves["members/training_loss/1"], curves["ensemble/active"]) == (3, 2)
    nll = scores.set_index("set").nll
    assert (row["scores/nll"], row["shifted/noise_2/nll"]) == (nll["test"], nll["noise_2"])
    assert row["shifted/nll"] == pytest.approx(nll[1:6].mean())
    assert row["ood/auroc"] == row["ood/digits/auroc"] == scores.auroc.max()
    assert (summary.parent / "files/comparison.tex").read_text() == report.files()["comparison.tex"]
    table = json.loads(next(summary.parent.rglob("comparison*.json")).read_text())
    assert len(table["data"]) == len(report.table) and any(summary.parent.rglob("*.html"))
    assert not any(record.get("exit_code") for record in records(summary, "exit"))
    assert len(ids) == 3 and study(tmp_path / "s", []) == ids


def test_the_advice_to_sync_names_the_run_of_an_agent(tmp_path, wandb, online, monkeypatch):
    init = wandb.init  # Under an agent, W&B ignores the id that it is given.
    monkeypatch.setattr(wandb, "init", lambda **given: init(**given | {"id": "agents"}))
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    with pytest.raises(InputError, match="agent gives its command one run"):
        StudyLog([WandB("project")], None, "compare")
    with pytest.warns(UqflaxWarning, match="wandb sync --id agents .*-agents$"):
        log("gs://bucket/run", [block(1)])


@pytest.mark.usefixtures("real_report")
def test_a_fits_other_sets_are_in_its_run_and_its_page(tmp_path, model, monkeypatch):
    monkeypatch.setattr("uqflax.report.page._sections", lambda *_: [])
    plain = {"shift": None, "severity": None}
    sets = {
        "far": plain | {"kind": "shifted", "targets": {"y": {"nll": 2.5, "nll_se": 0.25}}},
        "odd": plain | {"kind": "ood", "targets": {"y": {"auroc": 0.75, "aupr": None}}},
    }
    model = with_evaluation(model, sets=sets)
    listener = WandB("project")
    listener.start("abc", {}, str(tmp_path))
    listener.scores(block(3), {"far.npz/nll": 4.0})
    listener.finish(model)
    during, row = history(tmp_path)
    assert (during["total_step"], during["during/far_npz/nll"]) == (3, 4)
    assert (row["shifted/far/nll"], row["ood/auroc"]) == (2.5, 0.75) and "ood/aupr" not in row
    assert all(text in report_html(model.evaluation) for text in (">2.50<", ">0.750<"))


def test_several_targets_each_have_their_keys(tmp_path, model):
    own = model.metrics["targets"][model.schema.targets[0]]
    scores = {"nll": 2.5, "targets": {"a": own, "b.c": own}}
    log(tmp_path, [], with_evaluation(model, scores=scores, saved_report=""))
    (row,) = history(tmp_path)
    assert (row["scores/nll"], row["scores/rmse/b_c"]) == (2.5, own["rmse"])


def test_a_run_of_the_users_own_is_left_alone(tmp_path, wandb):
    with wandb.init(dir=tmp_path / "own") as own:
        log(tmp_path, [block(1)])
        assert wandb.run is own
        wandb.log({"mine": 1})
    (row,) = history(tmp_path / "own")
    assert row["mine"] == 1 and "total_step" not in row
    assert column(history(tmp_path), "total_step") == [1]


@pytest.mark.parametrize(("has_key", "cause"), [(True, "timed out"), (False, "no API key")])
def test_an_outage_or_no_key_logs_offline(tmp_path, wandb, online, monkeypatch, has_key, cause):
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: has_key or prompt)
    with pytest.warns(UqflaxWarning, match=f"{cause}.*wandb sync .*/offline-run-\\*$") as caught:
        log(tmp_path, map(block, [1, 2]))
    assert sum(w.category is UqflaxWarning for w in caught) == 1
    assert column(history(tmp_path), "total_step") == [1, 2]


def test_the_key_of_an_open_run_is_used(tmp_path, wandb, online, monkeypatch):
    online.api_key = "key"
    monkeypatch.setattr(wandb, "login", lambda **_: False)  # as it does while a run is open
    with pytest.warns(UqflaxWarning, match="timed out"):
        log(tmp_path, [])


def test_a_failure_midway_logs_everything_again_offline(tmp_path, wandb, monkeypatch):
    real, calls = wandb.Run.log, iter(range(99))
    monkeypatch.setattr(
        wandb.Run, "log", lambda *a, **k: 1 / 0 if next(calls) == 1 else real(*a, **k)
    )
    with pytest.warns(UqflaxWarning, match="offline"):
        log(tmp_path, map(block, [1, 2, 3]))
    assert column(history(tmp_path), "total_step") == [1, 2, 3]


def test_an_id_that_is_locked_does_not_stop_the_fallback(tmp_path, wandb):
    with (
        wandb.init(id="abc", dir=tmp_path / "stuck"),
        pytest.warns(UqflaxWarning, match="sync --id abc .*-offline$"),
    ):
        log(tmp_path, [block(1)])
    assert column(history(tmp_path), "total_step") == [1]


@pytest.mark.slow
def test_runs_outlive_the_death_of_wandbs_own_process(tmp_path, wandb):
    listeners = {name: WandB("project") for name in "ab"}
    for name, listener in listeners.items():
        listener.start(name, {}, str(tmp_path / name))
        listener.block(block(1))
    log(tmp_path / "earlier", [])  # By now the process has started.
    process = wandb.setup()._connection._proc._process
    process.kill()
    process.wait()
    for name, listener in listeners.items():
        with pytest.warns(UqflaxWarning, match="offline"):
            listener.block(block(2))
            listener.finish(None)
        assert column(history(tmp_path / name), "total_step") == [1, 2]


def test_a_client_that_hangs_is_left_behind(tmp_path, wandb, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(sender.Sender, "_open", lambda *_: released.wait() / 0)
    monkeypatch.setattr(sender, "PATIENCE_SECONDS", 0.01)
    with pytest.warns(UqflaxWarning, match="does not answer"):
        log(tmp_path, map(block, [1, 2]))
    released.set()


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_broken_client_is_one_warning(tmp_path, wandb, model, monkeypatch, is_installed):
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    monkeypatch.setitem(sys.modules, "wandb", wandb if is_installed else None)
    with pytest.warns(UqflaxWarning, match="W&B") as caught:
        log(tmp_path, map(block, [1, 2]), with_evaluation(model, saved_report=""))
    assert sum(w.category is UqflaxWarning for w in caught) == 1


def test_tracking_needs_a_project():
    assert Tracking(wandb_name="name").listeners() == []
    (listener,) = Tracking(wandb_project="project", wandb_group="group").listeners()
    assert dataclasses.astuple(listener) == ("project", None, "group", None)
    with pytest.raises(InputError, match="wandb_entity"):
        Tracking(wandb_project="team/project")

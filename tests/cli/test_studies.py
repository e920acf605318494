"""`compare`, `sweep`, and `fit` under a W&B sweep agent."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small
from uqflax.cli import compare, fit, flags

DATA = "--data=runs.csv --target=energy"
FLAGS = [flag for flag in small.FLAGS if "_fraction" not in flag]


def test_compare_writes_one_table_in_every_form_and_overwrites_nothing(uqflax):
    line = f"compare {DATA} --methods=ensemble,dropout --folds=3 --dropout=0 --workdir=cmp"
    done = uqflax(line, *FLAGS)
    table = pd.read_csv("cmp/comparison.csv").set_index("method")
    assert done.status == 0 and "needs a network with a dropout layer" in table.failure["dropout"]
    for text in (done.out, *(Path("cmp", n).read_text() for n in ("comparison.md", "report.html"))):
        assert f"{table.nll['ensemble']:.2f}" in text and "dropout failed" in text
    assert uqflax(line, *FLAGS, "--steps=20").refuses("--overwrite")


def test_compare_takes_given_splits_and_classes(uqflax):
    small.table().assign(energy=small.labels(small.curve()[1])).to_csv("runs.csv", index=False)
    np.savez("splits.npz", test=np.arange(150).reshape(3, 50))
    line = f"compare {DATA} --methods=ensemble,Ensemble --test_rows=splits.npz --workdir=cmp"
    done = uqflax(line, *FLAGS)
    assert "150 distinct" in done.out and "Ensemble cannot be told from ensemble" in done.out
    table = pd.read_csv("cmp/comparison.csv")
    assert 0.4 < table.accuracy[0] < 1 and 1 < table["size"][0] < 3
    assert "Ensemble − ensemble" in Path("cmp/report.html").read_text()


def test_compare_says_that_its_errors_are_over_groups(uqflax):
    table = small.table()
    table.assign(site=np.arange(len(table)) % 12).to_csv("runs.csv", index=False)
    done = uqflax(f"compare {DATA} --methods=ensemble --folds=3 --groups=site", *FLAGS)
    assert "over their 12 groups" in " ".join(done.out.split()) and "--drop" not in done.out


def test_compare_leaves_out_no_outlier_if_it_is_not_robust(uqflax):
    (table := small.table()).loc[7, "mass"] = 1e6
    table.to_csv("runs.csv", index=False)
    done = uqflax(f"compare {DATA} --methods=ensemble --folds=3 --norobust", *FLAGS)
    assert "200 distinct" in done.out


def test_compare_never_replaces_the_report_of_a_fit(uqflax):
    Path("out/checkpoints").mkdir(parents=True)
    assert uqflax(f"compare {DATA} --workdir=out --overwrite").refuses("holds a fit")


def test_a_flag_goes_to_the_methods_that_leave_it_open():
    methods = compare.Study(
        methods="laplace, ensemble(members=2, prior_function=1),dropout"
    ).variants()
    data = small.dataset(*small.curve())
    configs = compare.configs_for({"method.members": 5}, data, methods).values()
    assert [getattr(config.method, "members", None) for config in configs] == [None, 2, 5]
    with pytest.raises(uq.InputError, match="--chains applies to none"):
        compare.configs_for({"method.chains": 5}, data, methods)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The real client, offline. Gives each run that it opens, with the rows logged to it."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setattr("uqflax.report.page._sections", lambda *_: [])
    import wandb

    opened, init = [], wandb.init

    def spy(**arguments):
        run, logged = init(**arguments), {}
        opened.append({"id": run.id, "name": run.name, "group": run.group, "logged": logged})
        opened[-1] |= {"project": run.project, "config": dict(run.config)}
        log = run.log
        run.log = lambda row, **more: (logged.update(row), log(row, **more))
        return run

    wandb.teardown()
    monkeypatch.setattr(wandb, "init", spy)
    yield opened
    wandb.teardown()


def test_sweep_saves_a_model_and_logs_each_cell_as_a_run_of_one_group(uqflax, runs):
    search = "{'search': {'weight_decay': [50, 0.1]}}"
    Path("grid.py").write_text(f"def get_config():\n    return {search}\n")
    done = uqflax(f"sweep {DATA} --config=grid.py --workdir=out --wandb_project=p", *small.FLAGS)
    assert done.status == 0 and "Chosen: weight_decay=0.1" in done.out
    assert uq.load("out").config.training.weight_decay == 0.1
    runs.sort(key=lambda run: run["name"])  # Each opens in a thread of its own.
    assert [run["name"] for run in runs] == ["weight_decay=0.1", "weight_decay=50", "winner"]
    assert {run["group"] for run in runs} == {"out"} and runs[1]["config"]["weight_decay"] == 50
    better, worse = (run["logged"] for run in runs[:2])
    table = pd.read_csv("out/sweep.csv")
    assert better["scores/validation_nll"] == pytest.approx(table.validation_nll[0])
    assert better["ensemble/training_loss_max"] < worse["ensemble/training_loss_min"]


def test_fit_joins_an_agents_run_in_a_directory_of_its_own(uqflax, runs, monkeypatch):
    for name, value in {"SWEEP_ID": "s", "RUN_ID": "abc", "PROJECT": "theirs"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert uqflax(f"fit {DATA} --workdir=out --flip=False", *small.FLAGS).status == 0
    assert [(run["id"], run["project"]) for run in runs] == [("abc", "theirs")]
    assert runs[0]["logged"]["scores/nll"] == uq.load("out/abc").metrics["nll"]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("flip", "True", True),
        ("stream", "None", None),
        ("schedule", "None", None),
        ("patience", "None", None),
        ("learning_rate", "1e-05", 1e-5),
        ("steps", "2000.0", 2000),
        ("features", "[1, 2]", ("1", "2")),
        ("features", "['a, b', 'c']", ("a, b", "c")),
        ("features", "[Fe/H],b", ("[Fe/H]", "b")),
        ("log_targets", "[]", ()),
    ],
)
def test_flags_are_read_as_an_agent_writes_them(name, text, value):
    assert flags.parse("fit", [f"--{name}={text}"], fit.FLAGS) == {name: value}

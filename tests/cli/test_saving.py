"""Every command saves in one way: locked, whole at any kill, and sparing the user's files."""

import contextlib
import importlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small
from tests.model.test_resume import stop
from tests.model.test_run_files import marked
from uqflax import files

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
IN_FULL = bool(os.getenv("UQFLAX_TEST_ALL"))
FLAGS = " ".join(small.FLAGS)
DATA = "--data=runs.csv --target=energy"
FIT = f"fit {DATA} {FLAGS} --workdir=out"
SWEEP = f"""sweep {DATA} {FLAGS} --workdir=out --search="{{'learning_rate': [1e-4, 0.02]}}" """
USERS = {
    "notes.txt": "mine",
    "checkpoints/model-1-paper/weights": "mine",
    "checkpoints/model-7/weights": "mine",
    "cells/notes.json": "{}",
    ".report.html.new": "mine",
}
RUN = "config.json", "metrics.json", "history.csv", "report.html", "log.jsonl", "sweep.csv"


def contents(directory="out"):
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(directory) for name in names)
    return {path.removeprefix(f"{directory}/"): Path(path).read_bytes() for path in paths}


def put(texts, directory="out"):
    for name, text in texts.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


class Kills:
    """Copies what kill -9 would leave of `out`, just before each change that Python makes to it.

    A file that is opened for writing is copied once more while it is still empty.
    """

    EVENTS = frozenset({"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir"})
    active, is_hooked = None, False

    def __init__(self, action):
        self.states, self.renamed = [], []
        self.root, self.lock, self.is_copying = str(Path("out").resolve()), threading.RLock(), False
        if not Kills.is_hooked:  # Python cannot remove a hook.
            sys.addaudithook(lambda *event: Kills.active and Kills.active.hear(*event))
            Kills.is_hooked = True
        Kills.active = self
        try:
            action()
        finally:
            Kills.active = None
        self.keep(contents())

    def hear(self, event, arguments):
        if event not in self.EVENTS or (event == "open" and not arguments[2] & os.O_WRONLY):
            return
        path = str(arguments[0])
        with self.lock:
            if path.startswith(self.root) or (event != "open" and not Path(path).is_absolute()):
                self.keep(state := self.copy())
                if event == "open" and arguments[2] & os.O_TRUNC:
                    self.keep(state | {os.path.relpath(path, self.root): b""})
                if event == "os.rename":
                    self.renamed.append(Path(arguments[1]).name)

    def copy(self):
        while True:
            with contextlib.suppress(FileNotFoundError):  # TensorStore has moved a file.
                return contents(self.root)

    def keep(self, state):
        if state not in self.states:
            self.states.append(state)


def restore(state):
    present = contents()
    for name in present.keys() - state.keys():
        Path("out", name).unlink()
    for folder, _, _ in list(os.walk("out", topdown=False))[:-1]:
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
    for name, content in state.items() - present.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(content)


def results(names):
    """As the pointer gives them. What lies at the fixed paths may lag, but is nothing else."""
    directory = files.Directory("out")
    found = {n: directory.find(n).read_bytes() for n in names if directory.find(n).exists()}
    for name in names:
        if Path("out", name).exists():
            assert found[name].startswith(Path("out", name).read_bytes()), name
    return found


def kill_twice(save, names, users, every=1, check=lambda: None):
    """`save(k)` replaces the results in `out` by others for each k. It has been called with 0.

    The second kill follows `every`th of the first. `check` sees each distinct run that is left.
    """
    checked = set()

    def killed(number):
        before = results(names)
        kills = Kills(lambda: save(number))
        after, end = results(names), kills.states[-1]
        assert before != after and set(kills.renamed) <= {files.POINTER, *names}
        assert {name: end[name] for name in after} == after
        assert not [name for name in end if "uqflax-" in name or "progress" in name]
        for state in kills.states:
            restore(state)
            found = results(names)
            assert found in (before, after)
            assert {name: state[name].decode() for name in users} == users
            arrays = json.loads(found.get("config.json", "{}")).get("checkpoint")
            run = frozenset(item for item in state.items() if f"/{arrays}/" in item[0])
            if (key := (run, *found.values(), found.items() <= state.items())) not in checked:
                checked.add(key)
                check()
        return kills.states

    put(users)
    first = killed(1)
    assert len(first) > 3
    for state in first[every // 2 :: every]:
        restore(state)
        killed(2)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def test_two_kills_of_any_save_leave_old_or_new_files(tmp_path, monkeypatch):
    """Every pair of moments, for the one routine that all commands call."""

    def save(number):
        with files.Directory("out").locked() as directory:
            directory.save({name: f"{name} {number}" for name in names})

    names = ("a.csv", "b.html") if IN_FULL else ("a.csv",)
    monkeypatch.chdir(tmp_path)
    save(0)
    kill_twice(save, names, {"notes.txt": "mine"})


def test_two_kills_of_a_models_save_leave_one_run_with_its_report(model, tmp_path, monkeypatch):
    def save(number):
        marked(model, str(number)).save("out", overwrite=True)

    def check():
        loaded = uq.load("out")
        assert loaded.notes == (loaded.report_html(),)

    monkeypatch.chdir(tmp_path)
    save(0)
    kill_twice(save, RUN, USERS, 1 if IN_FULL else 25, check)


STUDY = f"{DATA} --members=3 --width=16 --depth=1 --steps=40 --workdir=out --seed={{}}"
COMMANDS = {
    "fit": (FIT + " --seed={}", RUN),
    "sweep": (SWEEP.replace("{", "{{").replace("}", "}}") + "--seed={}", RUN),
    "recalibrate": ("recalibrate --workdir=run --data=new{}.csv --output=out", RUN),
    "compare": (
        f"compare {STUDY} --methods=ensemble --folds=2",
        ("comparison.csv", "comparison.md", "report.html"),
    ),
    "enough": (f"enough {STUDY} --of=members --most_members=4", ("enough.csv", "enough.png")),
    "sbc": (
        "sbc --method=laplace --prior_scale=1 --draws=9 --steps=40 --replicates=20 "
        "--workdir=out --seed={}",
        ("sbc.json", "report.html"),
    ),
    "check": (
        "check --data=new{}.csv --target=energy --mean=mass --std=sd --workdir=out",
        ("metrics.json", "report.html"),
    ),
    "predict": ("predict --workdir=run --data=new{}.csv --output=out/p.csv", ("p.csv",)),
    "suggest": (
        "suggest --workdir=run --candidates=new{}.csv --count=2 --output=out/s.csv",
        ("s.csv",),
    ),
    "evaluate": ("evaluate --workdir=run --data=new{}.csv --report=out/r.html", ("r.html",)),
}


@pytest.mark.parametrize("name", COMMANDS if IN_FULL else ["predict"])
def test_two_kills_of_a_command_leave_one_whole_result(uqflax, workdir, name, monkeypatch):
    line, names = COMMANDS[name]
    shutil.copytree(workdir, "run")
    for number in range(3):
        small.table(40, number + 1).assign(sd=1.0).to_csv(f"new{number}.csv", index=False)
    for module in ("report.page", "cli.check", "cli.sbc", "report.comparison"):
        quick = lambda _: f"report {next(count)}"  # noqa: E731
        monkeypatch.setattr(importlib.import_module(f"uqflax.{module}"), "render", quick)
    count = itertools.count()

    def save(number):
        done = uqflax(f"{line.format(number)} --overwrite")
        assert done.status == 0, done.err

    save(0)
    if names == RUN:
        kill_twice(save, names, USERS, check=lambda: uq.load("out"))
    else:
        kill_twice(save, names, {"notes.txt": "mine"})


def test_a_real_kill_on_either_side_of_the_pointer(tmp_path, monkeypatch):
    script = """
import os, signal, sys
from uqflax.files import Directory
left = int(sys.argv[1])
def hear(event, _):
    global left
    if event == "os.rename" and (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hear)
with Directory("out").locked() as directory:
    directory.save({"a.csv": sys.argv[1], "b.html": sys.argv[1]})
"""
    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(small.__file__).parents[1])}
    # Before the switch; then, having mended that, just after it.
    for moment, status, kept in [(99, 0, 99), (3, -signal.SIGKILL, 99), (6, -signal.SIGKILL, 6)]:
        done = subprocess.run([sys.executable, "-c", script, str(moment)], env=environment)
        assert done.returncode == status
        assert results(["a.csv", "b.html"]) == dict.fromkeys(["a.csv", "b.html"], b"%d" % kept)
    with files.Directory("out").locked():
        assert contents().keys() == {"a.csv", "b.html", files.POINTER, files.LOCK}


def test_loading_while_another_thread_saves_harms_neither(model, tmp_path):
    def save(number):
        marked(model, str(number)).save(tmp_path, overwrite=True)

    save(0)
    with ThreadPoolExecutor(1) as pool:
        saves = [pool.submit(save, number) for number in range(1, 5)]
        while not saves[-1].done():
            loaded = uq.load(tmp_path)
            assert loaded.notes == (loaded.report_html(),)
    assert not any(each.exception() for each in saves) and uq.load(tmp_path).notes == ("4",)


def test_a_first_save_that_was_killed_runs_again(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    states = Kills(lambda: model.save("out")).states
    unfinished = [s for s in states if s and b'"config.json"' not in s.get(files.POINTER, b"")]
    assert any("checkpoints/model-1/commit_success.txt" in state for state in unfinished)
    for state in unfinished if IN_FULL else unfinished[-1:]:
        restore(state)
        model.save("out")
        assert uq.load("out").metrics == model.metrics
        assert [entry.name for entry in Path("out/checkpoints").iterdir()] == ["model-1"]


def test_a_bucket_needs_no_rename_and_no_lock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "is_local", lambda path: False)

    def save():
        for number in "01":
            with files.Directory(tmp_path / "out").locked() as directory:
                directory.save({"a.csv": number})
            files.save_file(tmp_path / "out/b.csv", number, overwrite=True)

    assert not Kills(save).renamed
    assert contents().keys() == {"a.csv", "b.csv", files.POINTER}
    assert contents()["a.csv"] == contents()["b.csv"] == b"1"


@pytest.mark.parametrize("name", ["fit", "sweep", "recalibrate", "enough", "sbc", "check"])
def test_a_second_command_in_a_directory_is_refused(uqflax, model, name):
    with files.Directory("out").locked():
        assert uqflax(f"{COMMANDS[name][0].format(0)} --overwrite").refuses("Another fit is")
        with pytest.raises(uq.InputError, match="another command is saving"):
            model.save("out", overwrite=True)


@pytest.mark.parametrize("name", ["unfinished.json", "log.jsonl", "uqflax.json", "history.csv"])
@pytest.mark.parametrize("text", ["{}", '{"id": 1, "origin": "Peru"}'])
def test_a_users_file_with_one_of_our_names_is_refused(uqflax, name, text):
    put({name: text})
    assert uqflax(f"{FIT} --overwrite").refuses(f"has a {name}")
    assert contents() == {name: text.encode()}


@pytest.mark.parametrize("entry", ["../new.csv", "link/new.csv", "..", "{}/new.csv"])
def test_a_pointer_cannot_remove_what_lies_outside(uqflax, entry, tmp_path):
    put({files.POINTER: json.dumps({"entries": {}, "discarded": [entry.format(tmp_path)]})})
    Path("out/link").symlink_to(tmp_path)
    assert uqflax(FIT).refuses("uqflax.json that is damaged") and Path("new.csv").exists()


@pytest.mark.parametrize(
    "pointer",
    [
        {"entries": {}, "discarded": [".uqflax-a/new.csv"]},
        {"entries": {".uqflax-a/new.csv": "notes.txt"}, "discarded": []},
    ],
)
def test_a_pointer_changes_nothing_through_a_link(uqflax, pointer, tmp_path):
    put({files.POINTER: json.dumps(pointer), "notes.txt": "other"})
    Path("out/.uqflax-a").symlink_to(tmp_path)
    before = Path("new.csv").read_bytes()
    assert uqflax(FIT).refuses("uqflax.json that is damaged")
    assert Path("new.csv").read_bytes() == before


@pytest.mark.parametrize(
    "line", ["suggest --candidates=new.csv --output", "evaluate --data=new.csv --report"]
)
def test_a_result_never_replaces_the_data_that_it_leaves_out(uqflax, line):
    before = Path("new.csv").read_bytes()
    assert uqflax(f"{line}=./new.csv --workdir=run --overwrite").refuses("holds the data")
    assert Path("new.csv").read_bytes() == before


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_refused_overwrite_changes_nothing(uqflax, workdir, is_finished):
    shutil.copytree(workdir, "out") if is_finished else stop("out")
    before = contents()
    for flags in ("--log_targets=nothing", "--method=dropout --dropout=0"):
        assert uqflax(f"{FIT} --overwrite {flags}").status == 2
        assert contents() == before


def test_a_run_keeps_its_log_until_it_is_replaced(uqflax, workdir):
    shutil.copytree(workdir, "out")
    log = contents()["log.jsonl"]
    assert uqflax(f"{FIT} --overwrite --learning_rate=1e20").status == 1
    stop("out", seed=1, overwrite=True)
    assert contents()["log.jsonl"] == log and uq.load("out").config.seed == 0
    small.fit(*small.curve(), workdir="out", seed=1)
    lines = contents()["log.jsonl"].splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(20, 201, 20))
    assert lines != log.splitlines() and "unfinished.jsonl" not in contents()


def test_a_model_is_not_saved_over_a_stopped_fit_unasked(uqflax, model):
    stop("out")
    with pytest.raises(uq.InputError, match="already holds a run"):
        model.save("out")


def test_a_fit_over_a_sweep_leaves_nothing_of_it(uqflax):
    put(USERS)
    assert uqflax(SWEEP).status == 0
    small.table(40, seed=1).to_csv("new.csv", index=False)
    assert uqflax("recalibrate --workdir=out --data=new.csv --output=out --overwrite").status == 0
    assert {"sweep.csv", "log.jsonl"} <= contents().keys()  # They still tell of its training.
    assert uqflax(f"{FIT} --seed=1 --overwrite").status == 0
    left = contents()
    assert "sweep.csv" not in left and os.listdir("out/cells") == ["notes.json"]  # noqa: PTH208
    assert {name: left[name].decode() for name in USERS} == USERS


def test_names_stay_text_in_the_files_of_a_comparison(uqflax, monkeypatch):
    formula, markup = "=SUM(A1)", "<img src=x onerror=f()>![a](b)"
    table = small.table().rename(columns={"energy": formula})
    table.assign(**{markup: table[formula] ** 2}).to_csv("runs.csv", index=False)
    monkeypatch.setattr("uqflax.report.comparison.render", lambda _: "")
    line = "compare --data=runs.csv --methods=ensemble --folds=2 --steps=20 --workdir=out"
    assert uqflax(line, "--members=2", "--depth=0", f"--target={formula},{markup}").status == 0
    assert set(pd.read_csv("out/comparison.csv").target) == {f"'{formula}", markup}
    markdown = Path("out/comparison.md").read_text()
    assert not set("<[") & set(markdown) and "&#60;img src=x" in markdown


def test_a_log_target_has_a_median_and_its_name_makes_a_round_trip(uqflax):
    name = "=SUM(A1)"
    for file in ("runs.csv", "new.csv"):
        pd.read_csv(file).rename(columns={"energy": name}).to_csv(file, index=False)
    model = small.fit("runs.csv", name, scaling=uq.Scaling(log_targets=name), workdir="out")
    assert uqflax("predict --workdir=out --data=new.csv --output=p.csv").status == 0
    median = pd.read_csv("p.csv")[f"'{name}_median"].to_numpy()
    np.testing.assert_allclose(model.predict("new.csv").cdf(median), 0.5, atol=1e-6)
    before, after = (uqflax(f"evaluate --workdir=out --json --data={n}.csv") for n in ("new", "p"))
    assert json.loads(after.out)["nll"] == json.loads(before.out)["nll"]
    checked = uqflax("check --data=p.csv --json", f"--target={name}")
    assert checked.status == 0 and f'"{name}"' in checked.out

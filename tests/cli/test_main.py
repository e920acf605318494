import importlib.util
import json
import os
import re
import subprocess
import sys
import warnings

import pytest

from uqflax.cli.main import COMMANDS, main
from uqflax.errors import UqflaxWarning
from uqflax.model.config import CHOICES

FIT = "fit --data=runs.csv --target=energy --workdir=out"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_a_short_help_and_a_full_one(uqflax, command):
    assert command in uqflax("--help").out
    short, full = uqflax(f"{command} --help"), uqflax(f"{command} --helpfull")
    assert short.status == full.status == 0
    assert len(short.out.splitlines()) < 40
    assert len(full.out) > len(short.out)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_short_help_gives_real_flags_with_their_real_defaults(uqflax, command):
    sections = importlib.import_module(f"uqflax.cli.{command}").FLAGS.values()
    helps = {flag.name: flag.help for section in sections for flag in section}
    text = uqflax(f"{command} --help").out
    assert set(re.findall(r"--(\w+)", text)) <= {*helps, "helpfull"} | CHOICES.keys()
    entries = re.findall(r"^  --(\w+) *(.*(?:\n {20}.*)*)", text, re.MULTILINE)
    assert len(entries) >= 5
    for name, entry in entries:
        _, _, default = " ".join(entry.split()).partition("Default: ")
        assert not default or f"Default: {default}" in helps[name]


def test_the_help_of_fit_names_every_built_in_choice(uqflax):
    text = " ".join(uqflax("fit --help").out.split())
    for choice, known in CHOICES.items():
        assert f"--{choice} One of {', '.join(known)}, or your own" in text


@pytest.mark.parametrize("line", ["--help", "fit --help", "predict --data=a.csv -h"])
def test_help_imports_nothing_slow(line):
    command = [sys.executable, "-X", "importtime", "-m", "uqflax", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.split()[-1] for row in done.stderr.splitlines()}
    assert "uqflax.cli.main" in imported and "numpy" not in imported


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fitt", "Did you mean fit?"),
        ("fit", "--data is needed"),
        ("fit runs.csv", "Unexpected 'runs.csv'"),
        ("fit --data=runs.csv --target=energy", "--workdir is needed"),
        ("fit --data=runs.csv --workdir=out", "with --target"),
        (f"{FIT} --overwrite False", "Unexpected 'False'"),
        (f"{FIT} --overwrite=maybe", "overwrite"),
        (f"{FIT} --nooverwrite=true", "does not take an argument"),
        (f"{FIT} --seed", "seed"),
        (f"{FIT} --steps=1.5", "--steps must be a whole number, not '1.5'"),
        (f"{FIT} --member=3", "Did you mean --members?"),
        (f"{FIT} --epochs=3", "Did you mean --steps?"),
        (f"{FIT} --task=classification", "looks like a measurement"),
        (f"{FIT} --members=three", "--members must be a whole number, not 'three'"),
        (f"{FIT} --members=0", "members must be at least 1"),
        (f"{FIT} --learning_rate=nan", "a finite number"),
        (f"{FIT} --passes=5", "--passes is for --method=dropout"),
        (f"{FIT} --method.steps=5", "The method has no option 'steps'"),
        (f"{FIT} --metod.members=5", "Did you mean"),
        ("predict --workdir=out --data=new.csv --method.passes=5", "has no option --method.passes"),
        (f"{FIT} --method=ensembel", "Did you mean 'ensemble'?"),
        (f"{FIT} --optimizer=adamm", "Did you mean"),
        (f"{FIT} --network=nowhere.Net", "Cannot import nowhere.Net"),
        (f"{FIT} --features=mas", "'mass'"),
        (f"{FIT} --data=absent.csv", "Cannot read absent.csv"),
        (f"{FIT} --workdir=runs.csv", "no directory that can be written to"),
        (f"{FIT} --test_fraction=0.95", "Too few rows"),
        (f"{FIT} --log_targets=mass", "mass"),
        (f"{FIT} --config=absent.py", "no config file"),
        (f"{FIT} --config=runs.csv", "must define get_config()"),
        ("predict --workdir=out --data=new.csv", "holds no uqflax run"),
        ("predict --workdir=out --data=new.csv --coverage=90", "coverage must be below 1"),
        ("predict --workdir=out --data=new.csv --output=p.xlsx", "End its name in .csv"),
        ("predict --workdir=out --data=new.csv --output=new.csv", "pass --overwrite"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(uqflax, tmp_path, line, message):
    assert uqflax(line).refuses(message)
    assert not (tmp_path / "out").exists()


def test_the_real_program(uqflax, workdir):
    line = f"evaluate --workdir={workdir} --data=new.csv --json"
    done = subprocess.run(
        [sys.executable, "-m", "uqflax", *line.split()], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["nll"] == pytest.approx(
        json.loads(uqflax(line).out)["nll"], 1e-5
    )


def test_help_sets_each_command_apart(uqflax):
    assert "  recalibrate  Calibrate" in uqflax("--help").out


def test_a_warning_that_recurs_is_shown_once(monkeypatch, capsys):
    def repeat(_):
        for _ in range(2):
            with warnings.catch_warnings():
                warnings.warn("Again.", UqflaxWarning, stacklevel=1)

    monkeypatch.setattr("uqflax.cli.main._dispatch", repeat)
    assert main(["fit"]) == 0
    assert capsys.readouterr().err == "Warning: Again.\n"


@pytest.mark.skipif(importlib.util.find_spec("jax_plugins"), reason="It may find a real GPU.")
def test_a_fall_back_to_the_cpu_is_shown_and_other_libraries_stay_quiet():
    script = """
import logging
from jax._src import hardware_utils
from uqflax.cli import main

def dispatch(_):
    import jax
    logging.getLogger("absl").error("Pages from Orbax")
    jax.devices()

hardware_utils.has_visible_nvidia_gpu = lambda: True
main._dispatch = dispatch
main.run()
"""
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run([sys.executable, "-c", script, "fit"], capture_output=True, env=env)
    assert b"Falling back to cpu" in done.stderr and b"Orbax" not in done.stderr


@pytest.mark.slow
def test_a_busy_bucket_is_one_line(uqflax, monkeypatch):
    from gcsfs.retry import HttpError

    def busy(*_):
        raise HttpError({"code": 503, "message": "Backend Error"})

    monkeypatch.setattr("uqflax.files.Directory.pointer", busy)
    assert uqflax(FIT).refuses("The bucket failed: Backend Error, 503", status=1)

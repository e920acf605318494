import json

import numpy as np
import pytest

from uqflax.cli.main import main

NORMAL = "tests.studies.normal"
OWN = [f"--{name}={NORMAL}.{name}" for name in ("prior", "simulate", "fit", "log_likelihood")]
NARROW = [*OWN, f"--fit={NORMAL}.fit(spread=0.5)"]


@pytest.mark.slow
def test_mcmc_passes_on_the_classes_of_a_table(tmp_path, capsys):
    rows = (f"{x:.3f},{'abc'[i % 3]}\n" for i, x in enumerate(np.linspace(0, 9, 30) ** 2))
    (tmp_path / "runs.csv").write_text("mass,kind\n" + "".join(rows))
    flags = ["--target=kind", "--rows=10", "--depth=0", "--replicates=60", "--draws=40", "--strict"]
    assert main(["sbc", f"--data={tmp_path / 'runs.csv'}", *flags]) == 0
    printed = capsys.readouterr().out
    for words in ("10 rows of", "categorical", "logit at new input", "of 160 draws", "SBC: pass"):
        assert words in printed


@pytest.mark.slow
def test_only_strict_turns_a_fail_into_a_status(capsys):
    assert main(["sbc", *NARROW]) == 0
    assert "too narrow" in capsys.readouterr().out
    assert main(["sbc", *NARROW, "--strict", "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["shapes"]["theta"] == "too narrow"


def test_a_config_file_holds_functions_and_results_are_not_overwritten(tmp_path, capsys):
    config = tmp_path / "own.py"
    config.write_text(
        f"from {NORMAL} import *\n"
        "def get_config():\n"
        "    return dict(prior=prior, simulate=simulate, fit=fit, quantities={'gap': distance})\n"
    )
    command = ["sbc", f"--config={config}", f"--workdir={tmp_path / 'out'}"]

    def saved():
        return json.loads((tmp_path / "out" / "sbc.json").read_text())

    assert main(command) == 0
    assert (saved()["status"], list(saved()["shapes"])) == ("pass", ["theta", "gap"])
    assert "gap · uniform" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert main([*command, "--replicates=60"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert np.shape(saved()["ranks"]) == (500, 2)
    assert main([*command, "--replicates=60", "--overwrite"]) == 0
    assert np.shape(saved()["ranks"]) == (60, 2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method=dropout"], "no prior"),
        (OWN[:2], "--fit is needed"),
        ([*OWN, "--chains=2"], "--chains does not apply"),
        (["--replicates=0"], "at least 2"),
        (["--test_fraction=0.2"], "no option"),
    ],
)
def test_bad_flags_get_one_line(flags, words, capsys):
    assert main(["sbc", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line

"""The experiments and the named runs keep up with the library."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import small
from uqflax.cli import compare, fit, sweep
from uqflax.cli.flags import build, parse
from uqflax.data.schema import Columns
from uqflax.data.sources import Source

ROOT = Path(__file__).parents[2]
NEED_PEERS = {"batched_torch", "with_bde", "with_torch", "with_torch_uncertainty"}
# In a process of their own, since they define global flags. Two may give one flag's name.
IMPORT_EACH = """
import importlib, sys
from absl import flags

for module in sys.argv[1:]:
    flags.FLAGS.remove_flag_values(list(flags.FLAGS))
    importlib.import_module(module)
"""


def test_the_experiments_import():
    files = [file for file in ROOT.glob("experiments/**/*.py") if file.stem not in NEED_PEERS]
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    assert "experiments.known_noise" in modules
    command = [sys.executable, "-c", IMPORT_EACH, *modules]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.py")), ids=lambda file: file.stem)
def test_a_config_sets_valid_options(file, monkeypatch):
    monkeypatch.syspath_prepend(file.parent)  # so that what parsing adds to the path is undone
    commands = {"fit": fit, "sweep": sweep, "compare": compare}
    name = re.search(rf"uqflax ({'|'.join(commands)}) ", file.read_text())[1]
    values = parse(name, [f"--config={file}"], commands[name].FLAGS)
    assert build(Source, values).data == values["data"]
    assert build(Columns, values).target == values.get("target", ())
    x, y = small.curve()
    if values["data"].startswith("tfds:"):
        x, y = x.repeat(32, axis=1).reshape(-1, 8, 8, 1), small.labels(y)
    data = fit.read_data(values) if "support" in values else small.dataset(x, y)
    if name == "compare":
        configs = compare.configs_for(values, data, build(compare.Study, values).variants())
    else:
        configs = {name: fit.config_for(values, data)}
    assert {config.seed for config in configs.values()} == {values.get("seed", 0)}

import ast
import subprocess
import sys
from pathlib import Path

import uqflax

ROOT = Path(uqflax.__file__).parent
LAYERS = [
    "__init__ __main__",
    "cli",
    "reporting",
    "studies sklearn",
    "model",
    "report",
    "plots",
    "diagnostics",
    "conformal",
    "calibration scores",
    "methods",
    "predictive",
    "engine",
    "networks likelihoods data",
    "factories files",
    "options",
    "errors",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = (f"{prefix}{alias.name}.__init__".split(".") for alias in node.names)
            yield from (path[1] for path in paths if path[0] == "uqflax")


def test_imports_point_down():
    upward = [
        f"{file.relative_to(ROOT)} imports {part}"
        for file in ROOT.rglob("*.py")
        for own in [file.relative_to(ROOT).parts[0].removesuffix(".py")]
        for part in imported_parts(file)
        if part != own and DEPTH[part] <= DEPTH[own]
    ]
    assert not upward


def test_importing_changes_no_setting_and_starts_no_device():
    script = """
import sys, uqflax
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for name in uqflax.__all__:
    getattr(uqflax, name)
assert before.items() <= jax.config.values.items()
assert not {"wandb", "tensorflow_datasets", "blackjax", "matplotlib"} & set(sys.modules)
uqflax.use_all_cores()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

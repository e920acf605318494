import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import uqflax
from uqflax.methods import METHODS

ROOT = Path(uqflax.__file__).parent
LAYERS = [
    "__init__ __main__",
    "cli",
    "tracking",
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
    "networks likelihoods to_onnx",
    "data",
    "tables",
    "factories files",
    "options",
    "errors",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def name_of(file):
    return ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(file): file for file in ROOT.rglob("*.py")}


def imported(file):
    """The package's own modules that a file imports."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            home = getattr(node, "module", None)
            names = (f"{home}.{alias.name}" if home else alias.name for alias in node.names)
            yield from filter(FILES.get, (name if name in FILES else home for name in names))


def part_of(module):
    return f"{module}.__init__".split(".")[1]


def test_imports_point_down():
    graph = {name: set(imported(file)) for name, file in FILES.items()}
    upward = [
        f"{name} imports {other}"
        for name, others in graph.items()
        for other in others
        if part_of(other) != part_of(name) and DEPTH[part_of(other)] <= DEPTH[part_of(name)]
    ]
    assert not upward
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)  # no cycle


def test_only_a_command_shares_the_name_of_a_file():
    names = [file.name for name, file in FILES.items() if part_of(name) != "cli"]
    assert {name for name in names if names.count(name) > 1} == {"__init__.py"}


def test_only_methods_name_a_method():
    names = {kind.__name__ for kind in METHODS.values()}
    for name, file in FILES.items():
        if part_of(name) != "methods":
            nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
            homes = (n for n in nodes if "uqflax.methods" in str(getattr(n, "module", "")))
            assert not names & {alias.name for node in homes for alias in node.names}, name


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

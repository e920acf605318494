"""Error bars for neural networks, and checks on whether they can be believed."""

import ast
import importlib
from pathlib import Path
from typing import Any

# Names load on first use, so that `uqflax --help` and the array diagnostics need no JAX.
_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
_HOMES = {alias.name: line.module for line in _STUB.body for alias in line.names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uqflax' has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"uqflax.{name}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

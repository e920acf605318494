"""Error bars for neural networks, and checks on whether they can be believed."""

import lazy_loader

# __init__.pyi lists the public names. They load on first use, so that `--help` needs no JAX.
try:  # SHIM: keep only the next line, once the imports of __init__.pyi are relative
    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
except ValueError:  # SHIM
    import ast
    from pathlib import Path

    _homes: dict = {}
    for _line in ast.parse(Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8")).body:
        _homes.setdefault(_line.module.partition(".")[2], []).extend(a.name for a in _line.names)
    __getattr__, __dir__, __all__ = lazy_loader.attach(__name__, _homes.pop(""), _homes)

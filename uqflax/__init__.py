"""Error bars for neural networks, and checks on whether they can be believed."""

import lazy_loader

# __init__.pyi lists the public names. They load on first use, so that `--help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

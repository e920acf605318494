"""A JAX function of one row as an ONNX graph of any number of rows.

`interpreter` walks the jaxpr. A primitive has a rule in `operators`, which gives ONNX nodes, or one
in `rewrites`, which gives simpler JAX.
"""

from uqflax.to_onnx.interpreter import translate

__all__ = ["translate"]

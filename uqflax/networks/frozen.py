"""Which of a module's arrays the patterns of `trainable` freeze, and which layers they fix."""

import fnmatch
import itertools
from collections.abc import Collection, Iterable

from flax import nnx

from uqflax.errors import InputError
from uqflax.networks.template import Template
from uqflax.tables.names import few


def unmatched(template: Template, patterns: Iterable[str]) -> frozenset[str]:
    """The paths that no pattern matches. A layer's path matches all that lies within it."""
    paths, matched = template.specs.keys(), set()
    for pattern in patterns:
        found = {*fnmatch.filter(paths, pattern), *fnmatch.filter(paths, f"{pattern}.*")}
        if not found:
            raise InputError(
                f"The trainable pattern {pattern!r} matches no weight. "
                f"The network has {few(template.params.specs, 40)}."
            )
        matched |= found
    return frozenset(paths - matched)


def frozen_layers(template: Template, frozen: Collection[str]) -> frozenset[str]:
    """The paths of the layers that have parameters, and no array but frozen ones."""
    with_params = {layer for path in template.params.specs for layer in lineage(path)}
    owned = {layer for path in template.specs if path not in frozen for layer in lineage(path)}
    return frozenset(with_params - owned)


def set_to_inference(module: nnx.Module, layers: frozenset[str]) -> list[nnx.Module]:
    """Turn off dropout and fix the statistics within these layers. Returns all that is in them."""
    within = [
        layer
        for path, layer in (nnx.iter_modules(module) if layers else ())
        if not layers.isdisjoint(lineage(".".join(map(str, path))))
    ]
    for layer, flag in itertools.product(within, ("deterministic", "use_running_average")):
        if hasattr(layer, flag):
            setattr(layer, flag, True)
    return within


def lineage(path: str) -> list[str]:
    """The path, and those of the layers that it lies within."""
    return list(itertools.accumulate(path.split("."), "{}.{}".format))

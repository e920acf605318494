"""Weights that the user gives to start from: a whole network, or a part whose place is found."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Var

from uqflax.errors import InputError, warn
from uqflax.networks.analysis import is_within
from uqflax.networks.architecture import Architecture, Weights
from uqflax.networks.template import Arrays, arrays_of, by_path, is_key, to_host
from uqflax.networks.trunk import downstream
from uqflax.tables.names import few, listing

Part = nnx.Module | nnx.State | Mapping[Any, Any]
Start = Part | Sequence[Part]


def read_start(architecture: Architecture, start: Start) -> tuple[Weights | None, Arrays]:
    """What `start` gives of the members' own weights, as (parts, ...), and of the frozen ones."""
    first, *others = parts = [_placed(architecture, part) for part in _parts(start)]
    for path in sorted({path for part in others for path in part.keys() ^ first.keys()})[:1]:
        raise InputError(f"Only some parts of start have the weight {path}. Give all the same.")
    frozen = {p: to_host(first[p], a) for p, a in architecture.frozen_specs.items() if p in first}
    for path, array in frozen.items():
        spec = architecture.template.specs[path]
        if any(not np.array_equal(to_host(part[path], spec), array) for part in others):
            raise InputError(
                f"The frozen weight {path} differs between the parts of start, but members share "
                "it. Make it trainable, or give one part."
            )
    if drawn := _left_to_chance(architecture, frozen):
        warn(
            [
                f"start lacks the frozen {few(drawn)}, so the network's random first values stay "
                "for good. Give them in start, or make them trainable."
            ]
        )
    own = first.keys() - frozen.keys()
    if architecture.trainable and not others:
        own -= _idle_adapters(first, own)
    members = [architecture.weights_from({path: part[path] for path in own}) for part in parts]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *members) if own else None, frozen


def start_bytes(start: Start) -> Iterator[bytes]:
    """All that tells one start from another."""
    for part in _parts(start):
        if isinstance(part, nnx.Module):
            arrays = jax.tree.leaves(nnx.state(part, nnx.Not(nnx.RngState)))
        else:
            named = dict(sorted(_arrays(part).items()))
            arrays = [" ".join(named), *named.values()]
        for array in arrays:
            are_keys = isinstance(array, jax.Array) and is_key(array.dtype)
            yield np.asarray(jax.random.key_data(array) if are_keys else array).tobytes()


def _parts(start: Start) -> Sequence[Part]:
    parts: Any = start if isinstance(start, list | tuple) else [start]
    for part in parts or [start]:
        if not isinstance(part, nnx.Module | Mapping):
            raise InputError(
                "start must be an NNX module, an nnx.State, a dict of modules or arrays by path, "
                f"or a list of those, not {'an empty list' if not parts else type(part).__name__}."
            )
    return parts


def _leaves(part: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The modules, variables and arrays within any dicts."""
    if isinstance(part, nnx.Module) or not isinstance(part, Mapping):
        yield path, part
        return
    for key, value in part.items():
        yield from _leaves(value, _join(path, *(key if isinstance(key, tuple) else [key])))


def _arrays(part: Part) -> Arrays:
    """By path, without random streams and what calls have sown."""
    arrays: Arrays = {}
    for path, value in _leaves(part):
        if isinstance(value, nnx.Module):
            sown = by_path(nnx.state(value, nnx.Intermediate))
            found = {name: a for name, a in arrays_of(value).items() if name not in sown}
        elif isinstance(value, nnx.Variable):
            is_weight = not isinstance(value, nnx.RngState | nnx.Intermediate)
            found = by_path(value.get_value()) if is_weight else {}
        else:
            found = {"": value}
        for name, array in found.items():
            if (whole := _join(path, name)) in arrays:
                raise InputError(f"start gives the weight {whole} twice. Give it once.")
            arrays[whole] = array
    return arrays


def _placed(architecture: Architecture, part: Part) -> Arrays:
    """A part's arrays by their paths in the network: as they are, or in the one layer they fit."""
    template, given = architecture.template, _arrays(part)
    if not given:
        raise InputError("start holds no weights. Give some, or leave it out.")
    specs, modules = template.specs, [at for at, a in _leaves(part) if isinstance(a, nnx.Module)]
    no_weights = *architecture.analysis.recorded, *template.rngs.specs
    # A pretrained module may lack the adapters and the head that were added to it.
    optional = {p for p, v in template.variables.items() if isinstance(v, nnx.LoRAParam)}
    optional |= architecture.shapes.keys() if architecture.trainable else set()

    def moved_to(layer: str) -> Arrays:
        moved = {_join(layer, path): array for path, array in given.items()}
        return {
            path: array
            for path, array in moved.items()
            if path in specs or not any(is_within(path, name) for name in no_weights)
        }

    def misfits(layer: str) -> list[str]:
        found = {path: list(np.shape(array)) for path, array in moved_to(layer).items()}
        wanted = {
            path: list(spec.shape)
            for path, spec in specs.items()
            if path in found
            or (path not in optional and any(_lies_in(path, _join(layer, at)) for at in modules))
        }
        return [
            f"The weight {path} is {found.get(path, 'absent')} in start, but "
            f"{wanted.get(path, 'absent')} in the network."
            for path in sorted(found.keys() | wanted.keys())
            if found.get(path) != wanted.get(path)
        ]

    if not misfits(""):
        return moved_to("")
    names = collections.Counter({"": 0})  # by layer, how many of the given paths it has
    for steps in (path.split(".") for path in specs):
        names.update(_join(*steps[:i]) for i in range(len(steps)) if _join(*steps[i:]) in given)
    most = max(names.values())
    faults = {layer: misfits(layer) for layer, count in names.items() if count == most}
    fitting = [layer for layer in faults if not faults[layer]]
    if len(fitting) > 1:
        raise InputError(
            f"The weight {next(iter(given))} of start fits in each of {listing(fitting)}. "
            f"Name the layer, as in start={{{fitting[0]!r}: ...}}."
        )
    if not fitting:
        raise InputError(
            f"{min(faults.values(), key=len)[0]} Give the network that made it, or a dict of "
            f"the parts that fit, by their paths among {few(template.params.specs)}."
        )
    return moved_to(fitting[0])


def _left_to_chance(architecture: Architecture, given: Arrays) -> list[str]:
    """The frozen parameters that are neither given, nor loaded by the factory."""
    params = architecture.template.params.specs
    paths = [path for path in architecture.frozen_specs if path in params and path not in given]
    if not paths:
        return []

    def draw(key: jax.Array) -> list:
        return list(map(arrays_of(architecture.build(key)).get, paths))

    jaxpr = jax.make_jaxpr(draw)(jax.random.key(0)).jaxpr
    random = downstream(jaxpr, jaxpr.invars)
    pairs = zip(paths, jaxpr.outvars, strict=True)
    return [path for path, var in pairs if isinstance(var, Var) and var in random]


def _idle_adapters(arrays: Arrays, own: set[str]) -> set[str]:
    """While an adapter's B is 0, its A changes no output, so each member can draw its own."""
    pairs = {path: path.removesuffix("a") + "b" for path in own if path.endswith("lora_a")}
    return {a for a, b in pairs.items() if b in arrays and not jnp.any(arrays[b])}


def _lies_in(path: str, layer: str) -> bool:
    return not layer or is_within(path, layer)


def _join(*steps: Any) -> str:
    return ".".join(str(step).replace("/", ".") for step in steps if step != "")

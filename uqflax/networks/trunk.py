"""The trunk of a network: all that it computes from frozen weights and the batch alone.

It is found in the jaxpr, so it needs no particular module. A `jit`, `scan` or `remat` that also
takes a member's own weights or keys counts as the member's as a whole.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var
from jax.typing import DTypeLike

from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.errors import InputError
from uqflax.networks.analysis import PRODUCTS, count_activations, primitives
from uqflax.networks.architecture import Architecture, Profile, Weights
from uqflax.networks.template import Arrays, Mode
from uqflax.options import Options, traced

Pass = tuple[Mode, DTypeLike | None]  # the mode and the dtype of a call of `Architecture.apply`
# A value of the trunk, whatever the count of rows: its primitive, which of how many such, and
# which of that one's results.
Place = tuple[str, int, int, int]


def hoist_shared(function: Callable, stacked: Any) -> Callable:
    """`function` of one of the stacked draws, with all that needs no draw computed now.

    `vmap` shares such work by itself, but a loop over the draws would repeat it.
    """
    draw = jax.tree.map(lambda array: array[0], stacked)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(draw)
    jaxpr, own = closed.jaxpr, downstream(closed.jaxpr, closed.jaxpr.invars)
    if jaxpr.effects:
        return function
    read = [var for e in jaxpr.eqns if own.intersection(e.outvars) for var in e.invars]
    shared = [var for var in _variables([*read, *jaxpr.outvars]) if var not in own]
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    known = dict(zip(shared, _evaluate(jaxpr, constants, shared), strict=True))
    results = jax.tree.structure(shapes)

    def rest(draw: Any) -> Any:
        given = known | dict(zip(jaxpr.invars, jax.tree.leaves(draw), strict=True))
        return jax.tree.unflatten(results, _evaluate(jaxpr, given, jaxpr.outvars))

    return rest


class AfterTrunk(Options):
    """An architecture whose inputs are its trunk's features. In all else it is the `whole` one."""

    whole: Architecture = traced()
    # For each pass, the names of the features that it reads, and their places.
    cuts: tuple[tuple[Pass, tuple[tuple[str, Place], ...]], ...]
    specs: tuple[tuple[str, jax.ShapeDtypeStruct], ...]  # of one row's features
    profile: Profile

    @classmethod
    def cut(
        cls, whole: Architecture, passes: Sequence[Pass], dropout: float | None, rows: int
    ) -> Self | None:
        """Traced with this many rows. None if the trunk has no product, or no fixed form."""
        cuts, specs, trunks, rests = [], {}, dict[str, int](), []
        for how in passes:
            call, other = (_Call.abstract(whole, how, dropout, n) for n in (rows, 2))
            places = call.frontier(rows)
            wanted = [call.trunk[place] for place in places]
            trunk = _part(call.jaxpr, call.jaxpr.constvars + call.jaxpr.invars, wanted)
            if call.jaxpr.effects or primitives(trunk).isdisjoint(PRODUCTS):
                return None
            # Passes whose trunks are the same share their features.
            number = trunks.setdefault(str(trunk), len(trunks))
            cut = tuple((f"{number}.{i}", place) for i, place in enumerate(places))
            for (name, place), var in zip(cut, wanted, strict=True):
                shape, dtype = _form(var)
                if _form(other.trunk.get(place)) != ((2, *shape[1:]), dtype):
                    return None
                specs[name] = jax.ShapeDtypeStruct(shape[1:], dtype)
            cuts.append((how, cut))
            rests.append(_part(call.jaxpr, wanted, call.jaxpr.outvars))
        profile = whole.profile._replace(
            activations=max(count_activations(rest, nested=True) // rows + 1 for rest in rests),
            convolves=any("conv_general_dilated" in primitives(rest) for rest in rests),
        )
        return cls(whole=whole, cuts=tuple(cuts), specs=tuple(specs.items()), profile=profile)

    def features(self, x: Inputs, dropout: float | None) -> Arrays:
        """(rows, ...) by name, from the whole network's inputs."""
        features: Arrays = {}
        for how, cut in self.cuts:
            if missing := {name: place for name, place in cut if name not in features}:
                call = _Call.abstract(self.whole, how, dropout, num_rows(x))
                wanted = [call.trunk[place] for place in missing.values()]
                values = _evaluate(call.jaxpr, call.given(self.whole.frozen, None, x), wanted)
                features.update(zip(missing, values, strict=True))
        return features

    def apply(
        self,
        weights: Weights,
        x: Arrays,
        key: jax.Array,
        mode: Mode,
        dtype: DTypeLike | None = None,
        dropout: float | jax.Array | None = None,
    ) -> tuple[jax.Array, Arrays]:
        """`Architecture.apply`, from a batch of features."""
        if (rows := num_rows(x)) == 1:  # JAX leaves some operations out for a single row.
            twice = jax.tree.map(lambda array: jnp.concatenate([array, array]), x)
            outputs, state = self.apply(weights, twice, key, mode, dtype, dropout)
            return take_rows(outputs, slice(1)), state
        own = weights, key, dropout
        call = _Call.trace(self.whole, (mode, dtype), own, rows)
        known = call.given(self.whole.frozen, own, None)
        for name, place in dict(self.cuts)[mode, dtype]:
            if _form(call.trunk.get(place)) != (x[name].shape, x[name].dtype):
                raise InputError(
                    f"The network's frozen layers take other steps for {rows} rows than for other "
                    "batches, so their features cannot be shared. Treat all batches alike."
                )
            known[call.trunk[place]] = x[name]
        return call.results.unflatten(_evaluate(call.jaxpr, known, call.jaxpr.outvars))

    def batch_spec(self, rows: int) -> Arrays:
        return {name: spec.update(shape=(rows, *spec.shape)) for name, spec in self.specs}

    def with_frozen(self, arrays: Arrays) -> Self:
        return self.replace(whole=self.whole.with_frozen(arrays))

    def with_all_dropout(self) -> Self | Architecture:
        return self if (other := self.whole.with_all_dropout()) is self.whole else other

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "whole"), name)


class _Call(NamedTuple):
    """The trace of one pass. Its arguments are the frozen weights, a member's own, and a batch."""

    jaxpr: Jaxpr
    constants: Sequence[Any]
    arguments: tuple  # the variables of each, in its own structure
    results: Any  # their structure
    trunk: dict[Place, Var]  # all that depends on the batch, and on nothing of a member's own

    @classmethod
    def trace(cls, whole: Architecture, how: Pass, own: tuple, rows: int) -> Self:
        """`own` holds a member's weights, key and rate of dropout."""

        def apply(frozen: Arrays, own: tuple, x: Inputs) -> tuple:
            return whole.with_frozen(frozen).apply(own[0], x, own[1], *how, own[2])

        given = whole.frozen, own, whole.batch_spec(rows)
        closed, results = jax.make_jaxpr(apply, return_shape=True)(*given)
        jaxpr = closed.jaxpr
        arguments = jax.tree.unflatten(jax.tree.structure(given), jaxpr.invars)
        members, batch = (jax.tree.leaves(part) for part in arguments[1:])
        shared = downstream(jaxpr, batch) - downstream(jaxpr, members)
        by_primitive = collections.defaultdict(list, {"": [batch]})
        for equation in jaxpr.eqns:
            if shared.intersection(equation.outvars):
                by_primitive[equation.primitive.name].append(equation.outvars)
        trunk = {
            (name, i, len(uses), j): var
            for name, uses in by_primitive.items()
            for i, made in enumerate(uses)
            for j, var in enumerate(made)
        }
        return cls(jaxpr, closed.consts, arguments, jax.tree.structure(results), trunk)

    @classmethod
    def abstract(cls, whole: Architecture, how: Pass, dropout: float | None, rows: int) -> Self:
        return cls.trace(whole, how, (*_member_specs(whole.with_frozen({})), dropout), rows)

    def given(self, *values: Any) -> dict[Var, Any]:
        """The constants, and those of the arguments that are not None."""
        known = dict(zip(self.jaxpr.constvars, self.constants, strict=True))
        for variables, value in zip(self.arguments, values, strict=True):
            if value is not None:
                known.update(zip(jax.tree.leaves(variables), jax.tree.leaves(value), strict=True))
        return known

    def frontier(self, rows: int) -> list[Place]:
        """The last values of the trunk that have their rows on the first axis."""
        by_row = {var: place for place, var in self.trunk.items() if _form(var)[0][:1] == (rows,)}
        rest = _part(self.jaxpr, by_row, self.jaxpr.outvars)
        read = _variables([*(var for e in rest.eqns for var in e.invars), *rest.outvars])
        return [by_row[var] for var in read if var in by_row]


@functools.lru_cache(maxsize=16)
def _member_specs(architecture: Architecture) -> tuple[Weights, Any]:
    """Without the mesh of the first caller, which later ones may not have."""
    specs = jax.eval_shape(lambda: (architecture.init(key := jax.random.key(0)), key))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), specs)


def _form(var: Any) -> tuple:
    """The shape and the dtype."""
    return ((), None) if var is None else (var.aval.shape, var.aval.dtype)


def _variables(atoms: Iterable[Any]) -> list[Var]:
    """In order, without repeats or literals."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def downstream(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """These variables, and all that depend on them."""
    reached = set(sources)
    for equation in jaxpr.eqns:
        if reached.intersection(_variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def _part(jaxpr: Jaxpr, known: Iterable[Var], wanted: Sequence[Any]) -> Jaxpr:
    """The program from the known values to those wanted."""
    known = list(known)
    given, needed, equations = set(known), set(_variables(wanted)), []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars) - given:
            equations.append(equation)
            needed.update(_variables(equation.invars))
    return jaxpr.replace(constvars=[], invars=known, outvars=list(wanted), eqns=equations[::-1])


def _evaluate(jaxpr: Jaxpr, known: dict[Var, Any], wanted: Sequence[Any]) -> list:
    return jax.core.eval_jaxpr(_part(jaxpr, known, wanted), [], *known.values())

"""Options are dataclass fields. Flags, config files and saved configs all derive from them."""

import dataclasses
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax

from uqflax.errors import InputError

BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}


def option(
    default: Any,
    help: str,
    *,
    choices: Iterable[str] = (),
    convert: Callable[[Any], Any] | None = None,
    omit_default: bool = False,
    traced: bool = False,
    **bounds: float,
) -> Any:
    """Declare an option of a method, network or likelihood, as in `rate: float = option(...)`.

    `help` is the sentence that `--help` shows. The value is checked against the field's type, the
    `choices`, and the bounds `above`, `at_least`, `below` and `at_most`; or `convert` takes what
    is given and returns what is kept. In compiled code an option that is typed `float`, or
    is declared `traced`, is a traced float32.

    Give `omit_default` when you add an option to a class that saved runs already use. It is then
    saved only when it is set, so those runs still load and resume.
    """
    metadata = {"help": help, "choices": tuple(choices), "convert": convert, "bounds": bounds}
    marks = {"omit_default": omit_default, "is_leaf": traced}
    return dataclasses.field(default=default, metadata=metadata | marks)


def traced(**arguments: Any) -> Any:
    """Declare a field that holds arrays or further options, and is no option itself."""
    return dataclasses.field(**arguments, metadata={"traced": True, "is_leaf": True})


def value_type(field: dataclasses.Field) -> Any:
    """The declared type of a field, less `| None`."""
    is_union = isinstance(field.type, types.UnionType)
    return typing.get_args(field.type)[0] if is_union else field.type


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True)
class Options:
    """Each subclass is a frozen dataclass that checks its values, and a JAX pytree.

    Floats are the pytree's leaves and all else is its structure. So options that differ only in
    floats can be stacked, and share one compiled program.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))
        leaves = [f.name for f in fields if value_type(f) is float or f.metadata.get("is_leaf")]
        fixed = [f.name for f in fields if f.name not in leaves]

        def flatten(self: Options) -> tuple[list, tuple]:
            return [getattr(self, n) for n in leaves], tuple(getattr(self, n) for n in fixed)

        def unflatten(fixed_values: tuple, leaf_values: Iterable) -> Options:
            self = object.__new__(cls)  # Tracers cannot pass the checks.
            vars(self).update(zip(fixed + leaves, (*fixed_values, *leaf_values), strict=True))
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "help" in field.metadata and not (value is None and _is_optional(field)):
                vars(self)[field.name] = _checked(field, value)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


def saved_values(options: Options) -> dict[str, Any]:
    """The fields that a run records, and that tell it from another."""
    return {
        field.name: value
        for field in dataclasses.fields(options)
        for value in [getattr(options, field.name)]
        if field.repr and not (field.metadata.get("omit_default") and value == field.default)
    }


def _is_optional(field: dataclasses.Field) -> bool:
    return field.default is None or type(None) in typing.get_args(field.type)


def _checked(field: dataclasses.Field, value: Any) -> Any:
    def refuse(wanted: str) -> InputError:
        return InputError(f"{field.name} must be {wanted}, not {value!r}.")

    kind = value_type(field)
    if convert := field.metadata["convert"]:
        return convert(value)
    if kind is bool and not isinstance(value, bool):
        raise refuse("True or False")
    if kind is int and not isinstance(value, numbers.Integral):
        raise refuse("a whole number")
    if kind is float and not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise refuse("a finite number")
    if (choices := field.metadata["choices"]) and value not in choices:
        raise refuse(f"one of {', '.join(choices)}")
    for name, bound in field.metadata["bounds"].items():
        if not BOUNDS[name](value, bound):
            raise refuse(f"{name.replace('_', ' ')} {bound:,}")
    if typing.get_origin(kind) is tuple:
        return (value,) if isinstance(value, str | numbers.Real) else tuple(value)
    return kind(value) if kind in (int, float) else value

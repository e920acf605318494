"""Networks, optimisers and the like as text, such as `optax.sgd(momentum=0.9)`, with no pickle."""

import ast
import contextlib
import contextvars
import dataclasses
import difflib
import functools
import hashlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CodeType, MethodType
from typing import Any, TypeVar

import jax
import numpy as np

from uqflax.errors import InputError
from uqflax.options import Options, saved_values

T = TypeVar("T", bound=Options)
ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")
MAX_NESTING = 8  # of the values within an argument that its text tells apart
_may_import = contextvars.ContextVar("may_import", default=True)


@contextlib.contextmanager
def importing(is_allowed: bool) -> Iterator[None]:
    """Within this, text may name what must be imported, or else only what uqflax lists."""
    token = _may_import.set(is_allowed)
    try:
        yield
    finally:
        _may_import.reset(token)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Factory:
    """A class or function, and keyword arguments for it."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return self.text()

    def __call__(self, *args: Any, **defaults: Any) -> Any:
        return self.function(*args, **{**defaults, **self.arguments})

    def accepts(self, *args: Any, **defaults: Any) -> bool:
        """Whether a call with these arguments matches the function's signature."""
        try:
            self._signature.bind(*args, **{**defaults, **self.arguments})
        except TypeError:
            return False
        return True

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return self._signature.parameters

    @property
    def _signature(self) -> inspect.Signature:
        function: Any = self.function
        # The metaclass of NNX modules hides their arguments behind (*args, **kwargs).
        is_class = isinstance(function, type)
        return inspect.signature(MethodType(function.__init__, function) if is_class else function)

    def text(self, known: Mapping[str, Any] | None = None) -> str:
        """The text that `as_factory` reads back, provided that the function can be imported."""
        function = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        path = f"{function.__module__}.{function.__qualname__}"
        name = next((short for short, item in (known or {}).items() if item is function), path)
        arguments = ", ".join(f"{key}={_text(value)}" for key, value in self.arguments.items())
        return f"{name}({arguments})"

    # Equal factories share compiled programs, so arguments that have no hash count by identity.
    def _identity(self) -> tuple:
        leaves, structure = jax.tree.flatten(dict(self.arguments))
        return self.function, structure, *(v if isinstance(v, Hashable) else id(v) for v in leaves)

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factory) and self._identity() == other._identity()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Deferred(Factory):
    """Saved text that is read only when it is called. Until then `function` gives its signature."""

    saved: str = ""
    known: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_trusted: bool = False

    def __call__(self, *args: Any, **defaults: Any) -> Any:
        with importing(self.is_trusted):
            factory = as_factory(self.saved, self.known)
        return factory(*args, **defaults)

    def text(self, known: Mapping[str, Any] | None = None) -> str:
        return self.saved

    def _identity(self) -> tuple:
        return self.saved, self.is_trusted


def as_factory(given: Any, known: Mapping[str, Any] | None = None) -> Factory:
    """From a callable, a `functools.partial`, or text. `known` gives short names their meaning."""
    if isinstance(given, Factory):
        return given
    if isinstance(given, str):
        name, arguments = _parse(given)
        return Factory(_find(name, known or {}), arguments)
    if isinstance(given, functools.partial) and not given.args:
        return Factory(given.func, given.keywords)
    if not callable(given):
        raise InputError(f"{given!r} is no class or function, and not the name of one.")
    return Factory(given)


def choose(given: Any, base: type[T], known: Mapping[str, type[T]]) -> T:
    """An instance of `base`, from one, from its class, or from text such as "mlp(width=32)"."""
    if isinstance(given, base):
        return given
    factory = as_factory(given, known)
    if not (isinstance(factory.function, type) and issubclass(factory.function, base)):
        raise InputError(f"{given!r} is no {base.__name__}. Choose from {', '.join(known)}.")
    if not factory.accepts():
        raise InputError(
            f"{factory.text(known)} has wrong arguments. It takes: {', '.join(factory.parameters)}."
        )
    return factory()


def describe(chosen: Options | Factory, known: Mapping[str, Any], brief: bool = False) -> str:
    """The text that `choose` or `as_factory` reads back; if `brief`, only what is set."""
    if isinstance(chosen, Options):
        values = saved_values(chosen)
        hidden = {f.name for f in dataclasses.fields(chosen) if "traced" in f.metadata}
        shown = {k: v for k, v in values.items() if v is not None and k not in hidden}
        chosen = Factory(type(chosen), shown if brief else values)
    return chosen.text(known)


def _text(value: Any, depth: int = MAX_NESTING) -> str:
    """`repr`, but with no memory address and nothing elided, so that every process agrees."""

    def inner(*values: Any) -> str:
        return ", ".join(_text(item, depth - 1) for item in values)

    plain = repr(value)
    if isinstance(value, set | frozenset) and len(value) > 1:  # Their order varies by process.
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, str) or not (ADDRESS.search(plain) or "..." in plain):
        return plain
    if not depth:
        return f"<{type(value).__qualname__}>"
    if isinstance(value, list | tuple):
        return f"[{inner(*value)}]" if isinstance(value, list) else f"({inner(*value)},)"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{inner(key)}: {inner(item)}' for key, item in value.items())}}}"
    name = getattr(value, "__qualname__", None)
    if name and "<" not in name and not inspect.ismethod(value):
        return f"{getattr(value, '__module__', '')}.{name}"
    digest = hashlib.sha256(inner(*_parts(value)).encode()).hexdigest()[:12]
    return f"<{name or type(value).__qualname__} {digest}>"


def _parts(value: Any) -> list:
    """What tells apart objects that have no name to be imported by."""
    value = inspect.unwrap(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, captured]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, np.ndarray | jax.Array):
        return [value.shape, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()]
    return [getattr(value, "__dict__", None) or ADDRESS.sub("", repr(value))]


def _parse(text: str) -> tuple[str, dict[str, Any]]:
    try:
        node = ast.parse(text.strip(), mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        if call.args:
            raise ValueError("positional arguments")
        named = {w.arg: w.value for w in call.keywords if isinstance(w.value, ast.Attribute)}
        plain = {w.arg: ast.literal_eval(w.value) for w in call.keywords if w.arg not in named}
    except (SyntaxError, ValueError, TypeError):
        raise InputError(
            f"Cannot read {text!r}. Write it as name or package.name(argument=plain value, ...)."
        ) from None
    values = plain | {key: _find(ast.unparse(path), {}) for key, path in named.items()}
    arguments = {str(word.arg): values[word.arg] for word in call.keywords}
    return ast.unparse(call.func).replace(" - ", "_"), arguments


def _find(name: str, known: Mapping[str, Any]) -> Any:
    """The only place where text becomes code."""
    if "." in name:
        if not _may_import.get():
            raise InputError(
                f"The run names {name}, and importing that runs its code. If you trust it, pass "
                "--trust_code (trust_code=True to uqflax.load)."
            )
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot import {name}: {error}. Check the name, and that PYTHONPATH finds it."
            ) from None
    if name.lower() in known:
        return known[name.lower()]
    near = difflib.get_close_matches(name.lower(), known, n=1)
    advice = f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(known)}."
    raise InputError(f"{name!r} is not known. {advice}")

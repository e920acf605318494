"""Flags, `--help` and config files, all derived from the fields of option classes.

A command's module has a docstring, `GROUPS` (headings with their option classes), and `COMMON`
(the flags that its short help lists).
"""

import ast
import contextlib
import csv
import dataclasses
import difflib
import inspect
import os
import runpy
import sys
import textwrap
import typing
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from absl import flags

from uqflax.errors import InputError
from uqflax.options import value_type

T = TypeVar("T")
Values = dict[str, Any]  # only those that the user has set
OTHER_NAMES = {"--epochs": "--steps", "--lr": "--learning_rate", "--out": "--output"}


def parse(name: str, arguments: Sequence[str], command: ModuleType) -> Values:
    """The values from the flags, over those from any config file."""
    fields = {f.name: f for group in command.GROUPS.values() for f in option_fields(*group)}
    parser = flags.FlagValues()
    for field in fields.values():
        kind = value_type(field)
        define: Any = flags.DEFINE_boolean if kind is bool else flags.DEFINE_multi_string
        define(field.name, None, field.metadata["help"], flag_values=parser)
    # absl's booleans have no third value, so those that ask for it never reach the parser.
    nones = {f"--{n}=None": n for n, f in fields.items() if f.type == bool | None}
    arguments = list(map(_canonical, arguments))
    try:
        _, *stray = parser([name, *(each for each in arguments if each not in nones)])
    except flags.UnrecognizedFlagError as error:
        raise _unknown(f"--{error.flagname}", [f"--{known}" for known in fields], name) from None
    except flags.Error as error:
        raise InputError(f"{error}.") from None
    if stray:
        raise InputError(f"Unexpected {stray[0]!r}. Write --flag=value, or --flag and --noflag.")
    values = {n: _convert(f, parser[n].value) for n, f in fields.items() if parser[n].present}
    values |= {nones[each]: None for each in arguments if each in nones}
    if "config" in values:
        from_file = _read_config(values["config"])
        if unknown := [key for key in from_file if key not in fields]:
            raise _unknown(f"config.{unknown[0]}", [f"config.{known}" for known in fields], name)
        values = from_file | values
    return _for_agent(values) if name == "fit" and os.environ.get("WANDB_SWEEP_ID") else values


def help_text(name: str, command: ModuleType, full: bool) -> str:
    lines = [inspect.cleandoc(command.__doc__ or ""), ""]
    for heading, group in command.GROUPS.items():
        lines += [heading] if full else []
        for field in option_fields(*group):
            if full or field.name in command.COMMON:
                flag, indent = f"  --{field.name} ".ljust(20), " " * 20
                lines += textwrap.wrap(
                    describe(field), 100, initial_indent=flag, subsequent_indent=indent
                )
        lines += [""] if full else []
    lines += [] if full else ["", f"uqflax {name} --helpfull lists every flag."]
    return "\n".join(lines).rstrip()


def option_fields(*classes: Any) -> list[dataclasses.Field]:
    """The options of these classes; the first of each name."""
    fields = [f for cls in classes for f in dataclasses.fields(cls) if "help" in f.metadata]
    first = {field.name: field for field in reversed(fields)}
    return [field for field in fields if first.pop(field.name, None)]


def given(values: Values, *classes: Any) -> Values:
    """The values that belong to these classes."""
    return {f.name: values[f.name] for f in option_fields(*classes) if f.name in values}


def build(cls: type[T], values: Values, required: Sequence[str] = ()) -> T:
    for field in option_fields(cls):
        if field.name in required and not values.get(field.name):
            raise InputError(f"--{field.name} is needed. {field.metadata['help']}")
    return cls(**given(values, cls))


def _for_agent(values: Values) -> Values:
    """A W&B sweep agent names the project, and starts all its runs with the same --workdir."""
    values = {"wandb_project": os.environ.get("WANDB_PROJECT")} | values
    if values.get("workdir") and (run := os.environ.get("WANDB_RUN_ID")):
        values["workdir"] = f"{values['workdir'].rstrip('/')}/{run}"
    return values


def _canonical(argument: str) -> str:
    """--config.seed=1 is --seed=1, and --batch-size is --batch_size."""
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].removeprefix("config.").partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _convert(field: dataclasses.Field, texts: Any) -> Any:
    kind = value_type(field)
    if kind is bool:
        return texts
    if typing.get_origin(kind) is tuple:
        return tuple(item for text in texts for item in _items(text))
    text = texts[-1]
    if (kind is not field.type or field.default is None) and text.lower() == "none":
        return None
    try:
        if kind is int and not text.isdecimal() and float(text).is_integer():  # 1e3, or 64.0
            return int(float(text))
        return kind(text) if kind in (int, float) else text
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise InputError(f"--{field.name} must be {wanted}, not {text!r}.") from None


def _items(text: str) -> list[str]:
    """From a,b or ['a', 'b']. A name with a comma in it goes in double quotes."""
    with contextlib.suppress(SyntaxError, ValueError):
        if text.startswith("[") and isinstance(items := ast.literal_eval(text), list):
            return list(map(str, items))
    return [item.strip() for item in next(csv.reader([text]))]


def _read_config(path: str) -> Values:
    if not Path(path).is_file():
        raise InputError(f"There is no config file {path}. Check the path.")
    sys.path.append(str(Path(path).resolve().parent))  # finds a network that lies beside it
    try:
        config = runpy.run_path(path)["get_config"]()
        return dict(config.to_dict() if hasattr(config, "to_dict") else config)
    except Exception as error:  # The file is the user's code, and may raise anything.
        raise InputError(
            f"{path} must define get_config(), which returns a ConfigDict, but it gave {error!r}."
        ) from None


def _unknown(name: str, known: list[str], command: str) -> InputError:
    near = difflib.get_close_matches(OTHER_NAMES.get(name, name), known, n=1, cutoff=0.7)
    advice = f"Did you mean {near[0]}?" if near else f"See uqflax {command} --helpfull."
    return InputError(f"{command} has no option {name}. {advice}")


def describe(field: dataclasses.Field) -> str:
    text = field.metadata["help"]
    if choices := field.metadata["choices"]:
        text += f" One of {', '.join(choices)}."
    is_telling = field.default not in (None, (), "") and field.default is not False
    return f"{text} Default: {field.default}." if is_telling else text
